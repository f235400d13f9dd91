"""Giving each trial a folder and a seed: a new run's, or those of the run that it resumes."""

import math
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.checkpoints.search import Warn, numbered, sound_checkpoints
from procgen_kit.errors import InputError
from procgen_kit.experiment.stop import reached
from procgen_kit.experiment.stored import stored_trial
from procgen_kit.experiment.trial import Trial
from procgen_kit.experiment.variants import flattened
from procgen_kit.runs.folder import RECORD, Destination, RunFolder
from procgen_kit.runs.keeper import INTERRUPTED
from procgen_kit.runs.provenance import this_launch
from procgen_kit.runs.restore import checkpoint_to_restore
from procgen_kit.runs.result_files import read_results
from procgen_kit.runs.storage import Storage
from procgen_kit.seeding import fresh_seed


@dataclass(frozen=True)
class Run:
    trial: Trial
    folder: Path
    storage: str | None
    resumes: Checkpoint | None = None
    is_finished: bool = False

    @property
    def title(self) -> str:
        return f"{self.trial.name} {self.trial.label}".strip()


def plan_runs(
    requested: Sequence[Trial],
    fitted: Sequence[Trial],
    destination: Destination,
    warn: Warn,
    stack: ExitStack,
) -> list[Run]:
    """Give each trial its run directory, which is held until `stack` closes."""
    stores = {(destination.storage(t), t.name, destination.folder(t)) for t in requested}
    for uri, name, parent in stores:
        if uri:
            Storage(uri, name).check_writable()
        if uri and destination.resume:
            Storage(uri, name).download(parent)
    earlier: list[RunFolder | None] = [None] * len(requested)
    if destination.resume:
        earlier = _earlier_runs(requested, destination, warn)
    for claimed in filter(None, earlier):
        claimed.lock()
    launch, runs = this_launch(), []
    for wanted, trial, folder in zip(requested, fitted, earlier, strict=True):
        checkpoint, storage = None, destination.storage(wanted)
        if folder:
            checkpoint = next(sound_checkpoints(folder.path, warn), None)
            if _is_finished(wanted, folder, checkpoint):
                runs.append(Run(trial, folder.path, storage, checkpoint, is_finished=True))
                continue
            _clear_the_way(folder.path, checkpoint)
            trial = trial.for_given_weights() if checkpoint else trial
            if checkpoint and trial.mutable_values:
                evolved = checkpoint.description.experiment["config"]
                trial = trial.with_values({key: evolved[key] for key in trial.mutable_values})
        else:
            seed = fresh_seed() if wanted.config.seed is None else wanted.config.seed
            source = checkpoint_to_restore(wanted, warn)
            folder = RunFolder.create(destination.folder(wanted), wanted, seed)
            folder.lock()
            if source:
                name = f"checkpoint_{source.description.result['training_iteration']:06d}"
                checkpoint = Checkpoint.open(shutil.copytree(source.folder, folder.path / name))
        trial = trial.with_config(seed=folder.record["seed"])
        folder.describe(wanted, trial, launch)
        runs.append(Run(trial, folder.path, storage, checkpoint))
    return runs


def _earlier_runs(
    trials: Sequence[Trial], destination: Destination, warn: Warn
) -> list[RunFolder | None]:
    """For each trial, the newest run of the same experiment. Refuses a changed one."""
    parents = [destination.folder(trial) for trial in trials]
    unclaimed = {parent: _runs_in(parent) for parent in dict.fromkeys(parents)}
    found: list[RunFolder | None] = []
    for trial, parent in zip(trials, parents, strict=True):
        alike = (run for run in unclaimed[parent] if run.record["label"] == trial.label)
        found.append(next((run for run in alike if not _differences(run, trial)), None))
        unclaimed[parent] = [run for run in unclaimed[parent] if run is not found[-1]]

    # A sweep may have gained a value, but something of it must be there unchanged.
    recognised = {parent for parent, run in zip(parents, found, strict=True) if run}
    for trial, parent, run in zip(trials, parents, found, strict=True):
        if run:
            continue
        rivals = [run for run in unclaimed[parent] if run.record["label"] == trial.label]
        if not rivals and parent not in recognised:
            rivals = unclaimed[parent]
        if rivals:
            lines = _differences(rivals[0], trial) or [f"it was '{rivals[0].record['label']}'"]
            raise InputError(
                "\n  ".join(
                    [f"cannot resume {rivals[0].path}: the experiment has changed.", *lines]
                )
                + "\nUndo the change, or train without --resume to start a new run."
            )
        warn(f"There is no earlier run to resume in {parent}, so this one starts afresh.")
    return found


def _runs_in(parent: Path) -> list[RunFolder]:
    runs = [RunFolder.open(record.parent) for record in parent.glob(f"*/{RECORD}")]
    # A launch that was cut short before it saved anything must not hide the run before it.
    return sorted(runs, key=lambda run: (not numbered(run.path), -run.record["created"]))


def _differences(run: RunFolder, trial: Trial) -> list[str]:
    """What stands in the way of resuming. A raised or removed `stop` does not."""
    before: dict[str, Any] = run.record["requested"]
    if (before["run"], before["env"]) == (trial.experiment.run, trial.experiment.env):
        try:  # Resolved again, so that an option added since then is at its default.
            before = stored_trial(trial.name, before).to_dict()
        except InputError as error:
            return [str(error)]
    old, new = flattened(before, "."), flattened(trial.to_dict(), ".")
    lines = []
    for key in sorted(old.keys() | new.keys()):
        was, now = old.get(key), new.get(key)
        if key == "config.seed" and now == run.record["seed"]:
            continue
        is_raised = key.startswith("stop.") and new.get(key, math.inf) >= old.get(key, math.inf)
        if was != now and not is_raised and key not in ("local_dir", "upload_dir"):
            lines.append(f"{key}: was {was!r}, is now {now!r}")
    return lines


def _is_finished(trial: Trial, folder: RunFolder, checkpoint: Checkpoint | None) -> bool:
    if trial.experiment.checkpoint_at_end:
        last = checkpoint.description.result if checkpoint else {}
        stop_then = checkpoint.description.experiment["stop"] if checkpoint else {}
    else:
        last = (read_results(folder.path) or [{}])[-1]
        stop_then = folder.record["requested"]["stop"]
    reason = last.get("stop_reason")
    if reason not in (None, INTERRUPTED) and trial.stop.get(reason) == stop_then.get(reason):
        return True
    return reached(trial.stop, last) is not None


def _clear_the_way(folder: Path, checkpoint: Checkpoint | None) -> None:
    """Remove drafts, and set aside the damaged checkpoints whose numbers will be used again."""
    for draft in folder.glob(".checkpoint_*.partial"):
        shutil.rmtree(draft)
    for newer in numbered(folder):
        if checkpoint and newer == checkpoint.folder:
            break
        aside = (folder / f".damaged_{number}_{newer.name}" for number in range(1, 10**6))
        newer.rename(next(path for path in aside if not path.exists()))
