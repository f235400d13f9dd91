"""An env's spaces in the forms that RLlib handles, with the conversions to and from them.

RLlib ignores a space's `start`, and takes neither integer nor multi-dimensional Boxes.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from procgen_kit.environments.images import (
    SMALLEST_SIDE,
    has_range,
    holds_pixels,
    image_axes,
    image_shape,
)
from procgen_kit.environments.spaces import is_image, map_space, space_tree
from procgen_kit.sampling.actions import action_converter
from procgen_kit.trees import Tree, tree_map

Converter = Callable[[Tree], Tree]


def rllib_actions(space: Space[Any], config: Any) -> tuple[Space[Any], Converter]:
    """Return the space that RLlib acts in, and what brings a batch of its actions to the env's."""

    def converter(leaf: Any) -> Converter:
        is_left_to_us = isinstance(leaf, spaces.Box) and not leaf.is_bounded()
        normalizes = config.normalize_actions and config.normalize_half_bounded_actions
        changes = {
            "normalize_actions": is_left_to_us and normalizes,
            "clip_actions": config.clip_actions or config.normalize_actions,
        }
        return action_converter(leaf, config.model_copy(update=changes))

    converters = tree_map(converter, space_tree(space))
    return map_space(_action_leaf, space), lambda actions: tree_map(
        lambda convert, part: convert(np.asarray(part)), converters, actions
    )


def _action_leaf(leaf: Any) -> Space[Any]:
    if isinstance(leaf, spaces.MultiBinary):
        return spaces.MultiDiscrete([2] * math.prod(leaf.shape))
    if not isinstance(leaf, spaces.Box):
        return _from_zero(leaf)
    if not leaf.is_bounded():
        return _floats(math.prod(leaf.shape))
    dtype: Any = np.float64 if leaf.dtype == np.float64 else np.float32
    return spaces.Box(leaf.low.astype(dtype).ravel(), leaf.high.astype(dtype).ravel(), dtype=dtype)


def rllib_observations(space: Space[Any], config: Any) -> tuple[Space[Any], Converter]:
    """Return the space that RLlib observes, and what copies a batch of the env's into it."""
    if config.model.get("custom_model"):  # The kit's models take observations as they are.
        is_double = isinstance(space, spaces.Box) and space.dtype == np.float64
        keeps_bounds = not is_double or holds_pixels(space)
        return space if keeps_bounds else _floats(*space.shape or ()), _copied
    shape, has_filters = space.shape or (), bool(config.model.get("conv_filters"))
    is_grid = len(shape) == 3 and (has_filters or min(shape[:2]) >= SMALLEST_SIDE)
    if isinstance(space, spaces.Box) and (is_grid or holds_pixels(space)):
        return _image(space, has_filters)
    parts, plain = space_tree(space), map_space(_observation_leaf, space)

    def convert(observations: Tree) -> Tree:
        return tree_map(_observation_values, parts, observations)

    if isinstance(space, spaces.MultiDiscrete):  # RLlib encodes it one-hot only in a container.
        return spaces.Tuple([plain]), lambda observations: (convert(observations),)
    return plain, convert


def _image(space: spaces.Box, has_filters: bool) -> tuple[Space[Any], Converter]:
    """RLlib's own networks want channels last, and pixels as floats from -1 to 1."""
    axes, shape = image_axes(space), image_shape(space)
    if len(axes) == 3 and (has_filters or not holds_pixels(space)):
        axes, shape = (0, 1, 2), (space.shape[0], space.shape[1], space.shape[2])
    scales = is_image(space) or (axes != (0, 1, 2) and has_range(space, 0, 255))

    def convert(images: Any) -> Any:
        images = images.transpose(0, *(axis + 1 for axis in axes)).reshape(-1, *shape)
        return images.astype(np.float32) / 128 - 1 if scales else images.astype(np.float32)

    return spaces.Box(-1, 1, shape, np.float32) if scales else _floats(*shape), convert


def _observation_leaf(leaf: Any) -> Space[Any]:
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return _from_zero(leaf)
    return _floats(math.prod(leaf.shape))


def _observation_values(leaf: Any, values: Any) -> Any:
    if isinstance(leaf, spaces.Discrete):
        return values.astype(np.int64) - int(leaf.start)
    if isinstance(leaf, spaces.MultiDiscrete):
        return (values.astype(np.int64) - leaf.start.astype(np.int64)).reshape(len(values), -1)
    return values.astype(np.float32).reshape(len(values), -1)


def _from_zero(leaf: Any) -> Space[Any]:
    if isinstance(leaf, spaces.Discrete):
        return spaces.Discrete(int(leaf.n))
    return spaces.MultiDiscrete(leaf.nvec.ravel().tolist())


def _floats(*shape: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


def _copied(observations: Tree) -> Tree:
    return tree_map(np.copy, observations)
