"""`--resume`: finding each trial's earlier run, here or at its storage URI."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from procgen_kit.checkpoints.search import Warn, numbered
from procgen_kit.errors import InputError
from procgen_kit.experiment.trial import Trial
from procgen_kit.experiment.variants import flattened
from procgen_kit.layout import FOLDER_NAME, RECORD
from procgen_kit.loading.stored import Settings, stored_defaults, stored_trial, with_settings
from procgen_kit.loading.trials import LOCATION_KEYS
from procgen_kit.runs.folder import Destination, RunFolder, runs_in
from procgen_kit.runs.storage import Storage

_MAY_CHANGE = (*LOCATION_KEYS, "keep_best_checkpoint", "config.device")


@dataclass(frozen=True)
class EarlierRun:
    folder: RunFolder
    """It may exist only at the storage URI so far."""
    settings: Settings
    """The stored values that replace defaults which have changed since."""
    differences: list[str]
    """What stands in the way of resuming it."""
    has_work: bool = False


Candidate = tuple[RunFolder, bool]
"""A run, and whether it has checkpoints."""


def earlier_runs(
    trials: Sequence[Trial], destination: Destination, warn: Warn
) -> list[EarlierRun | None]:
    """Find the newest run of each trial's experiment. Refuse an experiment that has changed."""
    parents = [destination.folder(trial) for trial in trials]
    uris = {parent: dict[str, None]() for parent in parents}
    for trial, parent in zip(trials, parents, strict=True):
        uris[parent] |= dict.fromkeys(filter(None, [destination.storage(trial)]))
    free = {parent: _candidates(parent, list(uris[parent]), warn) for parent in uris}
    found: list[EarlierRun | None] = []
    for trial, parent in zip(trials, parents, strict=True):
        alike = [
            _compare(*run, trial) for run in free[parent] if run[0].record["label"] == trial.label
        ]
        # Release 1 did not record which keys a file gave, so several of its runs may fit.
        fitting = (run for run in alike if not run.differences)
        best = min(fitting, key=lambda run: (not run.has_work, _guesses(run)), default=None)
        found.append(best)
        free[parent] = [run for run in free[parent] if not best or run[0] is not best.folder]

    # A sweep may have gained a value, but something of it must be there unchanged.
    recognised = {parent for parent, run in zip(parents, found, strict=True) if run}
    for trial, parent, run in zip(trials, parents, found, strict=True):
        if run:
            continue
        rivals = [rival for rival in free[parent] if rival[0].record["label"] == trial.label]
        if not rivals and parent not in recognised:
            rivals = free[parent]
        if rivals:
            rival = _compare(*rivals[0], trial)
            lines = rival.differences or [f"it was '{rival.folder.record['label']}'"]
            heading = f"cannot resume {rival.folder.path}: the experiment has changed."
            raise InputError(
                "\n  ".join([heading, *lines])
                + "\nUndo the change, or train without --resume to start a new run."
            )
        warn(f"There is no earlier run to resume in {parent}, so this one starts afresh.")
    return found


def _guesses(run: EarlierRun) -> int:
    return 0 if "given" in run.folder.record else len(run.settings)


def _candidates(parent: Path, uris: list[str], warn: Warn) -> list[Candidate]:
    """List an experiment's runs, newest first, with those that have no checkpoint last."""
    runs = {run.path.name: run for run in runs_in(parent, warn)}
    saved = {name for name, run in runs.items() if numbered(run.path)}
    for storage in (Storage(uri, parent.name) for uri in uris):
        with storage.refusing("cannot be fetched"):
            paths = [name.split("/") for name in storage.sizes()]
            records = {p[0]: storage.read("/".join(p)) for p in paths if p[1:] == [RECORD]}
        saved |= {path[0] for path in paths if path[1:] and FOLDER_NAME.fullmatch(path[1])}
        for name, data in records.items():
            try:
                run = RunFolder.parse(parent / name, data)
            except InputError as error:
                warn(f"Skipping the copy of a run at {storage.uri}: {error}")
                continue
            runs[name] = max(runs.get(name, run), run, key=lambda r: len(r.record["launches"]))
    # A launch that was cut short before it saved anything must not hide the run before it,
    # unless it was started because that run could not be resumed.
    found = [(run, name in saved or "replaces" in run.record) for name, run in runs.items()]
    return sorted(found, key=lambda each: (not each[1], -each[0].record["created"]))


def _compare(folder: RunFolder, has_work: bool, trial: Trial) -> EarlierRun:
    """Compare a run with the trial. A raised or removed `stop` is no difference."""
    run, before = EarlierRun(folder, {}, [], has_work), folder.record["requested"]
    if (before.get("run"), before.get("env")) == (trial.experiment.run, trial.experiment.env):
        try:
            stored = stored_trial(trial.name, before)
        except InputError as error:
            return replace(run, differences=[str(error)])
        before = stored.to_dict()
        settings = {
            path: value
            for path, value in stored_defaults(trial, stored, folder.given).items()
            if path[0] not in ("stop", *_MAY_CHANGE)
        }
        with suppress(InputError):  # They clash with a changed key, which is listed below.
            trial, run = with_settings(trial, settings), replace(run, settings=settings)
    old, new = flattened(before, "."), flattened(trial.to_dict(), ".")
    for key in sorted(old.keys() | new.keys()):
        was, now = old.get(key), new.get(key)
        if key == "config.seed" and now == folder.record["seed"]:
            continue
        is_raised = key.startswith("stop.") and new.get(key, math.inf) >= old.get(key, math.inf)
        if was != now and not is_raised and key not in _MAY_CHANGE:
            hint = " (a stop may only be raised)" if key.startswith("stop.") else ""
            run.differences.append(f"{key}: was {was!r}, is now {now!r}{hint}")
    return run
