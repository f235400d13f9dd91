"""Arrays for Gymnasium spaces."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from procgen_kit.errors import InputError
from procgen_kit.trees import Tree, leaves, tree_map

_STORED_AS = {"float64": "float32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
"""Torch has few operations on the wider unsigned types."""


class FrameStackSpace(spaces.Box):
    """Images whose channels are the latest `frames` frames, oldest first.

    An episode's first observation repeats its first frame. Replay then stores each frame once.
    """

    def __init__(self, shape: tuple[int, ...], frames: int) -> None:
        super().__init__(0, 255, shape, np.uint8)
        self.frames = frames


class AgentSpace(spaces.Dict):
    """What all agents of a multi-agent env see. Its rewards are `[agent]`.

    `observations` is `[agent, ...]`, and holds the last one of an agent that has left. `state` is
    the env's own, or else all observations joined. `action_masks` is `[agent, action_size]`, and
    marks the legal choices, or the entries of a continuous action that are no padding. `present`
    marks the agents that are to act, and `terminated` those whose latest step was a true end.
    """

    def __init__(
        self,
        names: list[str],
        sight: spaces.Box,
        state: spaces.Box,
        action_size: int,
        is_discrete: bool,
    ) -> None:
        def flags(*shape: int) -> spaces.Box:
            return spaces.Box(0, 1, (len(names), *shape), np.bool_)  # type: ignore[arg-type]

        super().__init__(
            observations=batch_space(sight, len(names)),
            state=state,
            action_masks=flags(action_size),
            present=flags(),
            terminated=flags(),
        )
        self.names, self.sight = names, sight
        self.action_size, self.is_discrete = action_size, is_discrete


def reward_shape(observed: Space[Any]) -> tuple[int, ...]:
    return (len(observed.names),) if isinstance(observed, AgentSpace) else ()


def space_tree(space: Space[Any]) -> Tree:
    """The simple spaces inside `space`, in the same tree as its values."""
    if isinstance(space, spaces.Dict):
        return {key: space_tree(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(space_tree, space))
    if space.shape is None or space.dtype is None or space.dtype.kind not in "biuf":
        raise InputError(f"the space {space} is not an array of fixed size. Wrap the env.")
    return space


def map_space(function: Callable[[Any], Space[Any]], space: Space[Any]) -> Space[Any]:
    """Return a space of the same structure, with `function` applied to each simple space in it."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, map_space(function, part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([map_space(function, part) for part in space])
    return function(space)


def without_nominal_bounds(space: Space[Any]) -> Space[Any]:
    """Return the space with each bound that stands for infinity marked as absent.

    Envs often write float32's maximum for it. Such a bound still clips, but gives no scale.
    """

    def opened(leaf: Any) -> Any:
        if not isinstance(leaf, spaces.Box):
            return leaf
        is_float = leaf.low.dtype.kind == "f"
        huge = min(1e18, float(np.finfo(leaf.low.dtype).max)) if is_float else 2**31 - 1
        below = leaf.bounded_below & (leaf.low.astype(float) > -huge)
        above = leaf.bounded_above & (leaf.high.astype(float) < huge)
        if (below != leaf.bounded_below).any() or (above != leaf.bounded_above).any():
            leaf = copy.copy(leaf)
            leaf.bounded_below, leaf.bounded_above = np.asarray(below), np.asarray(above)
        return leaf

    is_same = all(opened(leaf) is leaf for leaf in leaves(space_tree(space)))
    return space if is_same else map_space(opened, space)


def zeros(space: Space[Any], *leading: int) -> Tree:
    """Return blank arrays `[*leading, ...]` for values of `space`. Doubles become `float32`.

    A discrete space's hold its `start`, so that a model can read them.
    """

    def allocate(leaf: Any) -> Any:
        array = np.zeros((*leading, *leaf.shape), _STORED_AS.get(leaf.dtype.name, leaf.dtype))
        if np.any(start := getattr(leaf, "start", 0)):
            array[...] = start
        return array

    return tree_map(allocate, space_tree(space))


def examples(space: Space[Any], count: int) -> Tree:
    """Return a batch of `count` blank values to try a model on."""
    return zeros(space, count)


def is_image(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8
