"""Giving each trial a folder and a seed: a new run's, or those of the run that it resumes."""

import json
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.checkpoints.search import Warn, valid_checkpoints
from procgen_kit.errors import RunError
from procgen_kit.experiment.stop import INTERRUPTED, reached
from procgen_kit.experiment.trial import Trial
from procgen_kit.layout import ERROR, POLICY, RECORD
from procgen_kit.loading.stored import Settings, adopted, listed, with_settings
from procgen_kit.runs.claims import Claims
from procgen_kit.runs.folder import Destination, RunFolder
from procgen_kit.runs.provenance import this_launch
from procgen_kit.runs.remote import STORAGE_ERRORS
from procgen_kit.runs.repair import (
    clear_the_way,
    contents,
    is_checkpoint,
    is_restored,
    repair_results,
)
from procgen_kit.runs.restore import plan_restore
from procgen_kit.runs.result_files import Row, read_results, writing_to
from procgen_kit.runs.resuming import earlier_runs
from procgen_kit.runs.source_digests import source_digests
from procgen_kit.runs.storage import Storage
from procgen_kit.runs.transfer import Download
from procgen_kit.seeding import fresh_seed


@dataclass(frozen=True)
class Run:
    trial: Trial
    folder: Path
    storage: str | None = field(repr=False)
    """The URI that gets a copy. It may hold credentials: show `Storage.uri` instead."""
    resumes: Checkpoint | None = None
    is_finished: bool = False

    @property
    def title(self) -> str:
        return f"{self.trial.name} {self.trial.label}".strip()


@dataclass
class _Plan:
    requested: Trial
    fitted: Trial
    parent: Path
    uri: str | None
    folder: RunFolder | None = None
    """The run to continue, or None for a new one."""
    replaces: RunFolder | None = None
    """An earlier run that cannot be continued, and is left as it is."""
    checkpoint: Checkpoint | None = None
    is_finished: bool = False

    def adopt(self, settings: Settings) -> None:
        self.fitted = adopted(self.fitted, self.requested, settings)
        self.requested = with_settings(self.requested, settings)

    def storage(self, folder: RunFolder) -> Storage | None:
        return Storage(self.uri, self.requested.name, folder.path.name) if self.uri else None


def plan_runs(
    requested: Sequence[Trial],
    fitted: Sequence[Trial],
    destination: Destination,
    warn: Warn,
    stack: ExitStack,
) -> list[Run]:
    """Give each trial its run directory, which is locked and claimed until `stack` closes."""
    plans = [
        _Plan(wanted, trial, destination.folder(wanted), destination.storage(wanted))
        for wanted, trial in zip(requested, fitted, strict=True)
    ]
    for uri, name in {(plan.uri, plan.requested.name) for plan in plans if plan.uri}:
        Storage(uri, name).check_writable()
    # Claims are released before the locks, so that a free lock means a claim that is not renewed.
    locks = stack.enter_context(ExitStack())
    claims = Claims(stack, warn)
    if destination.resume:
        for plan, earlier in zip(plans, earlier_runs(requested, destination, warn), strict=True):
            if earlier:
                plan.adopt(earlier.settings)
                if earlier.settings:
                    warn(f"{earlier.folder.path} keeps its settings: {listed(earlier.settings)}.")
                with writing_to(earlier.folder.path):
                    _take_over(plan, earlier.folder, locks, claims)
                    _choose_start(plan, earlier.folder, warn)
    for plan in plans:  # Before any new folder is made, since this may refuse.
        if not plan.folder and (restore := plan_restore(plan.requested, warn)):
            plan.checkpoint = restore.source
            plan.adopt(restore.settings)
    launch, runs = this_launch(), []
    for plan in plans:
        with writing_to(plan.folder.path if plan.folder else plan.parent):
            folder = plan.folder or _new_folder(plan, locks, claims)
            runs.append(
                _finished(plan, folder) if plan.is_finished else _begin(plan, folder, launch)
            )
        _upload(plan, folder, warn)
    return runs


def _take_over(plan: _Plan, folder: RunFolder, locks: ExitStack, claims: Claims) -> None:
    """Lock and claim an earlier run, and complete its folder from the storage and checkpoints."""
    folder.path.mkdir(parents=True, exist_ok=True)
    folder.lock(locks)
    if storage := plan.storage(folder):
        with storage.refusing("cannot be fetched"):
            claims.acquire(storage, folder.path)
            Download(storage, folder.path, storage.sizes()).run()
        folder.record = RunFolder.open(folder.path).record  # It may have changed before the claim.
    repair_results(folder)


