"""Stacked frames. Also the example to copy for a wrapper of your own."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from pydantic import PositiveInt, model_validator
from torch import Tensor

from envs.procgen_env_wrapper import ProcgenOptions, make_procgen
from procgen_kit.api import (
    Fixed,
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


class FrameDifferenceSpace(spaces.Box):
    """Stacks in which each frame but the newest is `next // 2 - frame // 2 + 128`.

    Augmentations use the two methods, on `uint8` tensors `[..., channel]`, to work on the frames.
    """

    def __init__(self, shape: tuple[int, ...], frame_channels: int) -> None:
        super().__init__(0, 255, shape, np.uint8)
        self.frame_channels = frame_channels

    def to_frames(self, stacks: Tensor) -> Tensor:
        """Return the frames. The older ones lost their lowest bit, and take the newest one's."""
        frames: Tensor = stacks.unflatten(-1, (-1, self.frame_channels)).clone()
        for at in reversed(range(frames.shape[-2] - 1)):  # The arithmetic wraps around at 256.
            frames[..., at, :] = frames[..., at + 1, :] - 2 * frames[..., at, :]
        return frames.flatten(-2)

    def to_differences(self, frames: Tensor) -> Tensor:
        """Return what the env shows for these frames."""
        stacks, halves, channels = frames.clone(), frames >> 1, self.frame_channels
        stacks[..., :-channels] = halves[..., channels:] - halves[..., :-channels] + 128
        return stacks


class FrameDifference(VectorWrapper):
    """In a stack, each frame but the newest becomes its change to the next, with 128 for none."""

    def __init__(self, env: FrameStack) -> None:
        super().__init__(env)
        self.channels = env.channels
        self.observation_space = FrameDifferenceSpace(env.stacks.shape[1:], env.channels)

    def differences(self, stacks: NDArray[np.uint8]) -> NDArray[np.uint8]:
        # On the flat bytes, as above. It wraps around at 256, which leaves 1 to 255.
        halves, changed = stacks.reshape(-1) >> 1, np.empty_like(stacks)
        changed.reshape(-1)[: -self.channels] = (
            halves[self.channels :] - halves[: -self.channels] + 128
        )
        for channel in range(-self.channels, 0):
            changed[..., channel] = stacks[..., channel]
        return changed

    def reset(self, rows: Rows) -> NDArray[np.uint8]:
        return self.differences(self.env.reset(rows))

    def step(self, actions: Tree, rows: Rows) -> Step:
        step = self.env.step(actions, rows)
        return step._replace(observations=self.differences(step.observations))


class StackedProcgenOptions(ProcgenOptions):
    num_frames: Annotated[PositiveInt, Fixed()] = 4
    """How many frames an observation holds."""
    frame_difference: Annotated[bool, Fixed()] = False
    """Replace each frame but the newest by its change to the next."""

    @model_validator(mode="after")
    def _has_two_frames(self) -> "StackedProcgenOptions":
        if self.frame_difference and self.num_frames < 2:
            raise ValueError("frame_difference needs num_frames of at least 2")
        return self


@register_vector_env("stacked_procgen_env", StackedProcgenOptions)
def make_stacked_procgen(options: StackedProcgenOptions, seeds: Sequence[int]) -> VectorEnv:
    """Procgen with the last 4 frames in each observation."""
    stack = FrameStack(make_procgen(options, seeds), options.num_frames)
    return FrameDifference(stack) if options.frame_difference else stack
