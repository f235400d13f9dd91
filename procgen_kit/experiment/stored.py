"""Experiments that an earlier release stored, and that lack the options added since."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from procgen_kit.errors import located
from procgen_kit.experiment.trial import Experiment, Trial, find_algorithm, resolve_trial
from procgen_kit.options import Options, added_options, nested_options
from procgen_kit.plugins import registry
from procgen_kit.plugins.env_lookup import find_env


def stored_trial(name: str, experiment: Mapping[str, Any]) -> Trial:
    """Resolve a stored experiment, giving each later option the value that it then ran with."""
    completed = copy.deepcopy(dict(experiment))
    for options, section in _sections(completed):
        section.update(added_options(options) | section)
    return resolve_trial(name, completed)


def as_first_released(trial: Trial) -> dict[str, Any]:
    """Return the trial as a dict, without the later options that behave as release 1 did."""
    experiment = trial.to_dict()
    for options, section in _sections(experiment):
        for key, before in added_options(options).items():
            if key in section and section[key] == before:
                del section[key]
    return experiment


def _sections(experiment: dict[str, Any]) -> Iterator[tuple[type[Options], dict[str, Any]]]:
    config = experiment.get("config") or {}
    model = config.get("model") or {}
    yield from _with_nested(Experiment, experiment)
    with located("run"):
        yield from _with_nested(find_algorithm(experiment["run"]).config_class, config)
    with located("env"):
        yield from _with_nested(find_env(experiment["env"]).options, config.get("env_config"))
    if plugin := registry.find("models", model.get("custom_model") or "default"):
        yield from _with_nested(plugin.options, model.get("custom_model_config"))


def _with_nested(
    options: type[Options], section: Any
) -> Iterator[tuple[type[Options], dict[str, Any]]]:
    if isinstance(section, dict):
        yield options, section
        for key, nested in nested_options(options).items():
            yield from _with_nested(nested, section.get(key))
