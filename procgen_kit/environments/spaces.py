"""Arrays for Gymnasium spaces."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from procgen_kit.errors import InputError
from procgen_kit.trees import Tree, tree_map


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


def zeros(space: Space[Any], *leading: int) -> Tree:
    """Arrays `[*leading, ...]` for values of `space`. Doubles become `float32`."""

    def allocate(leaf: Any) -> Any:
        dtype = np.float32 if leaf.dtype == np.float64 else leaf.dtype
        return np.zeros((*leading, *leaf.shape), dtype)

    return tree_map(allocate, space_tree(space))


def examples(space: Space[Any], count: int) -> Tree:
    """Blank values that are valid even where a discrete space does not start at 0."""

    def start(leaf: Any, blank: Any) -> Any:
        return blank + leaf.start if hasattr(leaf, "start") else blank

    return tree_map(start, space_tree(space), zeros(space, count))


def is_image(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8
