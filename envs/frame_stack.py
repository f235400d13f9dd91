"""Stacked frames. Also the example to copy for a wrapper of your own."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from envs.procgen_env_wrapper import ProcgenOptions, make_procgen
from procgen_kit.api import (
    FrameStackSpace,
    Rows,
    Step,
    Tree,
    VectorEnv,
    VectorWrapper,
    register_vector_env,
)


class FrameStack(VectorWrapper):
    """The latest frames along the channel axis, oldest first. A reset repeats the first frame."""

    def __init__(self, env: VectorEnv, count: int) -> None:
        super().__init__(env)
        height, width, self.channels = env.observation_space.shape or ()
        self.count = count
        self.observation_space = FrameStackSpace((height, width, self.channels * count), count)
        self.stacks = np.zeros((env.num_envs, *self.observation_space.shape), np.uint8)

    def reset(self, rows: Rows) -> NDArray[np.uint8]:
        stacks = self.stacks[rows] = np.tile(self.env.reset(rows), self.count)
        return stacks

    def step(self, actions: Tree, rows: Rows) -> Step:
        step = self.env.step(actions, rows)
        # Shifting the flat bytes moves each pixel's channels down by one frame, in one fast copy.
        # What lands in the newest frame's place is then overwritten.
        stacks = self.stacks[rows]
        flat = stacks.reshape(-1)
        flat[: -self.channels] = flat[self.channels :]
        for channel in range(-self.channels, 0):
            stacks[..., channel] = step.observations[..., channel]
        self.stacks[rows] = stacks
        return step._replace(observations=stacks)


class StackedProcgenOptions(ProcgenOptions):
    num_frames: PositiveInt = 4
    """How many frames an observation holds."""


@register_vector_env("stacked_procgen_env", StackedProcgenOptions)
def make_stacked_procgen(options: StackedProcgenOptions, seeds: Sequence[int]) -> VectorEnv:
    """Procgen with the last 4 frames in each observation."""
    return FrameStack(make_procgen(options, seeds), options.num_frames)
