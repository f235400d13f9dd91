"""The one trial that a Python caller describes, by a file or by a dict."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from procgen_kit.errors import InputError
from procgen_kit.experiment.trial import Trial
from procgen_kit.loading.trials import load_trials, resolve_document
from procgen_kit.plugins import registry, workspace
from procgen_kit.plugins.objects import Objects, object_names, with_names


def trial_from_python(
    experiment: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any],
    seed: int | None,
) -> tuple[Trial, Objects]:
    """Return the validated trial, and the plug-ins that were given as objects."""
    workspace.ensure_active()
    objects: Objects = {}
    changes = [f"{k}={_as_json(v)}" for k, v in with_names(overrides, objects).items()]
    seeds = [] if seed is None else [json.loads(_as_json(seed))]
    if isinstance(experiment, Mapping):
        values = json.loads(_as_json(with_names(experiment, objects)))
        registry.define(objects)
        is_one_experiment = not values or not all(isinstance(v, dict) for v in values.values())
        trials = resolve_document(
            {"default": values} if is_one_experiment else values, changes, seeds
        )
    else:
        registry.define(objects)
        trials = load_trials(Path(experiment).expanduser(), changes, seeds)
    if len(trials) > 1:
        raise InputError(
            f"a Trainer runs one trial, but this describes {len(trials)}. Choose one with"
            " `overrides`, or run the sweep with `procgen-kit train`."
        )
    named = {key: registry.require(*key) for key in object_names(trials[0].to_dict())}
    return trials[0], objects | named


def _as_json(value: Any) -> str:
    def convert(other: Any) -> Any:
        if hasattr(other, "tolist"):
            return other.tolist()
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        raise InputError(
            f"{other!r:.60} cannot be stored with the experiment. Only env, run and"
            " model.custom_model take objects; the rest are numbers, text, lists and dicts."
        )

    return json.dumps(value, default=convert)
