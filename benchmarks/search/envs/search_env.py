"""Two stacked frames that lie several steps apart, as a candidate for the search."""

from collections.abc import Sequence

from pydantic import PositiveInt

from envs.frame_stack import FrameDifference
from envs.procgen_env_wrapper import ProcgenOptions, make_procgen
from procgen_kit.api import VectorEnv, register_vector_env


class FrameGapOptions(ProcgenOptions):
    frame_gap: PositiveInt = 1
    """Steps between the two frames."""


@register_vector_env("search_env", FrameGapOptions)
def make_search_env(options: FrameGapOptions, seeds: Sequence[int]) -> VectorEnv:
    """Procgen with the newest frame, and its difference from an older one."""
    return FrameDifference(make_procgen(options, seeds), 2, options.frame_gap)
