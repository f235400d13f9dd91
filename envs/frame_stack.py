"""Stacked frames. Also the example to copy for a wrapper of your own."""

import itertools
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
    concatenate_channels,
    register_vector_env,
)

Frames = NDArray[np.uint8]


class FrameStack(VectorWrapper):
    """The latest frames along the channel axis, oldest first. A reset repeats the first frame."""

    def __init__(self, env: VectorEnv, count: int, gap: int = 1) -> None:
        """An observation holds `count` frames, which lie `gap` steps apart."""
        super().__init__(env)
        height, width, self.channels = env.observation_space.shape or ()
        self.count, self.gap = count, gap
        shape = (height, width, self.channels * count)
        # Replay stores each frame of a `FrameStackSpace` once, and so needs consecutive ones.
        consecutive = FrameStackSpace(shape, count)
        self.observation_space = consecutive if gap == 1 else spaces.Box(0, 255, shape, np.uint8)
        ring = (env.num_envs, max(1, (count - 1) * gap), height, width, self.channels)
        self.history = np.zeros(ring, np.uint8)
        self.oldest = np.zeros(env.num_envs, np.intp)

    def reset(self, rows: Rows) -> Frames:
        frames = self.env.reset(rows)
        self.history[rows] = frames[:, None]
        return self.stack([frames] * self.count)

    def step(self, actions: Tree, rows: Rows) -> Step:
        step = self.env.step(actions, rows)
        oldest, length = self.oldest[rows], self.history.shape[1]
        slots = [(oldest + at * self.gap) % length for at in range(self.count - 1)]
        frames = [*(self.history[rows, slot] for slot in slots), step.observations]
        self.history[rows, oldest] = step.observations
        self.oldest[rows] = (oldest + 1) % length
        return step._replace(observations=self.stack(frames))

    def stack(self, frames: list[Frames]) -> Frames:
        """Return the observations for these frames, each `[env, height, width, channel]`."""
        return concatenate_channels(frames)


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


class FrameDifference(FrameStack):
    """A stack in which each frame but the newest is its change to the next, with 128 for none."""

    def __init__(self, env: VectorEnv, count: int, gap: int = 1) -> None:
        super().__init__(env, count, gap)
        self.observation_space = FrameDifferenceSpace(
            self.observation_space.shape or (), self.channels
        )

    def stack(self, frames: list[Frames]) -> Frames:
        halves = [frame >> 1 for frame in frames]  # The arithmetic wraps, which leaves 1 to 255.
        changes = [after - before + 128 for before, after in itertools.pairwise(halves)]
        return concatenate_channels([*changes, frames[-1]])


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
    wrapper = FrameDifference if options.frame_difference else FrameStack
    return wrapper(make_procgen(options, seeds), options.num_frames)
