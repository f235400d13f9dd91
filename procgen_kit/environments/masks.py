"""Action masks: their layouts, and the observation space that carries one."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from procgen_kit.environments.spaces import examples
from procgen_kit.errors import InputError
from procgen_kit.trees import Tree, leaves

MASK_KEY = "action_mask"
_OBSERVATIONS = "observations"


def action_sizes(space: Space[Any]) -> list[int]:
    """Return the number of options in each component of a discrete action, or [] for any other."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return list(space.nvec.flatten().tolist())
    return [2] * math.prod(space.shape) if isinstance(space, spaces.MultiBinary) else []


def mask_path(space: Space[Any]) -> tuple[str, ...]:
    """Return the keys that lead to the `action_mask` of a nested Dict space, or () without one."""
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    if MASK_KEY in parts:
        return (MASK_KEY,)
    return next(((key, *path) for key, part in parts.items() if (path := mask_path(part))), ())


def at_path(tree: Tree, path: tuple[str, ...]) -> Tree:
    for key in path:
        tree = tree[key]
    return tree


def legal_flags(masks: Tree, action_space: Space[Any]) -> Any:
    """Return booleans `[batch, option]` for a batch of masks, which are arrays or tensors.

    A mask has a flag for each option of each component, end to end as in sb3-contrib, or in a
    tuple as in Gymnasium. For MultiBinary actions it may also be Gymnasium's one entry for each
    bit: 0 or 1 forces that value, and 2 allows both.
    """
    parts, sizes = leaves(masks), action_sizes(action_space)
    library: Any = torch if torch.is_tensor(parts[0]) else np
    join = torch.cat if library is torch else library.concatenate
    flat = join([part.reshape(part.shape[0], -1) for part in parts], 1)
    if isinstance(action_space, spaces.MultiBinary) and flat.shape[1] == len(sizes):
        flat = library.stack([flat != 1, flat != 0], 2).reshape(flat.shape[0], -1)
    if flat.shape[1] != sum(sizes):
        raise InputError(
            f"an action mask for {action_space} should have {sum(sizes)} flags, one for each"
            f" option, but has {flat.shape[1]}."
        )
    return flat.bool() if library is torch else flat != 0


def flags_of_one(mask: Any, action_space: Space[Any]) -> Any:
    """Return booleans `[option]` for one env's mask: an array, or a sequence of flags or arrays."""
    parts = mask if isinstance(mask, tuple | list) and mask and np.ndim(mask[0]) else [mask]
    flat = np.concatenate([np.ravel(part) for part in parts])
    if flat.dtype.kind not in "biuf":
        raise InputError(f"an action mask should hold booleans, not {mask!r:.60}.")
    return legal_flags(flat[None], action_space)[0]


def require_a_legal_action(legal: Any, action_space: Space[Any]) -> None:
    """Raise InputError if a row of the array `[batch, option]` leaves a component no option."""
    starts = np.cumsum([0, *action_sizes(action_space)[:-1]])
    if not np.logical_or.reduceat(legal, starts, axis=1).all():
        raise InputError(
            "an action mask allows no action, but its episode goes on. End the episode there, or"
            " add an action that is always legal."
        )


def sample_legal(legal: Any, action_space: Any, generator: np.random.Generator) -> Any:
    """Draw one of the env's actions uniformly from those that the booleans `[option]` allow."""
    parts = np.split(legal, np.cumsum(action_sizes(action_space))[:-1])
    choices = np.reshape([generator.choice(np.flatnonzero(p)) for p in parts], action_space.shape)
    return (choices + getattr(action_space, "start", 0)).astype(action_space.dtype)[()]


class MaskedSpace(spaces.Dict):
    """An env's observations with their action mask.

    An observation that holds its own mask keeps its form. Any other Dict gains the key
    `action_mask`, and anything else becomes `{"observations": ..., "action_mask": ...}`.
    """

    def __init__(self, original: Space[Any], action_space: Space[Any]) -> None:
        parts = original.spaces if isinstance(original, spaces.Dict) else {_OBSERVATIONS: original}
        self.original, self.action_space = original, action_space
        self.is_added = not mask_path(original)
        if self.is_added:
            size = sum(action_sizes(action_space))
            parts = parts | {MASK_KEY: spaces.MultiBinary(size)}
        super().__init__(list(parts.items()))
        self.path = mask_path(self)
        self.legal(examples(self, 1))  # Checks the mask's size.

    def legal(self, observations: Tree) -> Any:
        """Return which options are legal in a batch of observations, `[batch, option]`."""
        return legal_flags(at_path(observations, self.path), self.action_space)

    def with_masks(self, observations: Tree, legal: Any) -> Tree:
        """Return the env's observations as values of this space."""
        if not self.is_added:
            return observations
        is_dict = isinstance(self.original, spaces.Dict)
        parts = observations if is_dict else {_OBSERVATIONS: observations}
        return {**parts, MASK_KEY: legal.astype(np.int8)}

    def as_given(self, observations: Tree) -> Tree:
        """Return values of this space as the env gave them, which is how a model sees them."""
        if not self.is_added:
            return observations
        if isinstance(self.original, spaces.Dict):
            return {key: observations[key] for key in self.original}
        return observations[_OBSERVATIONS]