def _choose_start(plan: _Plan, folder: RunFolder, warn: Warn) -> None:
    """Decide whether an earlier run has finished, goes on, or must be left as it is."""
    trial, last = plan.requested, (read_results(folder.path) or [{}])[-1]
    playable = next(valid_checkpoints(folder.path, lambda _: None, POLICY), None)
    if not trial.experiment.checkpoint_at_end:
        plan.is_finished = _has_ended(trial, last, folder.record["requested"]["stop"])
    elif playable and not is_restored(folder, playable):
        description = playable.description
        plan.is_finished = _has_ended(trial, description.result, description.experiment["stop"])
    if plan.is_finished:
        plan.folder, plan.checkpoint = folder, playable
        return
    plan.checkpoint = next(valid_checkpoints(folder.path, warn), None)
    had_checkpoints = any(is_checkpoint(path.name) for path in folder.path.iterdir())
    if plan.checkpoint or not (had_checkpoints or last.get("stop_reason")):
        plan.folder = folder  # Without a checkpoint, it was killed before its first.
        return
    plan.replaces = folder
    warn(
        f"{folder.path} has no valid checkpoint to resume from. It is left as it is, and a new"
        " run with the same seed starts beside it."
    )


def _has_ended(trial: Trial, last: Row, stop_then: dict[str, float]) -> bool:
    reason = last.get("stop_reason")
    if reason not in (None, INTERRUPTED) and trial.stop.get(reason) == stop_then.get(reason):
        return True
    return reached(trial.stop, last) is not None


def _new_folder(plan: _Plan, locks: ExitStack, claims: Claims) -> RunFolder:
    seed = plan.replaces.record["seed"] if plan.replaces else plan.requested.config.seed
    folder = RunFolder.create(plan.parent, plan.requested, fresh_seed() if seed is None else seed)
    folder.lock(locks)
    if plan.replaces:
        folder.record["replaces"] = plan.replaces.path.name
        _upload(plan, plan.replaces, lambda _: None)
    if source := plan.checkpoint:
        name = f"checkpoint_{source.description.result['training_iteration']:06d}"
        try:
            plan.checkpoint = Checkpoint.open(shutil.copytree(source.folder, folder.path / name))
        except OSError:
            shutil.rmtree(folder.path)
            raise
    if storage := plan.storage(folder):
        with storage.refusing("cannot be written to"):
            claims.acquire(storage, folder.path)
    return folder


def _begin(plan: _Plan, folder: RunFolder, launch: Row) -> Run:
    trial, checkpoint = plan.fitted, plan.checkpoint
    if plan.folder:
        clear_the_way(folder.path, checkpoint)
    if plan.folder and checkpoint:
        trial = trial.for_given_weights()
        if trial.mutable_values and not is_restored(folder, checkpoint):
            evolved = checkpoint.description.experiment["config"]
            trial = trial.with_values({key: evolved[key] for key in trial.mutable_values})
    trial = trial.with_config(seed=folder.record["seed"])
    folder.describe(plan.requested, trial, launch | {"source_digests": source_digests(trial)})
    return Run(trial, folder.path, plan.uri, checkpoint)


def _finished(plan: _Plan, folder: RunFolder) -> Run:
    if json.loads(contents(folder.path / RECORD)) != folder.record:  # Its credentials are masked.
        folder.save()
    return Run(plan.fitted, folder.path, plan.uri, plan.checkpoint, is_finished=True)


def _upload(plan: _Plan, folder: RunFolder, warn: Warn) -> None:
    """Send what the storage lacks, such as the last checkpoint of a run whose upload failed."""
    if not (storage := plan.storage(folder)):
        return
    try:
        storage.upload(folder.path)
    except STORAGE_ERRORS as error:
        problem = f"cannot upload to {storage.uri}: {error}. The results are in {folder.path}."
        if plan.is_finished:
            raise RunError(problem) from None
        warn(f"Training starts, but it {problem}")
    else:
        if plan.is_finished and b"cannot upload to" in contents(folder.path / ERROR):
            (folder.path / ERROR).unlink()
