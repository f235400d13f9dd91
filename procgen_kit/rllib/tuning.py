"""Running trials under Tune, with our display in place of its own."""

import contextlib
import dataclasses
import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ray import tune

from procgen_kit.evaluation.backend import backend_of
from procgen_kit.experiment.machine import Machine, threads_for
from procgen_kit.layout import ERROR
from procgen_kit.plugins import workspace
from procgen_kit.rllib.algorithm import DenseAlgorithm
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.schedulers import scheduler_for
from procgen_kit.rllib.trainable import FAILURE
from procgen_kit.runs.planning import Run
from procgen_kit.runtime.ray_internals import without_runtime_env, without_usage_tags
from procgen_kit.runtime.signals import Signals
from procgen_kit.runtime.workers import interrupt_launch, share_value, silence_ray
from procgen_kit.tracking.progress import ProgressDisplay
from procgen_kit.tracking.tracker import Tracker

_SECONDS_TO_SAVE = 60
"""After a signal, how long trials get before they are ended without a last checkpoint."""
_SECONDS_TO_BE_PLACED = 420
"""Long enough for a cluster to add a node."""
_RESTARTS = 3
"""Of a trial whose own process dies."""


class _Observer(tune.Callback):
    """Feeds the display and the tracker, keeps each failure, and passes a signal on."""

    def __init__(
        self, display: ProgressDisplay, tracker: Tracker, signals: Signals, launch: str
    ) -> None:
        self.errors: dict[Path, str] = {}
        self._display, self._signals, self._launch = display, signals, launch
        self._tracker = tracker
        self._awaited: list[Any] | None = None
        self._deadline = 0.0
        self._busy_at = time.monotonic()

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._tracker.note(Path(trial.config["folder"]), "RUNNING")

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        if FAILURE in result:
            self._fail(trial, result[FAILURE])
        else:
            self._display.update(trial.config["folder"], result)
            self._tracker.note_result(Path(trial.config["folder"]), result)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        cause = str(trial.get_pickled_error() or trial.get_error()).strip()
        self._fail(trial, f"its process died {trial.num_failures} times. The last time:\n{cause}")

    def _fail(self, trial: Any, text: str) -> None:
        folder = Path(trial.config["folder"])
        self.errors[folder] = text
        with contextlib.suppress(OSError):
            (folder / ERROR).write_text(text + "\n")
        self._tracker.note(folder, "FAILED")
        self._display.fail(trial.config["folder"])

    def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
        if any(trial.status == "RUNNING" for trial in trials):
            self._busy_at = time.monotonic()
        elif time.monotonic() - self._busy_at > _SECONDS_TO_BE_PLACED:
            for trial in (trial for trial in trials if trial.status == "PENDING"):
                self._fail(trial, f"Ray found no room for it in {_SECONDS_TO_BE_PLACED} s.")
            raise _WoundDownError
        if not self._signals.received:
            return
        if self._awaited is None:
            interrupt_launch(self._launch)
            self._awaited = [trial for trial in trials if trial.status == "RUNNING"]
            self._deadline = time.monotonic() + _SECONDS_TO_SAVE
        is_saving = any(trial.status == "RUNNING" for trial in self._awaited)
        if not is_saving or time.monotonic() > self._deadline:
            raise _WoundDownError


class _WoundDownError(Exception):
    """Leaves Tune's loop, so that trials which have not begun do not."""


def run_trials(
    runs: Sequence[Run],
    machine: Machine,
    scratch: Path,
    is_shipped: bool,
    display: ProgressDisplay,
    tracker: Tracker,
    signals: Signals,
    scheduler: object = None,
) -> dict[Path, str]:
    """Train the unfinished runs, and return the error of each that failed.

    `scheduler` is one of Tune's, for runs that name none themselves.
    """
    silence_ray()
    launch = f"procgen-kit-{secrets.token_hex(8)}"
    observer = _Observer(display, tracker, signals, launch)
    sweeps = defaultdict(list)  # Tune takes one scheduler at a time.
    for run in runs:
        sweeps[run.trial.name if run.trial.scheduler else None].append(run)
    for sweep in sweeps.values():
        if signals.received or not (due := [run for run in sweep if not run.is_finished]):
            continue
        experiments = []
        for run in due:
            if run.storage:
                share_value(launch, str(run.folder), run.storage)
            job = Job(
                name=run.trial.name,
                experiment=run.trial.to_dict(),
                workspace="." if is_shipped else str(workspace.root()),
                folder=str(run.folder),
                node=ray.get_runtime_context().get_node_id(),
                threads=threads_for(run.trial, machine, len(due)),
                launch=launch,
            )
            experiments.append(
                tune.Experiment(
                    "trials",
                    backend_of(run.trial.algorithm).trainable or DenseAlgorithm,
                    config=dataclasses.asdict(job),
                    storage_path=str(scratch),
                    max_failures=_RESTARTS,
                )
            )
        with (
            contextlib.suppress(_WoundDownError),
            without_usage_tags(),
            contextlib.nullcontext() if is_shipped else without_runtime_env(),
        ):
            tune.run(
                experiments,
                scheduler=scheduler or scheduler_for(sweep, display.tell),
                callbacks=[observer],
                verbose=0,
                raise_on_failed_trial=False,
                # Other trials would take the CPUs that were set aside for reading.
                max_concurrent_trials=1 if any(run.trial.reads_ray_data for run in due) else None,
            )
    return observer.errors
