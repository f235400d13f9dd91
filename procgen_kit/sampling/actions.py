"""From a policy's actions to an env's."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from procgen_kit.environments.spaces import space_tree
from procgen_kit.learning.config import SamplingConfig
from procgen_kit.trees import Tree, tree_map


def action_converter(space: Space[Any], config: SamplingConfig) -> Callable[[Tree], Tree]:
    converters = tree_map(lambda leaf: _converter(leaf, config), space_tree(space))
    return lambda actions: tree_map(lambda convert, each: convert(each), converters, actions)


def _converter(space: Any, config: SamplingConfig) -> Callable[[Any], Any]:
    if not isinstance(space, spaces.Box):
        start = getattr(space, "start", 0)
        return lambda actions: (actions.reshape(len(actions), *space.shape) + start).astype(
            space.dtype
        )

    stretched = space.bounded_below & space.bounded_above & config.normalize_actions
    low, high = np.where(stretched, space.low, -1.0), np.where(stretched, space.high, 1.0)
    middle, reach = (high + low) / 2, (high - low) / 2

    is_float = np.issubdtype(space.dtype, np.floating)

    def convert(actions: Any) -> Any:
        actions = middle + reach * actions.reshape(len(actions), *space.shape)
        if config.clip_actions:
            actions = actions.clip(space.low, space.high)
        return (actions if is_float else actions.round()).astype(space.dtype)

    return convert
