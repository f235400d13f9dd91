"""A gap between the two stacked frames and a limit on revisits, as candidates for the search."""

import zlib
from collections.abc import Sequence

import numpy as np
from pydantic import PositiveInt

from envs.frame_stack import FrameDifference
from envs.procgen_env_wrapper import ProcgenOptions, make_procgen
from procgen_kit.api import Rows, Step, Tree, VectorEnv, VectorWrapper, register_vector_env


class SearchEnvOptions(ProcgenOptions):
    frame_gap: PositiveInt = 1
    """Steps between the two frames."""
    revisit_limit: PositiveInt | None = None
    """Truncate an episode once this many steps since its last reward have repeated a frame."""


class RevisitLimit(VectorWrapper):
    """Truncates an episode that goes round in circles, always at a frame that it has seen."""

    def __init__(self, env: VectorEnv, limit: int) -> None:
        super().__init__(env)
        self._limit, self._revisits = limit, np.zeros(env.num_envs, np.int64)
        self._seen: list[set[int]] = [set() for _ in range(env.num_envs)]

    def reset(self, rows: Rows) -> Tree:
        for row in rows:
            self._forget(row)
        return self.env.reset(rows)

    def step(self, actions: Tree, rows: Rows) -> Step:
        step = self.env.step(actions, rows)
        for row, frame, reward in zip(rows.tolist(), step.observations, step.rewards, strict=True):
            if reward:
                self._forget(row)
            elif (checksum := zlib.crc32(np.ascontiguousarray(frame))) in self._seen[row]:
                self._revisits[row] += 1
            else:
                self._seen[row].add(checksum)
        return step._replace(truncated=step.truncated | (self._revisits[rows] >= self._limit))

    def _forget(self, row: int) -> None:
        self._seen[row].clear()
        self._revisits[row] = 0


@register_vector_env("search_env", SearchEnvOptions)
def make_search_env(options: SearchEnvOptions, seeds: Sequence[int]) -> VectorEnv:
    """Procgen with the newest frame, and its difference from an older one."""
    env = make_procgen(options, seeds)
    if options.revisit_limit:
        env = RevisitLimit(env, options.revisit_limit)
    return FrameDifference(env, 2, options.frame_gap)
