"""Truncating the training episodes in which the agent goes round in circles."""

import zlib

import numpy as np

from procgen_kit.environments.vector_env import Rows, Step, VectorEnv, VectorWrapper
from procgen_kit.trees import Tree, leaves


class RevisitLimit(VectorWrapper):
    """Truncates an episode once `limit` steps since its last reward have repeated an observation.

    So the value always bootstraps from an observation that has been learnt from. A limit on the
    steps without a reward lacks that property, and can teach an agent to idle until it is reached.
    """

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
        is_paid = np.count_nonzero(np.reshape(step.rewards, (len(rows), -1)), 1).tolist()
        checksums = [0] * len(rows)
        for part in leaves(step.observations):
            flat = np.ascontiguousarray(part).reshape(len(rows), -1)
            checksums = [zlib.crc32(flat[i].data, so_far) for i, so_far in enumerate(checksums)]
        for row, checksum, paid in zip(rows.tolist(), checksums, is_paid, strict=True):
            if paid:
                self._forget(row)
            self._revisits[row] += checksum in self._seen[row]
            self._seen[row].add(checksum)
        return step._replace(truncated=step.truncated | (self._revisits[rows] >= self._limit))

    def _forget(self, row: int) -> None:
        self._seen[row].clear()
        self._revisits[row] = 0
