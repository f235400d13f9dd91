"""Observations and actions are trees: an array, or dicts and tuples of arrays."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

Tree: TypeAlias = Any


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to each array of `tree`, beside the matching arrays of `others`."""
    if isinstance(tree, dict):
        if not others:  # The common case, without gathering an empty list for each key.
            return {key: tree_map(function, value) for key, value in tree.items()}
        return {
            key: tree_map(function, value, *[other[key] for other in others])
            for key, value in tree.items()
        }
    if isinstance(tree, tuple):
        return tuple(tree_map(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def leaves(tree: Tree) -> list[Any]:
    found: list[Any] = []
    tree_map(found.append, tree)
    return found


def take(tree: Tree, index: Any) -> Tree:
    """`array[index]` for each array."""
    is_vector = isinstance(index, torch.Tensor) and index.ndim == 1 and index.dtype == torch.int64
    if not (is_vector and index.is_cpu):
        return tree_map(lambda array: array[index], tree)

    def whole_rows(array: Any) -> Any:  # Several times faster for frames.
        if not isinstance(array, torch.Tensor) or array.ndim == 1 or not array.is_cpu:
            return array[index]
        return array.index_select(0, index.where(index >= 0, index + len(array)))

    return tree_map(whole_rows, tree)


def put(tree: Tree, index: Any, values: Tree) -> None:
    """`array[index] = value` for each array."""
    tree_map(lambda array, value: array.__setitem__(index, value), tree, values)


def to_tensors(tree: Tree, device: torch.device | None = None) -> Tree:
    """On the CPU the tensors share the arrays' memory."""
    return tree_map(lambda array: torch.as_tensor(array, device=device), tree)


def to_arrays(tree: Tree) -> Tree:
    return tree_map(lambda tensor: np.asarray(tensor.detach().cpu()), tree)
