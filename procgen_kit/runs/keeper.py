"""After each iteration: write the result, decide whether to stop, and checkpoint if it is time."""

import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from procgen_kit import interruption
from procgen_kit.checkpoints.checkpoint import Snapshot, write_checkpoint
from procgen_kit.checkpoints.search import prune
from procgen_kit.errors import RunError
from procgen_kit.experiment.stop import reached
from procgen_kit.experiment.trial import Trial
from procgen_kit.runs.inheritance import discard_inheritance
from procgen_kit.runs.result_files import ResultFiles, plain
from procgen_kit.runs.storage import STORAGE_ERRORS, Storage

INTERRUPTED, DISMISSED = "interrupted", "scheduler"
_SECONDS_TO_WIND_DOWN = 2.0


class RunKeeper:
    def __init__(
        self, trial: Trial, folder: Path, last_result: dict[str, Any], storage: str | None
    ) -> None:
        """`last_result` is that of the checkpoint being resumed, or empty."""
        self._trial, self._folder = trial, folder
        self._storage = Storage(storage, trial.name, folder.name) if storage else None
        self._origin: float = time.monotonic() - last_result.get("time_total_s", 0)
        self._saved_at = self.seconds
        self._seconds_to_save = 0.0
        self._files = ResultFiles(
            folder, last_result.get("training_iteration", 0), last_result.get("timesteps_total", 0)
        )

    @property
    def seconds(self) -> float:
        """`time_total_s`: the wall time of this trial, over all its launches."""
        return time.monotonic() - self._origin

    @property
    def seconds_left(self) -> float:
        """For training, keeping back enough to stop and save before `time_total_s`."""
        limit = self._trial.stop.get("time_total_s", math.inf)
        margin = min(_SECONDS_TO_WIND_DOWN, limit / 4) + 2 * self._seconds_to_save
        return limit - margin - self.seconds

    def record(self, result: dict[str, Any], snapshot: Callable[[], Snapshot]) -> dict[str, Any]:
        """Returns `result` as it was written, with `done` and `stop_reason`."""
        result = dict(plain(result))
        reason = result.get("stop_reason") or reached(self._trial.stop, result)
        if not reason and self.seconds_left <= 0:
            reason = "time_total_s"
        if not reason and (result["done"] or interruption.requested()):
            reason = "on_train_result" if result["done"] else INTERRUPTED
        result.update(done=bool(reason), stop_reason=reason)
        try:
            self._files.write(result)
            if is_due := self._checkpoint_is_due(result):
                self._save(result, snapshot)
        except OSError as error:
            raise RunError(
                f"cannot write to {self._folder}: {error.strerror}. Earlier checkpoints are"
                " intact. Make room or mend the folder, then train again with --resume."
            ) from None
        if reason:
            self._files.close()
        if self._storage and (is_due or reason):
            self._upload(self._storage, is_last=bool(reason))
        return result

    def save_now(self, result: dict[str, Any], snapshot: Callable[[], Snapshot]) -> None:
        """Unless `result`, which is the latest, already has its checkpoint."""
        if not self._checkpoint_for(result).exists():
            self._save(result, snapshot)

    def close(self) -> None:
        self._files.close()

    def _checkpoint_for(self, result: dict[str, Any]) -> Path:
        return self._folder / f"checkpoint_{result['training_iteration']:06d}"

    def _upload(self, storage: Storage, is_last: bool) -> None:
        began = self.seconds
        try:
            storage.upload(self._folder)
        except STORAGE_ERRORS as error:
            problem = f"cannot upload to {storage.uri}: {error}. The results are in {self._folder}."
            if is_last:
                raise RunError(problem) from None
            print(f"Training goes on, but it {problem}", file=sys.stderr)
        self._seconds_to_save += self.seconds - began

    def _checkpoint_is_due(self, result: dict[str, Any]) -> bool:
        experiment = self._trial.experiment
        if result["done"] and (
            experiment.checkpoint_at_end or result["stop_reason"] == INTERRUPTED
        ):
            return True
        if (
            experiment.checkpoint_freq
            and not result["training_iteration"] % experiment.checkpoint_freq
        ):
            return True
        unsaved_by_next_chance: float = self.seconds - self._saved_at + result["time_this_iter_s"]
        return unsaved_by_next_chance >= (experiment.checkpoint_interval_s or math.inf)

    def _save(self, result: dict[str, Any], snapshot: Callable[[], Snapshot]) -> None:
        trial, began = self._trial, self.seconds
        folder = self._checkpoint_for(result)
        write_checkpoint(folder, trial.name, trial.to_dict(), result, snapshot())
        discard_inheritance(self._folder)
        if keep := trial.experiment.keep_checkpoints_num:
            prune(self._folder, keep, trial.experiment.keep_best_checkpoint)
        self._saved_at, self._seconds_to_save = began, self.seconds - began
