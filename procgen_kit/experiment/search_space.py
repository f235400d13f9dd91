"""The `search` section, and the space of settings that it searches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import PositiveInt

from procgen_kit.errors import InputError
from procgen_kit.experiment import variants
from procgen_kit.experiment.ranges import Range
from procgen_kit.experiment.stop import check_result_key
from procgen_kit.options import Options, as_mapping, parse_options

NO_RANGE = "search: needs a range in config, as in lr: {loguniform: [1e-5, 1e-2]}."
_SEARCH_KEYS = ("search", "scheduler", "num_samples", "search_seed")


class Search(Options):
    type: Literal["optuna"]
    """Optuna's tree-structured Parzen estimator (TPE)."""
    metric: str = "episode_reward_mean"
    """The result whose last value, averaged over a trial's runs, is the trial's score."""
    mode: Literal["max", "min"] = "max"
    """Whether more of it is better, or less."""
    n_startup_trials: PositiveInt = 10
    """So many trials are drawn at random before TPE takes over."""
    max_concurrent_trials: PositiveInt = 1
    """So many trials are suggested at once. The next are suggested when all of them have ended."""


def parse_search(section: Any) -> Search | None:
    if section is None:
        return None
    values = {"type": section} if isinstance(section, str) else as_mapping(section, "search")
    search = parse_options(Search, values, "search")
    check_result_key(search.metric, "search.metric")
    return search


@dataclass(frozen=True)
class SearchSpace:
    """An experiment as it was written, with its ranges, its grid and its seeds."""

    written: dict[str, Any]

    @property
    def ranges(self) -> dict[variants.Path, Range]:
        return dict(variants.ranges_in(self.written.get("config"), ("config",)))

    @property
    def num_samples(self) -> int:
        return int(float(self.written.get("num_samples", 1)))

    def check(self) -> None:
        if isinstance(self.written.get("num_samples"), dict):
            raise InputError("num_samples: should be one number in a search.")
        for path, each in self.ranges.items():
            if any(variants.ranges_in(each.values, (*path, "choice"))):
                raise InputError(f"{dotted(path)}: a search takes no range inside a choice.")

    def at(self, values: Sequence[Any]) -> dict[str, Any]:
        """Return the ordinary experiment that has these values in place of the ranges."""
        experiment = {key: v for key, v in self.written.items() if key not in _SEARCH_KEYS}
        for path, value in zip(self.ranges, values, strict=True):
            experiment = variants.with_value(experiment, path, value)
        return experiment

    def values(self, params: Mapping[str, Any]) -> list[Any]:
        """Convert Optuna's parameters, in which a choice is an index, to the ranges' values."""
        return [
            each.values[params[dotted(path)]]
            if each.kind == "choice"
            else each.nearest(params[dotted(path)])
            for path, each in self.ranges.items()
        ]


def dotted(path: variants.Path) -> str:
    return ".".join(map(str, path))
