"""`train`'s flags that stand for keys of the experiment, with or without a file."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from procgen_kit.errors import InputError, located
from procgen_kit.experiment.ranges import KINDS
from procgen_kit.experiment.trial import Trial
from procgen_kit.experiment.yaml_text import parse_yaml
from procgen_kit.loading.trials import check_name, load_trials, resolve_document
from procgen_kit.options import as_mapping


def trials_from_flags(
    file: Path | None,
    name: str | None,
    keys: Mapping[str, str | None],
    overrides: Sequence[str],
    seeds: Sequence[int],
) -> list[Trial]:
    changes = []
    for key, text in keys.items():
        if text is not None and key in ("config", "stop"):
            with located(f"--{key}"):
                changes += _assignments(key, as_mapping(parse_yaml(text), "the value"))
        elif text is not None:
            changes.append(
                f"{key}={json.dumps(text) if key in ('run', 'env', 'restore') else text}"
            )
    changes += overrides
    if file is None:
        if not keys["run"]:
            raise InputError("name an experiment file with -f FILE, or give --run and --env.")
        return resolve_document({name or "default": {}}, changes, seeds)
    trials = load_trials(file, changes, seeds)
    if name is None:
        return trials
    check_name(name)
    if len({trial.name for trial in trials}) > 1:
        raise InputError(f"--experiment-name: {file} holds several experiments.")
    return [replace(trial, name=name) for trial in trials]


def _assignments(path: str, value: object) -> list[str]:
    if isinstance(value, dict) and not value.keys() & {"grid_search", *KINDS}:
        return [each for key, part in value.items() for each in _assignments(f"{path}.{key}", part)]
    return [f"{path}={json.dumps(value)}"]
