"""MiniGrid (Chevalier-Boisvert et al., 2023), with its codes turned into one-hot features."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from procgen_kit.api import (
    EnvPoolEnvs,
    InputError,
    Options,
    Rows,
    Step,
    Tree,
    VectorEnv,
    VectorWrapper,
    register_vector_env,
)

_CELL = (11, 6, 3)
"""How many kinds of object, colours and states there are."""
_DIRECTIONS = 4
_LETTERS = 27
"""a to z, and one for every other character."""


class MiniGridOptions(Options):
    task: str = "MiniGrid-Empty-8x8-v0"
    """One of EnvPool's MiniGrid tasks."""
    see_mission: bool = False
    """Add the mission's letters, for tasks such as Fetch, whose goal changes between episodes."""


class OneHot(VectorWrapper):
    """The view holds codes up to 10, which a model would otherwise take for nearly black pixels."""

    def __init__(self, env: VectorEnv, see_mission: bool) -> None:
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, spaces.Dict) or "mission" not in space.spaces:
            raise InputError("env_config.task: should be a task such as MiniGrid-Empty-8x8-v0.")
        height, width, _ = space["image"].shape or ()
        self.letters = (space["mission"].shape or ())[0] if see_mission else 0
        sizes = [*_CELL * (height * width), _DIRECTIONS, *[_LETTERS] * self.letters]
        self.starts, self.width = np.cumsum([0, *sizes[:-1]]), sum(sizes)
        self.observation_space = spaces.Box(0, 1, (self.width,), np.uint8)

    def reset(self, rows: Rows) -> Tree:
        return self._encode(self.env.reset(rows))

    def step(self, actions: Tree, rows: Rows) -> Step:
        step = self.env.step(actions, rows)
        return step._replace(observations=self._encode(step.observations))

    def _encode(self, seen: Tree) -> NDArray[np.uint8]:
        count = len(seen["direction"])
        # Bytes below "a" wrap around to large ones.
        letters = np.minimum(seen["mission"][:, : self.letters] - ord("a"), _LETTERS - 1)
        codes = np.column_stack([seen["image"].reshape(count, -1), seen["direction"], letters])
        features = np.zeros((count, self.width), np.uint8)
        np.put_along_axis(features, self.starts + codes, 1, axis=1)
        return features


@register_vector_env("minigrid", MiniGridOptions)
def make_minigrid(options: MiniGridOptions, seeds: Sequence[int]) -> VectorEnv:
    """MiniGrid's tasks, with the agent's view and direction as a one-hot vector."""
    env = OneHot(EnvPoolEnvs(options.task, {}, seeds), options.see_mission)
    env.frames_per_second = 10
    return env
