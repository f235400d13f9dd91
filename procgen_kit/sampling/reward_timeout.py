"""Truncating the training episodes that have stopped earning rewards."""

import math

import numpy as np

from procgen_kit.environments.vector_env import Rows, Step, VectorEnv, VectorWrapper
from procgen_kit.trees import Tree


class RewardTimeout(VectorWrapper):
    """Truncates an episode once `limit` steps in a row have paid no agent a nonzero reward."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.limit = math.inf
        self._waited = np.zeros(env.num_envs, np.int64)

    def reset(self, rows: Rows) -> Tree:
        self._waited[rows] = 0
        return self.env.reset(rows)

    def step(self, actions: Tree, rows: Rows) -> Step:
        step = self.env.step(actions, rows)
        is_paid = np.reshape(step.rewards, (len(rows), -1)).any(1)
        self._waited[rows] = np.where(is_paid, 0, self._waited[rows] + 1)
        return step._replace(truncated=step.truncated | (self._waited[rows] >= self.limit))
