"""The keys of algorithms that read recorded play."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat, field_validator

from procgen_kit.options import Added, Options


def minari_root() -> Path:
    """Return the folder in which Minari looks for data sets by their ids."""
    root = os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")
    return Path(os.path.abspath(os.path.expanduser(root)))


class InputOptions(Options):
    """Goes before an algorithm's config among the bases of a new one."""

    input: str = Field(min_length=1)
    """A Minari data set, by its folder or its local id, or an HDF5 file in D4RL's layout."""
    input_memory_gb: PositiveFloat = 1
    """At most this much of it is held at once. A larger one streams, in shuffled episodes."""
    allow_jpeg_input: Annotated[bool, Added(before=True)] = False
    """Accept a Minari data set whose frames are JPEG, and so differ from those of the env."""
    reference_returns: tuple[float, float] | None = None
    """The returns that have a `normalized_score` of 0 and 100. Null takes the data set's."""

    @field_validator("input")
    @classmethod
    def _as_absolute_path(cls, given: str) -> str:
        path = Path(os.path.abspath(os.path.expanduser(given)))
        by_id = minari_root() / given
        return str(by_id if not os.path.exists(path) and os.path.isdir(by_id) else path)

    @field_validator("reference_returns")
    @classmethod
    def _is_a_range(cls, ends: tuple[float, float] | None) -> tuple[float, float] | None:
        if ends and ends[0] >= ends[1]:
            raise ValueError("should be a low return and then a higher one")
        return ends
