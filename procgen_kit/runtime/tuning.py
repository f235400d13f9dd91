"""Running trials under Tune, with our display in place of its own."""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ray import tune

from procgen_kit.experiment.machine import Machine, threads_for
from procgen_kit.experiment.trial import Trial
from procgen_kit.plugins import workspace
from procgen_kit.rllib.algorithm import DenseAlgorithm
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.kept_run import FAILURE
from procgen_kit.runs.planning import Run
from procgen_kit.runtime.signals import Signals
from procgen_kit.runtime.workers import interrupt_launch, silence_ray
from procgen_kit.tracking.progress import ProgressDisplay

_SECONDS_TO_SAVE = 60
"""After a signal, how long trials get before they are ended without a last checkpoint."""
_SECONDS_TO_BE_PLACED = 420
"""Long enough for a cluster to add a node."""
_RESTARTS = 3
"""Of a trial whose own process dies."""


class _Observer(tune.Callback):
    """Feeds the display, keeps each failure, and passes a signal on to the trials."""

    def __init__(self, display: ProgressDisplay, signals: Signals, launch: str) -> None:
        self.errors: dict[Path, str] = {}
        self._display, self._signals, self._launch = display, signals, launch
        self._awaited: list[Any] | None = None
        self._deadline = 0.0
        self._busy_at = time.monotonic()

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        if FAILURE in result:
            self._fail(trial, result[FAILURE])
        else:
            self._display.update(trial.config["folder"], result)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        cause = str(trial.get_pickled_error() or trial.get_error()).strip()
        self._fail(trial, f"its process died {trial.num_failures} times. The last time:\n{cause}")

    def _fail(self, trial: Any, text: str) -> None:
        self.errors[Path(trial.config["folder"])] = text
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
    signals: Signals,
) -> dict[Path, str]:
    """Returns the error of each run that failed, by its folder."""
    silence_ray()
    launch = f"procgen-kit-{secrets.token_hex(8)}"
    experiments = []
    for run in runs:
        job = Job(
            name=run.trial.name,
            experiment=run.trial.to_dict(),
            workspace="." if is_shipped else str(workspace.root()),
            folder=str(run.folder),
            storage=run.storage,
            node=ray.get_runtime_context().get_node_id(),
            threads=threads_for(run.trial, machine, len(runs)),
            launch=launch,
        )
        experiments.append(
            tune.Experiment(
                "trials",
                _trainable(run.trial),
                config=dataclasses.asdict(job),
                storage_path=str(scratch),
                max_failures=_RESTARTS,
            )
        )
    observer = _Observer(display, signals, launch)
    with contextlib.suppress(_WoundDownError):
        tune.run(
            experiments,
            callbacks=[observer],
            verbose=0,
            raise_on_failed_trial=False,
            # Other trials would take the CPUs that were set aside for reading.
            max_concurrent_trials=1 if any(run.trial.reads_ray_data for run in runs) else None,
        )
    return observer.errors


def _trainable(trial: Trial) -> type:
    if not trial.config.is_stock:
        return DenseAlgorithm
    from procgen_kit.rllib.stock_algorithm import kept

    return kept(trial.algorithm.rllib_class)  # type: ignore[attr-defined]
