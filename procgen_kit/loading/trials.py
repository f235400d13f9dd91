"""From an experiment file to trials."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from procgen_kit.compat.translate import is_from_2020, translate, without_synonyms
from procgen_kit.credentials import redact
from procgen_kit.errors import InputError, collecting_notices, located, suggest
from procgen_kit.experiment import variants
from procgen_kit.experiment.model_section import ModelSection
from procgen_kit.experiment.search_space import NO_RANGE, SearchSpace
from procgen_kit.experiment.sweeps import check_sweep
from procgen_kit.experiment.trial import Trial, resolve_trial
from procgen_kit.experiment.yaml_text import read_yaml
from procgen_kit.options import as_mapping, option_names
from procgen_kit.plugins import workspace
from procgen_kit.seeding import derive_seed

_SHAPE = "should be an experiment's name, with env, run, stop and config indented under it."
_SINGLE_TRIAL = "scheduler has no effect on one trial. Set num_samples, or use grid_search."
LOCATION_KEYS = ("local_dir", "upload_dir")

KeyTree = dict[str, Any]
"""The keys of a section, each with the keys below it, and without any values."""


@dataclass(frozen=True)
class LoadedTrial(Trial):
    """A trial with what its file said beyond the resolved values."""

    given: KeyTree = field(default_factory=dict)
    """The keys that the file or `--set` gave. All others are at their defaults."""
    locations: dict[str, str] = field(default_factory=dict, repr=False)
    """`local_dir` and `upload_dir` with their credentials, which `experiment` has masked."""
    space: SearchSpace | None = field(default=None, repr=False)
    """What the experiment's `search` searches. This trial is one random point of it."""


def given_keys(trial: Trial) -> KeyTree:
    """Return the keys that were not left at their defaults: all, for a trial from no file."""
    return trial.given if isinstance(trial, LoadedTrial) else key_tree(trial.to_dict())


def location(trial: Trial, key: str) -> str | None:
    """Return `local_dir` or `upload_dir` with its credentials. It must not be shown or stored."""
    written = trial.locations if isinstance(trial, LoadedTrial) else {}
    return written.get(key, getattr(trial.experiment, key))


def key_tree(experiment: Mapping[str, Any]) -> KeyTree:
    """Return an experiment's keys, with the model's options where a resolved one has them."""

    def keys(section: Any) -> KeyTree:
        return {k: keys(v) for k, v in section.items()} if isinstance(section, Mapping) else {}

    tree = keys(experiment)
    model = tree.get("config", {}).get("model", {})
    for key in sorted(model.keys() - set(option_names(ModelSection))):
        model.setdefault("custom_model_config", {})[key] = model[key]
    return tree


def load_trials(
    file: Path, overrides: Sequence[str] = (), seeds: Sequence[int] = ()
) -> list[Trial]:
    """Return every trial of every experiment in `file`, which may be in the workspace."""
    notices: list[str] = []
    with located(file):
        document = read_yaml(_find(file), notices)
        return resolve_document(document, overrides, seeds, notices)


def resolve_document(
    document: Any, overrides: Sequence[str], seeds: Sequence[int], notices: Sequence[str] = ()
) -> list[Trial]:
    changes = [_parse_override(text) for text in overrides]
    if not document:
        raise InputError(f"is empty. It {_SHAPE}")
    if not isinstance(document, dict) or isinstance(document.get("run"), str):
        raise InputError(f"its top {_SHAPE}")
    unresolved, spaces = [], {}
    for name, experiment in document.items():
        check_name(name)
        experiment = as_mapping(experiment, name)
        as_written = experiment
        with located(name):
            for path, value in changes:
                experiment = variants.with_value(without_synonyms(experiment, path), path, value)
            if experiment.get("search") is not None:
                spaces[name] = SearchSpace(variants.with_seeds(experiment, seeds))
            is_old = is_from_2020(as_written or experiment)
            unresolved += [
                (name, is_old, redact(label), values)
                for label, values in variants.expand(experiment, seeds)
            ]
        variants.check_trial_count(len(unresolved))

    trials: list[Trial] = []
    for name, is_old, label, values in unresolved:
        with located(f"{name} ({label})" if label else name), collecting_notices() as translated:
            trial = _resolve(name, translate(values, is_old))
        endless = (
            () if trial.stop else ("There is no `stop`, so this runs until it is interrupted.",)
        )
        trial = replace(
            trial, label=label, notices=(*notices, *translated, *trial.notices, *endless)
        )
        if name in spaces:
            # What `check` prints has no range, and must load again.
            more = () if spaces[name].ranges else (NO_RANGE,)
            trial = replace(trial, space=spaces[name], notices=(*trial.notices, *more))
        variants.check_trial_count(len(trials) + trial.experiment.num_samples)
        trials += _repeated(trial)
    for name in document:
        with located(name):
            check_sweep(own := [trial for trial in trials if trial.name == name])
            if name in spaces:
                _check_space(name, spaces[name])
        if len(own) == 1 and own[0].scheduler and NO_RANGE not in own[0].notices:
            trials[trials.index(own[0])] = own[0].with_config(_SINGLE_TRIAL)
    return trials


def _check_space(name: str, space: SearchSpace) -> None:
    """Refuse a range whose bounds or choices are invalid before a search reaches them."""
    space.check()
    extremes = [each.extremes for each in space.ranges.values()]
    for number in range(max(map(len, extremes), default=0)):
        experiment = space.at([values[number % len(values)] for values in extremes])
        _resolve(name, translate(variants.expand(experiment, [])[0][1], is_from_2020(experiment)))


def _parse_override(text: str) -> tuple[variants.Path, Any]:
    try:
        return variants.parse_override(text)
    except InputError as error:
        # The message quotes the start of the text, which may end in the middle of a secret.
        raise InputError(str(error).replace(text[:80], redact(text)[:80])) from None


def _resolve(name: str, values: dict[str, Any]) -> LoadedTrial:
    locations = {key: values[key] for key in LOCATION_KEYS if values.get(key) is not None}
    for key, value in locations.items():
        if not isinstance(value, str):
            raise InputError(f"{key}: should be a folder or a URI, but is {redact(repr(value))}.")
    if "://" in str(values.get("restore")):
        raise InputError("restore: should be a path on this machine, not a URI.")
    trial = resolve_trial(name, values | {key: redact(uri) for key, uri in locations.items()})
    return LoadedTrial(**vars(trial), given=key_tree(values), locations=locations)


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
