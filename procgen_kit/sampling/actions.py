"""From a policy's actions to an env's, and back."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from gymnasium import Space, spaces

from procgen_kit.environments.spaces import space_tree
from procgen_kit.learning.config import SamplingConfig
from procgen_kit.trees import Tree, tree_map


def action_converter(space: Space[Any], config: SamplingConfig) -> Callable[[Tree], Tree]:
    converters = tree_map(lambda leaf: _converter(leaf, config), space_tree(space))
    if callable(converters):
        return cast(Callable[[Tree], Tree], converters)
    return lambda actions: tree_map(lambda convert, each: convert(each), converters, actions)


def _converter(space: Any, config: SamplingConfig) -> Callable[[Any], Any]:
    if not isinstance(space, spaces.Box):
        start = getattr(space, "start", 0)
        return lambda actions: (actions.reshape(len(actions), *space.shape) + start).astype(
            space.dtype
        )

    middle, reach = _stretch(space, config)
    is_float = np.issubdtype(space.dtype, np.floating)

    def convert(actions: Any) -> Any:
        actions = middle + reach * actions.reshape(len(actions), *space.shape)
        if config.clip_actions:
            actions = actions.clip(space.low, space.high)
        return (actions if is_float else actions.round()).astype(space.dtype)

    return convert


def action_reader(space: Space[Any], config: SamplingConfig) -> Callable[[Tree], Tree]:
    """The inverse of `action_converter`, for recorded actions."""

    def read(leaf: Any, actions: Any) -> Any:
        actions = actions.reshape(len(actions), *leaf.shape)
        if isinstance(leaf, spaces.Box):
            middle, reach = _stretch(leaf, config)
            actions = ((actions - middle) / np.where(reach, reach, 1)).astype(np.float32)
        else:
            actions = actions.astype(np.int64) - np.asarray(getattr(leaf, "start", 0), np.int64)
        return actions if isinstance(leaf, spaces.Discrete) else actions.reshape(len(actions), -1)

    return lambda actions: tree_map(read, space_tree(space), actions)


def _stretch(space: spaces.Box, config: SamplingConfig) -> tuple[Any, Any]:
    """Return the offset and the scale that turn a policy's action into the env's."""
    below, above = space.bounded_below, space.bounded_above
    dtype = np.float32 if space.dtype == np.float32 else np.float64
    stretched = below & above & config.normalize_actions
    low = np.where(stretched, space.low.astype(dtype), -1.0)
    high = np.where(stretched, space.high.astype(dtype), 1.0)
    middle = (high + low) / 2
    if config.normalize_actions and config.normalize_half_bounded_actions:
        middle = np.where(below & ~above, space.low.astype(dtype) + 1, middle)
        middle = np.where(above & ~below, space.high.astype(dtype) - 1, middle)
    return middle, (high - low) / 2
