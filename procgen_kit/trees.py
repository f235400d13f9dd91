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
    return tree_map(lambda array: array[index], tree)


def take_rows(tree: Tree, rows: torch.Tensor) -> Tree:
    """`take` for a vector of row numbers. It copies a tensor's rows whole, which is faster."""

    def take_from(array: Any) -> Any:
        if not torch.is_tensor(array) or array.ndim == 1 or array.device.type != "cpu":
            return array[rows]
        return array.index_select(0, rows.where(rows >= 0, rows + len(array)))

    return tree_map(take_from, tree)


def put(tree: Tree, index: Any, values: Tree) -> None:
    """`array[index] = value` for each array."""
    tree_map(lambda array, value: array.__setitem__(index, value), tree, values)


def to_tensors(tree: Tree, device: torch.device | None = None) -> Tree:
    """On the CPU the tensors share the arrays' memory."""
    return tree_map(lambda array: torch.as_tensor(array, device=device), tree)


def to_arrays(tree: Tree) -> Tree:
    return tree_map(lambda tensor: np.asarray(tensor.detach().cpu()), tree)
