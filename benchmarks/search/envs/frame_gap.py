"""Two stacked frames that lie several steps apart, as a candidate for the search."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from pydantic import PositiveInt

from envs.procgen_env_wrapper import ProcgenOptions, make_procgen
from procgen_kit.api import Rows, Step, Tree, VectorEnv, VectorWrapper, register_vector_env


class GapDifference(VectorWrapper):
    """Observes the change since `gap` steps ago, with 128 for none, and then the newest frame."""

    def __init__(self, env: VectorEnv, gap: int) -> None:
        super().__init__(env)
        height, width, colors = env.observation_space.shape or ()
        self.observation_space = spaces.Box(0, 255, (height, width, 2 * colors), np.uint8)
        self.history = np.zeros((env.num_envs, gap, height, width, colors), np.uint8)
        self.oldest = np.zeros(env.num_envs, int)

    def _observe(self, frames: NDArray[np.uint8], rows: Rows) -> NDArray[np.uint8]:
        oldest = self.oldest[rows]
        change = (frames >> 1) - (self.history[rows, oldest] >> 1) + 128
        self.history[rows, oldest] = frames
        self.oldest[rows] = (oldest + 1) % self.history.shape[1]
        return np.concatenate([change, frames], -1)

    def reset(self, rows: Rows) -> NDArray[np.uint8]:
        frames = self.env.reset(rows)
        self.history[rows] = frames[:, None]
        return self._observe(frames, rows)

    def step(self, actions: Tree, rows: Rows) -> Step:
        step = self.env.step(actions, rows)
        return step._replace(observations=self._observe(step.observations, rows))


class FrameGapOptions(ProcgenOptions):
    frame_gap: PositiveInt = 3
    """Steps between the two frames."""


@register_vector_env("frame_gap_procgen_env", FrameGapOptions)
def make_frame_gap_procgen(options: FrameGapOptions, seeds: Sequence[int]) -> VectorEnv:
    """Procgen with the newest frame, and its difference from one that is some steps older."""
    return GapDifference(make_procgen(options, seeds), options.frame_gap)
