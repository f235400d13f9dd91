"""Observations and actions are trees: an array, or dicts and tuples of arrays."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

Tree: TypeAlias = Any
_BRANCHES = (dict, tuple)
_to_array = operator.methodcaller("numpy", force=True)


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to each array of `tree`, beside the matching arrays of `others`."""
    if not isinstance(tree, _BRANCHES):
        return function(tree, *others)
    if isinstance(tree, tuple):
        return tuple([tree_map(function, *parts) for parts in zip(tree, *others, strict=True)])
    if not others:  # The common case, without gathering an empty list for each key.
        return {key: tree_map(function, value) for key, value in tree.items()}
    return {
        key: tree_map(function, value, *[other[key] for other in others])
        for key, value in tree.items()
    }


def leaves(tree: Tree) -> list[Any]:
    if not isinstance(tree, _BRANCHES):
        return [tree]
    found: list[Any] = []
    tree_map(found.append, tree)
    return found


def take(tree: Tree, index: Any) -> Tree:
    """`array[index]` for each array."""
    if isinstance(tree, np.ndarray):
        return tree[index]
    is_vector = isinstance(index, torch.Tensor) and index.ndim == 1 and index.dtype == torch.int64
    if not (is_vector and index.is_cpu) or index.numpy().min(initial=0) < 0:
        return tree_map(operator.itemgetter(index), tree)

    def whole_rows(array: Any) -> Any:  # Several times faster for frames.
        is_on_cpu = isinstance(array, torch.Tensor) and array.is_cpu
        return array.index_select(0, index) if is_on_cpu else array[index]

    return tree_map(whole_rows, tree)


def put(tree: Tree, index: Any, values: Tree) -> None:
    """`array[index] = value` for each array."""
    if isinstance(tree, dict):
        for key, part in tree.items():
            put(part, index, values[key])
    elif isinstance(tree, tuple):
        for part, value in zip(tree, values, strict=True):
            put(part, index, value)
    else:
        tree[index] = values


def to_tensors(tree: Tree, device: torch.device | None = None) -> Tree:
    """On the CPU the tensors share the arrays' memory."""
    return tree_map(lambda array: torch.as_tensor(array, device=device), tree)


def to_arrays(tree: Tree) -> Tree:
    return tree_map(_to_array, tree)
