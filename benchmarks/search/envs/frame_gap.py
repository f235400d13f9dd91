"""Two stacked frames that lie several steps apart, as a candidate for the search."""

from collections.abc import Sequence

from pydantic import PositiveInt

from envs.frame_stack import FrameDifference
from envs.procgen_env_wrapper import ProcgenOptions, make_procgen
from procgen_kit.api import VectorEnv, register_vector_env


class FrameGapOptions(ProcgenOptions):
    frame_gap: PositiveInt = 3
    """Steps between the two frames."""


@register_vector_env("frame_gap_procgen_env", FrameGapOptions)
def make_frame_gap_procgen(options: FrameGapOptions, seeds: Sequence[int]) -> VectorEnv:
    """Procgen with the newest frame, and its difference from one that is some steps older."""
    return FrameDifference(make_procgen(options, seeds), 2, options.frame_gap)
