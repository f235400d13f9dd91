"""Stored experiments, which keep their settings when options are added or defaults change."""

import copy
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from procgen_kit.errors import located
from procgen_kit.experiment.keys import Experiment
from procgen_kit.experiment.model_section import ModelSection
from procgen_kit.experiment.trial import Trial, resolve_trial
from procgen_kit.experiment.variants import with_value
from procgen_kit.loading.trials import KeyTree, given_keys
from procgen_kit.options import (
    Options,
    added_options,
    nested_options,
    options_without_effect_on_procgen,
)
from procgen_kit.plugins import registry
from procgen_kit.plugins.algorithm_lookup import find_algorithm
from procgen_kit.plugins.env_lookup import find_env

Settings = dict[tuple[str, ...], Any]
"""Values of an experiment, by their paths of keys."""
_ABSENT = object()
"""Stands for a key that the stored experiment lacks, such as one that another key brings."""


def stored_trial(name: str, experiment: Mapping[str, Any]) -> Trial:
    """Resolve a stored experiment, giving each later option the value that it then ran with."""
    completed = copy.deepcopy(dict(experiment))
    for options, section in _sections(completed):
        section.update(added_options(options) | section)
    return resolve_trial(name, completed)


def as_first_released(trial: Trial) -> dict[str, Any]:
    """Return the trial as a dict, without the later options that behave as release 1 did."""
    experiment = trial.to_dict()
    if "keep_best_checkpoint" not in trial.experiment.model_fields_set:
        experiment["keep_best_checkpoint"] = False  # Its default then. It never changes a score.
    for options, section in _sections(experiment):
        irrelevant = options_without_effect_on_procgen(options)
        for key, before in added_options(options).items():
            if key in section and (section[key] == before or key in irrelevant):
                del section[key]
    return experiment


def stored_defaults(trial: Trial, stored: Trial, given_then: KeyTree) -> Settings:
    """Return the stored value of each key that was left at a default which has since changed."""
    return dict(_stored_defaults(stored.to_dict(), trial.to_dict(), given_then, given_keys(trial)))


def with_settings(trial: Trial, settings: Settings) -> Trial:
    """Return the trial with these values, validated."""
    if not settings:
        return trial
    experiment = trial.to_dict()
    for path, value in settings.items():
        experiment = with_value(experiment, path, value)
        if value is _ABSENT:
            del setting(experiment, path[:-1])[path[-1]]
    resolved = resolve_trial(trial.name, experiment)
    return replace(trial, experiment=resolved.experiment, config=resolved.config)


def adopted(fitted: Trial, requested: Trial, settings: Settings) -> Trial:
    """Apply `settings` to `fitted`, except to keys that were changed to fit the machine."""
    if settings.get(("config", "device"), "auto") is None:  # Give back a GPU that `auto` took.
        share = min(fitted.config.num_gpus_per_learner, requested.config.num_gpus_per_learner)
        fitted = fitted.with_config(num_gpus_per_learner=share)
    now, asked = fitted.to_dict(), requested.to_dict()
    return with_settings(
        fitted, {p: v for p, v in settings.items() if setting(now, p) == setting(asked, p)}
    )


def setting(experiment: Any, path: tuple[str, ...]) -> Any:
    """Return the value at `path`, or None if there is none."""
    for key in path:
        experiment = experiment.get(key) if isinstance(experiment, dict) else None
    return experiment


def listed(settings: Settings) -> str:
    """Spell the settings as `--set` takes them."""
    present = {".".join(path): value for path, value in settings.items() if value is not _ABSENT}
    return ", ".join(f"{key}={json.dumps(value)}" for key, value in present.items())


def _stored_defaults(
    old: dict[str, Any], new: dict[str, Any], given_then: KeyTree, given_now: KeyTree
) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key in new:
        value = old.get(key, _ABSENT)
        if isinstance(value, dict) and isinstance(new[key], dict):
            below = given_then.get(key, {}), given_now.get(key, {})
            for path, kept in _stored_defaults(value, new[key], *below):
                yield (key, *path), kept
        elif new[key] != value and key not in given_then and key not in given_now:
            yield (key,), value


def _sections(experiment: dict[str, Any]) -> Iterator[tuple[type[Options], dict[str, Any]]]:
    config = experiment.get("config") or {}
    model = config.get("model") or {}
    yield from _with_nested(Experiment, experiment)
    with located("run"):
        yield from _with_nested(find_algorithm(experiment["run"]).config_class, config)
    with located("env"):
        yield from _with_nested(find_env(experiment["env"]).options, config.get("env_config"))
    if "custom_model_config" in model:  # Otherwise the network is RLlib's own.
        yield ModelSection, model
    if plugin := registry.find("models", model.get("custom_model") or "default"):
        yield from _with_nested(plugin.options, model.get("custom_model_config"))


def _with_nested(
    options: type[Options], section: Any
) -> Iterator[tuple[type[Options], dict[str, Any]]]:
    if isinstance(section, dict):
        yield options, section
        for key, nested in nested_options(options).items():
            yield from _with_nested(nested, section.get(key))
