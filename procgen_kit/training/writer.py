"""Writing a trial's results and checkpoints to its run directory, and uploading them."""

import math
import sys
import time
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from procgen_kit.checkpoints.checkpoint import Checkpoint, Snapshot, write_checkpoint
from procgen_kit.checkpoints.search import (
    best_checkpoint,
    best_folder,
    delete_checkpoint,
    numbered,
    prune,
    prune_best,
)
from procgen_kit.errors import RunError, print_notice
from procgen_kit.experiment.stop import INTERRUPTED
from procgen_kit.experiment.trial import Trial
from procgen_kit.runs.exploit import discard_donor_checkpoint
from procgen_kit.runs.remote import STORAGE_ERRORS
from procgen_kit.runs.result_files import ResultFiles, writing_to
from procgen_kit.runs.storage import Storage
from procgen_kit.training.best import BestWeights


class Checkpointable(Protocol):
    """What is being trained: the kit's `Trainer`, or one of RLlib's own algorithms."""

    def policy_weights(self) -> dict[str, Tensor]:
        """Return what rollout needs, on the CPU."""

    def snapshot(self, with_buffers: bool) -> Snapshot:
        """Return all that training needs to go on from here."""


class RunWriter:
    """Appends each result to a run directory, and writes the checkpoints that are due."""

    def __init__(
        self, trial: Trial, folder: Path, last_result: dict[str, Any], storage: str | None
    ) -> None:
        """`last_result` is that of the checkpoint being resumed, or empty."""
        self._trial, self._folder, self._last_result = trial, folder, last_result
        self._storage = Storage(storage, trial.name, folder.name) if storage else None
        self._saved_at: float = last_result.get("time_total_s", 0)
        self.seconds_to_save = 0.0
        """How long the latest checkpoint took to write and upload."""
        self._files: ResultFiles | None = self._open_files()
        self._best: BestWeights | None = None
        if trial.experiment.keep_best_checkpoint:
            by_evaluation = bool(trial.config.evaluation_interval)
            metric = trial.experiment.best_checkpoint_metric
            self._best = BestWeights(by_evaluation, _score(best_checkpoint(folder)), metric)

    def write(self, result: dict[str, Any], source: Checkpointable) -> Path | None:
        """Write a result that has `done` and `stop_reason`, and return any new checkpoint."""
        if self._best:
            self._best.observe(result, lambda: source.snapshot(with_buffers=False))
            metric = self._trial.experiment.best_checkpoint_metric
            if metric and result["done"] and not self._best.has_score:
                print_notice(
                    f"No best checkpoint was kept: too few episodes reported {metric}. The custom"
                    f" metrics were: {', '.join(result['custom_metrics']) or 'none'}."
                )
        began = time.monotonic()
        with writing_to(self._folder):
            self._files = self._files or self._open_files()
            self._files.write(result)
            self._last_result = result
            saved = self.save(source) if self._checkpoint_is_due(result) else None
            if result["done"] and numbered(self._folder):  # Even without checkpoint_at_end.
                self._save_best()
        if result["done"]:
            self.close()
        if saved or result["done"]:
            self.upload(is_last=result["done"])
            self.seconds_to_save = time.monotonic() - began
        return saved

    def save(self, source: Checkpointable) -> Path | None:
        """Checkpoint the best weights and the latest result. Return the latter's, if it is new."""
        experiment, result = self._trial.experiment, self._last_result
        folder = self._folder / f"checkpoint_{result['training_iteration']:06d}"
        if is_new := not folder.exists():
            self._write_checkpoint(folder, result, source.snapshot(experiment.checkpoint_buffers))
            discard_donor_checkpoint(self._folder)
        self._save_best()
        if experiment.keep_checkpoints_num:
            prune(self._folder, experiment.keep_checkpoints_num)
        self._saved_at = result["time_total_s"]
        return folder if is_new else None

    def close(self) -> None:
        files, self._files = self._files, None
        if files:
            files.close()

    def _save_best(self) -> None:
        if self._best and (best := self._best.take_unsaved()):
            place = best_folder(self._folder, best.result["training_iteration"])
            if place.exists():  # From an attempt that was resumed before that iteration.
                delete_checkpoint(place)
            self._write_checkpoint(place, best.result, best.snapshot)
            prune_best(self._folder, keep=place)

    def _open_files(self) -> ResultFiles:
        iteration, timesteps = (
            self._last_result.get(key, 0) for key in ("training_iteration", "timesteps_total")
        )
        return ResultFiles(self._folder, iteration, timesteps)

    def _write_checkpoint(self, folder: Path, result: dict[str, Any], snapshot: Snapshot) -> None:
        with writing_to(self._folder):
            write_checkpoint(folder, self._trial.name, self._trial.to_dict(), result, snapshot)

    def _checkpoint_is_due(self, result: dict[str, Any]) -> bool:
        experiment = self._trial.experiment
        if result["stop_reason"] == INTERRUPTED or (
            result["done"] and experiment.checkpoint_at_end
        ):
            return True
        every = experiment.checkpoint_freq
        if every and result["training_iteration"] % every == 0:
            return True
        next_chance: float = result["time_total_s"] + result["time_this_iter_s"]
        return next_chance - self._saved_at >= (experiment.checkpoint_interval_s or math.inf)

    def upload(self, is_last: bool) -> None:
        """Copy the run directory to its storage. Only a last upload that fails is an error."""
        if not self._storage:
            return
        try:
            self._storage.upload(self._folder)
        except STORAGE_ERRORS as error:
            uri = self._storage.uri
            problem = f"cannot upload to {uri}: {error}. The results are in {self._folder}."
            if is_last:
                raise RunError(f"{problem} To send them, train again with --resume.") from None
            print(f"Training goes on, but it {problem}", file=sys.stderr)


def _score(best: Checkpoint | None) -> float | None:
    return best.description.result["best"]["value"] if best else None
