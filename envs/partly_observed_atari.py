"""Atari seen through its 128 bytes of RAM, unreliably."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from procgen_kit.api import (
    EnvPoolEnvs,
    Fixed,
    InputError,
    Options,
    Rows,
    Step,
    Tree,
    VectorEnv,
    VectorWrapper,
    register_vector_env,
)

_BYTES = 128


class PartlyObservedOptions(Options):
    task: str = "Pong-v5"
    """One of EnvPool's Atari games."""
    noise: NonNegativeFloat = 0.01
    """The deviation of the Gaussian noise on each byte, where bytes span 0 to 1."""
    blank_probability: float = Field(0.2, ge=0, le=1)
    """The share of frames that are all zeros."""
    repeat_probability: float = Field(0.2, ge=0, le=1)
    """The share of frames that repeat the one shown before."""
    num_frames: Annotated[PositiveInt, Fixed()] = 4
    """How many frames an observation holds, oldest first."""

    @model_validator(mode="after")
    def _shares_fit(self) -> "PartlyObservedOptions":
        if self.blank_probability + self.repeat_probability > 1:
            raise ValueError("blank_probability + repeat_probability should be at most 1")
        return self


class UnreliableRam(VectorWrapper):
    """An episode's first frame is noisy, but neither blank nor a repeat."""

    def __init__(
        self, game: EnvPoolEnvs, options: PartlyObservedOptions, seeds: Sequence[int]
    ) -> None:
        super().__init__(game)
        self.game, self.options = game, options
        self.generators = [np.random.default_rng(seed) for seed in seeds]
        self.observation_space = spaces.Box(-np.inf, np.inf, (options.num_frames, _BYTES))
        self.stacks = np.zeros((game.num_envs, options.num_frames, _BYTES), np.float32)

    def reset(self, rows: Rows) -> Tree:
        self.game.reset(rows)
        self.stacks[rows] = self._noisy(self.game.reset_info["ram"], rows)[:, None]
        return self.stacks[rows]

    def step(self, actions: Tree, rows: Rows) -> Step:
        step = self.game.step(actions, rows)
        frames = self._noisy(step.info["ram"], rows)
        draws = np.array([self.generators[row].random() for row in rows])
        repeated = draws >= 1 - self.options.repeat_probability
        frames[repeated] = self.stacks[rows[repeated], -1]
        frames[draws < self.options.blank_probability] = 0
        self.stacks[rows] = np.concatenate([self.stacks[rows, 1:], frames[:, None]], axis=1)
        return step._replace(observations=self.stacks[rows])

    def _noisy(self, ram: NDArray[np.uint8], rows: Rows) -> NDArray[np.floating]:
        noise = [self.generators[row].normal(0, self.options.noise, _BYTES) for row in rows]
        return np.asarray(ram / 255 + noise)


@register_vector_env("partly_observed_atari", PartlyObservedOptions)
def make_partly_observed_atari(options: PartlyObservedOptions, seeds: Sequence[int]) -> VectorEnv:
    """An Atari game's RAM, with noise, blank frames and repeated frames."""
    try:
        game = EnvPoolEnvs(options.task, {"stack_num": 1}, seeds)
    except InputError as error:
        raise InputError(f"env_config.task: should be an Atari game. {error}") from None
    return UnreliableRam(game, options, seeds)
