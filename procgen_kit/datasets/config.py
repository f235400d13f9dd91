"""The keys of algorithms that read recorded play."""

import os
from pathlib import Path

from pydantic import Field, PositiveFloat, field_validator

from procgen_kit.options import Options


class InputOptions(Options):
    """Goes before an algorithm's config among the bases of a new one."""

    input: str = Field(min_length=1)
    """A Minari data set, by its folder or its local id, or an HDF5 file in D4RL's layout."""
    input_memory_gb: PositiveFloat = 1
    """At most this much of it is held at once. A larger one streams, in shuffled episodes."""
    reference_returns: tuple[float, float] | None = None
    """The returns that have a `normalized_score` of 0 and 100. Null takes the data set's."""

    @field_validator("input")
    @classmethod
    def _as_absolute_path(cls, given: str) -> str:
        path = Path(os.path.abspath(os.path.expanduser(given)))
        root = os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")
        by_id = Path(os.path.abspath(os.path.expanduser(root)), given)
        return str(by_id if not os.path.exists(path) and os.path.isdir(by_id) else path)

    @field_validator("reference_returns")
    @classmethod
    def _is_a_range(cls, ends: tuple[float, float] | None) -> tuple[float, float] | None:
        if ends and ends[0] >= ends[1]:
            raise ValueError("should be a low return and then a higher one")
        return ends
