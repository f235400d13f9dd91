"""A gap between the two stacked frames and a reward timeout, as candidates for the search."""

from collections.abc import Sequence

import numpy as np
from pydantic import PositiveInt

from envs.frame_stack import FrameDifference
from envs.procgen_env_wrapper import ProcgenOptions, make_procgen
from procgen_kit.api import Rows, Step, Tree, VectorEnv, VectorWrapper, register_vector_env


class SearchEnvOptions(ProcgenOptions):
    frame_gap: PositiveInt = 1
    """Steps between the two frames."""
    reward_timeout: PositiveInt | None = None
    """Truncate an episode after this many steps in a row without a reward."""


class RewardTimeout(VectorWrapper):
    """Truncates an episode once `limit` steps in a row have paid no reward."""

    def __init__(self, env: VectorEnv, limit: int) -> None:
        super().__init__(env)
        self._limit, self._waited = limit, np.zeros(env.num_envs, np.int64)

    def reset(self, rows: Rows) -> Tree:
        self._waited[rows] = 0
        return self.env.reset(rows)

    def step(self, actions: Tree, rows: Rows) -> Step:
        step = self.env.step(actions, rows)
        self._waited[rows] = np.where(step.rewards != 0, 0, self._waited[rows] + 1)
        return step._replace(truncated=step.truncated | (self._waited[rows] >= self._limit))


@register_vector_env("search_env", SearchEnvOptions)
def make_search_env(options: SearchEnvOptions, seeds: Sequence[int]) -> VectorEnv:
    """Procgen with the newest frame, and its difference from an older one."""
    env = make_procgen(options, seeds)
    if options.reward_timeout:
        env = RewardTimeout(env, options.reward_timeout)
    return FrameDifference(env, 2, options.frame_gap)
