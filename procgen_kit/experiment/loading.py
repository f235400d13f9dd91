"""From an experiment file to trials."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from procgen_kit.compat.translate import is_from_2020, translate, without_synonyms
from procgen_kit.errors import InputError, collecting_notices, located, suggest
from procgen_kit.experiment import variants
from procgen_kit.experiment.sweeps import check_sweep
from procgen_kit.experiment.trial import Trial, resolve_trial
from procgen_kit.experiment.yaml_text import read_yaml
from procgen_kit.options import as_mapping
from procgen_kit.plugins import workspace
from procgen_kit.seeding import derive_seed

_SHAPE = "should be an experiment's name, with env, run, stop and config indented under it."
_LONELY = "scheduler has no effect on one trial. Set num_samples, or use grid_search."


def load_trials(
    file: Path, overrides: Sequence[str] = (), seeds: Sequence[int] = ()
) -> list[Trial]:
    """Every trial of every experiment in `file`, which may also be relative to the workspace."""
    notices: list[str] = []
    with located(file):
        document = read_yaml(_find(file), notices)
        return resolve_document(document, overrides, seeds, notices)


def resolve_document(
    document: Any, overrides: Sequence[str], seeds: Sequence[int], notices: Sequence[str] = ()
) -> list[Trial]:
    changes = [variants.parse_override(text) for text in overrides]
    if not document:
        raise InputError(f"is empty. It {_SHAPE}")
    if not isinstance(document, dict) or isinstance(document.get("run"), str):
        raise InputError(f"its top {_SHAPE}")
    unresolved = []
    for name, experiment in document.items():
        check_name(name)
        experiment = as_mapping(experiment, name)
        as_written = experiment
        with located(name):
            for path, value in changes:
                experiment = variants.with_value(without_synonyms(experiment, path), path, value)
            is_old = is_from_2020(as_written or experiment)
            unresolved += [
                (name, is_old, *variant) for variant in variants.expand(experiment, seeds)
            ]
        variants.check_trial_count(len(unresolved))

    trials: list[Trial] = []
    for name, is_old, label, values in unresolved:
        with located(f"{name} ({label})" if label else name), collecting_notices() as translated:
            trial = resolve_trial(name, translate(values, is_old))
        endless = (
            () if trial.stop else ("There is no `stop`, so this runs until it is interrupted.",)
        )
        trial = replace(
            trial, label=label, notices=(*notices, *translated, *trial.notices, *endless)
        )
        variants.check_trial_count(len(trials) + trial.experiment.num_samples)
        trials += _repeated(trial)
    for name in document:
        with located(name):
            check_sweep(own := [trial for trial in trials if trial.name == name])
        if len(own) == 1 and own[0].scheduler:
            trials[trials.index(own[0])] = own[0].with_config(_LONELY)
    return trials


def _repeated(trial: Trial) -> list[Trial]:
    count, seed = trial.experiment.num_samples, trial.config.seed
    if count == 1:
        return [trial]
    once = replace(trial, experiment=trial.experiment.model_copy(update={"num_samples": 1}))
    return [
        replace(once, label=f"{trial.label},sample={number}".lstrip(",")).with_config(
            seed=derive_seed(seed, "sample", number) if number and seed is not None else seed
        )
        for number in range(count)
    ]


def _find(file: Path) -> Path:
    if file.exists():
        return file
    if shipped := workspace.find_file(file):
        return shipped
    nearby = [str(file.parent / other.name) for other in file.parent.glob("*.y*ml")]
    raise InputError(f"there is no such file.{suggest(str(file), nearby, list_up_to=0)}")


def check_name(name: str) -> None:
    if (
        name.strip(". ") == ""
        or len(name.encode(errors="replace")) > 200
        or re.search(r"[/\\\x00-\x1f\ud800-\udfff]", name)
    ):
        raise InputError(f"the name {name!r:.60} cannot be a folder's. Keep it short, without '/'.")
