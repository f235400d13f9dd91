"""The `stop` section: the first result to reach its value ends the run."""

import math
from collections.abc import Mapping
from typing import Any

from procgen_kit.errors import InputError, suggest
from procgen_kit.experiment.variants import flattened
from procgen_kit.options import as_mapping

_COUNTS = ("timesteps_total", "training_iteration", "episodes_total")
_MEANS = ("episode_reward_mean", "episode_reward_min", "episode_reward_max", "episode_len_mean")
_KEYS = (*_COUNTS, "time_total_s", *_MEANS)
_RLLIB_NAMES = {
    "num_env_steps_sampled_lifetime": "timesteps_total",
    "env_runners/num_env_steps_sampled_lifetime": "timesteps_total",
    "env_runners/num_episodes_lifetime": "episodes_total",
    "env_runners/episode_return_mean": "episode_reward_mean",
    "env_runners/episode_return_min": "episode_reward_min",
    "env_runners/episode_return_max": "episode_reward_max",
    "env_runners/episode_len_mean": "episode_len_mean",
}


def parse_stop(section: Any) -> dict[str, float]:
    stop: dict[str, float] = {}
    for written, value in flattened(as_mapping(section, "stop"), "/").items():
        key = _RLLIB_NAMES.get(written, written)
        if key not in _KEYS and not key.startswith("custom_metrics/"):
            hint = suggest(key, _KEYS, list_up_to=0) or suggest(key, (*_KEYS, *_RLLIB_NAMES))
            raise InputError(f"stop.{written}: unknown key.{hint}")
        if value is None:
            continue
        if type(value) not in (int, float) or not abs(value) < 1e18:
            raise InputError(
                f"stop.{written}: should be a number such as 8e6, but is {value!r:.60}."
            )
        if key in _COUNTS and (value < 1 or value != math.floor(value)):
            raise InputError(f"stop.{written}: should be a whole number above 0, but is {value}.")
        if key == "time_total_s" and value <= 0:
            raise InputError(f"stop.{written}: should be above 0, but is {value}.")
        stop[key] = min(int(value) if key in _COUNTS else value, stop.get(key, math.inf))
    return stop


def reached(stop: Mapping[str, float], result: Mapping[str, Any]) -> str | None:
    """The key of `stop` that `result` has reached, if any."""
    flat = flattened(result, "/")
    return next(
        (k for k, mark in stop.items() if flat.get(k) is not None and flat[k] >= mark), None
    )
