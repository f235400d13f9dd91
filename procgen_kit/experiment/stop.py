"""The `stop` section: the first result to reach its value ends the run."""

import math
import re
from collections.abc import Mapping
from typing import Any

from procgen_kit.errors import InputError, suggest
from procgen_kit.experiment.variants import flattened
from procgen_kit.options import as_mapping, unquoted

BUDGETS = ("timesteps_total", "time_total_s", "training_iteration")
"""The keys that tell how much of a run is left."""
INTERRUPTED, BY_SCHEDULER, BY_CALLBACK = "interrupted", "scheduler", "on_train_result"
"""What a result's `stop_reason` may be, beside a key of `stop`."""
_COUNTS = ("timesteps_total", "training_iteration", "episodes_total")
_MEANS = ("episode_reward_mean", "episode_reward_min", "episode_reward_max", "episode_len_mean")
_KEYS: tuple[str, ...] = (*_COUNTS, "time_total_s", *_MEANS)
_KEYS += tuple(f"evaluation/{key}" for key in _MEANS)


def check_result_key(key: str, place: str) -> None:
    if key not in _KEYS and not key.removeprefix("evaluation/").startswith("custom_metrics/"):
        raise InputError(f"{place}: unknown key.{suggest(key, _KEYS)}")


def check_best_metric(metric: str, keeps_best: bool, evaluates: bool) -> None:
    """Raise InputError unless `best_checkpoint_metric` can rank this run's weights."""
    key = metric.removeprefix("-")
    if not re.fullmatch("(evaluation/)?custom_metrics/.+_mean", key):
        raise InputError(
            "best_checkpoint_metric: should be like evaluation/custom_metrics/is_success_mean or"
            f" -custom_metrics/crashes_mean, but is {metric!r:.60}."
        )
    if not keeps_best:
        raise InputError("best_checkpoint_metric: needs keep_best_checkpoint.")
    if key.startswith("evaluation/") and not evaluates:
        raise InputError("best_checkpoint_metric: needs config.evaluation_interval.")


def parse_stop(section: Any) -> dict[str, float]:
    stop: dict[str, float] = {}
    for key, written in flattened(as_mapping(section, "stop"), "/").items():
        check_result_key(key, f"stop.{key}")
        value = unquoted(written)
        if value is None:
            continue
        if type(value) not in (int, float) or not abs(value) < 1e18:
            raise InputError(f"stop.{key}: should be a number such as 8e6, but is {value!r:.60}.")
        if key in _COUNTS and (value < 1 or value != math.floor(value)):
            raise InputError(f"stop.{key}: should be a whole number above 0, but is {value}.")
        if key == "time_total_s" and value <= 0:
            raise InputError(f"stop.{key}: should be above 0, but is {value}.")
        stop[key] = int(value) if key in _COUNTS else value
    return stop


def reached(stop: Mapping[str, float], result: Mapping[str, Any]) -> str | None:
    """The key of `stop` that `result` has reached, if any."""
    flat = flattened(result, "/")
    return next(
        (k for k, threshold in stop.items() if flat.get(k) is not None and flat[k] >= threshold),
        None,
    )


def share_spent(stop: Mapping[str, float], *used: float) -> float:
    """From 0 to 1, of whichever budget is nearest its end. `used` follows `BUDGETS`."""
    shares = (each / stop.get(key, math.inf) for key, each in zip(BUDGETS, used, strict=True))
    return min(1, max(shares))
