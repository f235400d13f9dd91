"""Gymnasium envs, stepped one after another as a vector."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from procgen_kit.environments.spaces import zeros
from procgen_kit.environments.vector_env import Rows, Simulator, Step
from procgen_kit.errors import InputError
from procgen_kit.trees import Tree, put, take


class PythonEnvs(Simulator):
    def __init__(self, make: Callable[[], gymnasium.Env[Any, Any]], seeds: Sequence[int]) -> None:
        self._envs = [make() for _ in seeds]
        first = self._envs[0]
        if not isinstance(first, gymnasium.Env):
            raise InputError(
                f"register_env wants a gymnasium.Env, not a {type(first).__name__}."
                " For a VectorEnv, use register_vector_env."
            )
        super().__init__(len(seeds), first.observation_space, first.action_space)
        self.frames_per_second = first.metadata.get("render_fps") or self.frames_per_second
        self._unused_seeds = dict(enumerate(seeds))
        self._observations = zeros(self.observation_space, len(seeds))

    def reset(self, rows: Rows) -> Tree:
        for row in rows.tolist():
            observation, _ = self._envs[row].reset(seed=self._unused_seeds.pop(row, None))
            put(self._observations, row, observation)
        return take(self._observations, rows)

    def simulate(self, actions: Tree, rows: Rows) -> Step:
        count = len(rows)
        rewards, terminated, truncated = (
            np.zeros(count),
            np.zeros(count, bool),
            np.zeros(count, bool),
        )
        infos: dict[str, list[Any]] = {}
        for at, row in enumerate(rows.tolist()):
            outcome = self._envs[row].step(take(actions, at))
            observation, rewards[at], terminated[at], truncated[at], info = outcome
            put(self._observations, row, observation)
            for key, value in info.items():
                infos.setdefault(key, [None] * count)[at] = value
        return Step(take(self._observations, rows), rewards, terminated, truncated, infos)

    def render(self, row: int) -> NDArray[np.uint8]:
        env = self._envs[row]
        if env.render_mode != "rgb_array":
            # Switched on only now: some envs draw every step once they are made with a render mode.
            env.unwrapped.render_mode = "rgb_array"
        frame: Any = env.render()
        if frame is None:
            raise NotImplementedError("its render method returns no picture")
        return np.asarray(frame)

    def close(self) -> None:
        for env in self._envs:
            env.close()
