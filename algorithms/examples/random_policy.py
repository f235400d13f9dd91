"""The smallest algorithm: a policy, and nothing to learn."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from procgen_kit.api import (
    Algorithm,
    Policy,
    SamplingConfig,
    Task,
    Tree,
    leaves,
    register_algorithm,
    space_tree,
    tree_map,
)


class UniformPolicy(Policy):
    def __init__(self, action_space: Space[Any], normalized: bool) -> None:
        super().__init__()
        self.spaces = space_tree(action_space)
        self.normalized = normalized

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        count = len(leaves(observations)[0])
        return tree_map(lambda space: self.draw(space, count), self.spaces), {}

    def draw(self, space: Any, count: int) -> torch.Tensor:
        if isinstance(space, spaces.Discrete):
            return torch.randint(int(space.n), (count,))
        uniform = torch.rand(count, math.prod(space.shape))
        if not isinstance(space, spaces.Box):
            return (uniform * torch.tensor(np.ravel(getattr(space, "nvec", 2)))).long()
        if self.normalized or not space.is_bounded():
            return 2 * uniform - 1
        low, high = (torch.tensor(bound).flatten().float() for bound in (space.low, space.high))
        return low.lerp(high, uniform)


@register_algorithm("RandomPolicy")
class RandomPolicy(Algorithm[SamplingConfig, UniformPolicy]):
    """Uniformly random actions: the baseline that any agent should beat."""

    @classmethod
    def make_policy(cls, config: SamplingConfig, task: Task) -> UniformPolicy:
        return UniformPolicy(task.action_space, config.normalize_actions)
