"""The `Trainer`: a trial that trains in this process."""

import contextlib
import os
import secrets
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from procgen_kit import cpu, interruption
from procgen_kit.checkpoints.checkpoint import Checkpoint, Snapshot, write_checkpoint
from procgen_kit.checkpoints.search import find_checkpoint, numbered
from procgen_kit.environments import audit
from procgen_kit.errors import InputError, RunError, print_notice, report
from procgen_kit.evaluation.agent import Agent
from procgen_kit.evaluation.backend import backend_of
from procgen_kit.experiment.machine import this_machine
from procgen_kit.experiment.stop import BY_CALLBACK, INTERRUPTED, reached
from procgen_kit.experiment.trial import Trial
from procgen_kit.layout import ERROR
from procgen_kit.learning.algorithm import Algorithm
from procgen_kit.loading.from_python import trial_from_python
from procgen_kit.loading.stored import adopted, stored_trial
from procgen_kit.plugins import registry, workspace
from procgen_kit.plugins.objects import Objects, objects_of, remember, with_names
from procgen_kit.plugins.user_callbacks import given_or_loaded, load_callbacks
from procgen_kit.runs.folder import Destination
from procgen_kit.runs.planning import plan_runs
from procgen_kit.runs.restore import plan_restore
from procgen_kit.runs.result_files import writing_to
from procgen_kit.runtime.signals import Signals
from procgen_kit.sampling.callbacks import Callbacks
from procgen_kit.seeding import fresh_seed
from procgen_kit.tracking.tracker import Tracker, wandb_project
from procgen_kit.training.env_runner import EnvRunners
from procgen_kit.training.learner import Learners
from procgen_kit.training.loop import TrainingLoop
from procgen_kit.training.preflight import prepare
from procgen_kit.training.process_state import ProcessState
from procgen_kit.training.recorder import Recorder

PathLike = str | os.PathLike[str]
Exploit = Callable[[Snapshot, int], Snapshot]


class Trainer:
    """Trains one experiment in this process, as `procgen-kit train` would.

    Args:
        experiment: An experiment file, or a dict with `env`, `run`, `stop` and `config`. A class
            or a function may stand for the name of an env, an algorithm or a model.
        overrides: Dotted keys and their values, as `--set` takes them.
        seed: Decides the weights, actions and levels. By default, `config.seed` or a fresh one.
        local_dir: Where to make a run directory. Without one, only `save` writes anything.
        upload_dir: A storage URI that gets a copy of the run directory.
        resume: Go on with this experiment's newest run in `local_dir`.
        callbacks: By default, those in the workspace's callbacks.py.
        wandb: A Weights & Biases project that gets a copy of the run directory's results. By
            default, the one in the environment variable PROCGEN_KIT_WANDB.
    """

    run_dir: Path | None
    """Where results and checkpoints go, if anywhere."""
    _resources: contextlib.ExitStack
    _is_intact: bool
    _error_file: Path | None = None
    """None where there is no run directory, or the command records its failure."""
    _catches_signals = False
    """False where the command, or a call further out, catches them."""

    def __init__(
        self,
        experiment: PathLike | Mapping[str, Any],
        *,
        overrides: Mapping[str, Any] | None = None,
        seed: int | None = None,
        local_dir: PathLike | None = None,
        upload_dir: str | None = None,
        resume: bool = False,
        callbacks: Callbacks | None = None,
        wandb: str | None = None,
    ) -> None:
        requested, objects = trial_from_python(experiment, overrides or {}, seed)
        require_no_ray(requested)
        if requested.experiment.search:
            raise InputError("search: a Trainer runs one trial. Use `procgen-kit train`.")
        project = wandb_project(wandb)
        root = None if local_dir is None else os.fspath(local_dir)
        destination = Destination(root, upload_dir, resume, False)
        self._catches_signals = True
        with self._setting_up(objects):
            callbacks = given_or_loaded(callbacks)
            machine = this_machine()
            cpu.configure(cpu.thread_counts()[0] or min(cpu.threads(), machine.cpus))
            (trial,) = prepare([requested], machine)
            for text in trial.notices:
                print_notice(text)
            own = requested.experiment
            if local_dir or upload_dir or own.local_dir or own.upload_dir:
                self._tracker = Tracker([], print_notice, mlflow=False, wandb=project)
                self._start_run(requested, trial, destination, callbacks)
            elif wandb:
                raise InputError("wandb: needs a local_dir, since it copies the run directory.")
            elif resume:
                raise InputError("resume: needs the local_dir that holds the run.")
            else:
                if project:
                    print_notice("W&B gets nothing from a Trainer that has no local_dir.")
                self._start_in_memory(requested, trial, callbacks)

    @classmethod
    def restore(
        cls, path: PathLike, *, overrides: Mapping[str, Any] | None = None, **options: Any
    ) -> Self:
        """Go on from a checkpoint, with its settings, its counters and its optimiser's state.

        Args:
            path: A checkpoint, or a folder above some for the newest.
            overrides: Changes, such as a later `stop`, or the objects that it was trained with.
            **options: The other arguments of `Trainer`.
        """
        workspace.ensure_active()
        checkpoint, objects = find_checkpoint(Path(path).expanduser(), print_notice), Objects()
        with_names(overrides or {}, objects)
        experiment = checkpoint.description.experiment
        registry.define(objects_of(checkpoint.folder, experiment, objects))
        stored = stored_trial(checkpoint.description.name, experiment)
        alone = {"restore": checkpoint.folder, "scheduler": None}
        values = (
            stored.for_given_weights().to_dict() | alone | {"local_dir": None, "upload_dir": None}
        )
        return cls({stored.name: values}, overrides=overrides, **options)

    @classmethod
    def of_run(
        cls,
        trial: Trial,
        folder: Path,
        storage: str | None,
        runners: EnvRunners | None = None,
        learners: Learners | None = None,
        exploit: Exploit | None = None,
    ) -> Self:
        """Train in a run directory that the command has planned, with any remote workers.

        `exploit` may replace the state that is resumed, for population-based training.
        """
        trainer, callbacks = cls.__new__(cls), load_callbacks()
        with trainer._setting_up({}):
            trainer._start_in_folder(trial, callbacks, folder, storage, runners, learners, exploit)
        return trainer

    @property
    def algorithm(self) -> Algorithm[Any, Any]:
        """The live algorithm, with its `config`, `policy` and optimisers."""
        return self.loop.learners.call(lambda learner: learner.algorithm)

    @property
    def agent(self) -> Agent:
        """A copy of the policy as it is now, with `evaluation_config` applied."""
        with ProcessState(self._objects).active():
            return Agent(self.loop.trial, self.loop.policy_weights(), objects=self._objects)

    @property
    def done(self) -> bool:
        """Whether the run has reached its `stop`."""
        return self._is_finished or bool(reached(self.loop.trial.stop, self._recorder.last_result))

    def step(self) -> dict[str, Any]:
        """Sample and learn for one iteration, and return its result: a line of result.json.

        Signals are handled as in `train`.
        """
        if self.done:
            raise RunError("this run has reached its `stop`. Raise that to train more.")
        self._require_open()
        with self._deferring_signals():
            self._track("RUNNING")
            if self._error_file and not self._is_intact:
                self._error_file.unlink(missing_ok=True)
            self._is_intact = False  # A failed update must not be checkpointed.
            try:
                with self._running():
                    result = self.loop.step()
            except Exception as error:
                if self._error_file:
                    with contextlib.suppress(OSError):
                        self._error_file.write_text(report(error) + "\n")
                self._track("FAILED")
                raise
            self._is_intact = True
            if self.run_dir:
                self._tracker.note_result(self.run_dir, result)
            self._is_finished = result["stop_reason"] not in (None, INTERRUPTED)
        return result

    def train(self) -> dict[str, Any]:
        """Train until `stop`, and return the last result.

        SIGINT or SIGTERM ends the iteration early and checkpoints the run directory. The signal
        then takes its usual course, so Ctrl-C raises `KeyboardInterrupt`. Call it again to go on.
        """
        with self._deferring_signals():
            while not self.done and not self.step()["done"]:
                pass
        return dict(self._recorder.last_result)

    def save(self, folder: PathLike) -> Path:
        """Write a checkpoint below `folder`, and return its path. Nothing is overwritten."""
        parent, recorder, trial = (
            Path(folder).expanduser().absolute(),
            self._recorder,
            self.loop.trial,
        )
        name = f"checkpoint_{recorder.iteration:06d}"
        if parent.is_dir() and any(earlier.name >= name for earlier in numbered(parent)):
            parent /= f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"
        result = {"training_iteration": 0, "timesteps_total": 0} | recorder.last_result
        with self._running(), writing_to(parent):
            parent.mkdir(parents=True, exist_ok=True)
            snapshot = self.loop.snapshot(trial.experiment.checkpoint_buffers)
            write_checkpoint(parent / name, trial.name, trial.to_dict(), result, snapshot)
        remember(parent / name, self._objects)
        return parent / name

    def checkpoint(self) -> None:
        """Checkpoint the run directory now, unless the latest iteration has a checkpoint."""
        if self._is_running:
            raise RunError("a callback cannot checkpoint the run directory. Call `save` instead.")
        self._require_open()
        with self._running():
            self._recorder.checkpoint(self.loop)

    def request_stop(self) -> None:
        """End training after the iteration that is running, or else after the next one."""
        self._recorder.request_stop(BY_CALLBACK)

    def close(self) -> None:
        """Checkpoint an unfinished run directory, and release it and the envs."""
        if self._is_closed:
            return
        with self._resources:
            self._resources.callback(setattr, self, "_is_closed", True)
            if self._is_intact and not self.done and (writer := self._recorder.writer):
                self.checkpoint()
                writer.upload(is_last=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _recorder(self) -> Recorder:
        return self.loop.recorder

    def _track(self, status: str) -> None:
        if self.run_dir:
            self._tracker.note(self.run_dir, status)

    def _require_open(self) -> None:
        if self._is_closed:
            raise RunError(
                "this Trainer is closed. Go on with resume=True, or with `Trainer.restore` from"
                " what `save` writes."
            )

    @contextlib.contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        """End the iteration early on a signal, checkpoint, and then raise the signal again."""
        if not self._catches_signals:
            yield
            return
        self._catches_signals = False
        try:
            with Signals(interruption.request) as signals:
                yield
                if signals.received and not self.done:  # It may have come as the iteration ended.
                    self.checkpoint()
        finally:
            self._catches_signals = True
            interruption.withdraw()
        if signals.received:
            signal.raise_signal(signals.received)

    @contextlib.contextmanager
    def _setting_up(self, objects: Objects) -> Iterator[None]:
        self._objects, self._state = objects, ProcessState(objects)
        self._is_finished, self._is_running, self._is_intact = False, False, True
        self._is_closed = False
        self._tracker = Tracker([], print_notice, mlflow=False)
        with contextlib.ExitStack() as self._resources, self._state.active():
            yield
            self._resources = self._resources.pop_all()
        self._idle_since = time.monotonic()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Count only this time as the trial's, and put its process state in force."""
        if self._is_running:  # A callback is calling.
            yield
            return
        self._recorder.discount(time.monotonic() - self._idle_since)
        self._is_running = True
        try:
            with self._state.active():
                yield
        finally:
            self._idle_since, self._is_running = time.monotonic(), False

    def _start(self, loop: TrainingLoop, folder: Path | None) -> None:
        self.loop, self.run_dir, loop.recorder.trainer = loop, folder, self
        self._resources.callback(loop.runners.close)
        if folder:
            remember(folder, self._objects)
        if loop.recorder.writer:
            self._resources.callback(loop.recorder.writer.close)
            self._resources.callback(audit.join, None)

    def _start_run(
        self, requested: Trial, trial: Trial, destination: Destination, callbacks: Callbacks
    ) -> None:
        (run,) = plan_runs([requested], [trial], destination, print_notice, self._resources)
        self._resources.callback(self._tracker.close, is_in_a_hurry=False)
        self._tracker.add([run])
        self._error_file = run.folder / ERROR
        if run.is_finished:
            if not run.resumes:
                raise InputError(f"{run.folder} has finished, and has no checkpoint to load.")
            self._start_from(run.resumes, run.trial.for_given_weights(), callbacks, run.folder)
            self._is_finished = True
            return
        self._start_in_folder(run.trial, callbacks, run.folder, run.storage)

    def _start_in_folder(
        self,
        trial: Trial,
        callbacks: Callbacks,
        folder: Path,
        storage: str | None,
        runners: EnvRunners | None = None,
        learners: Learners | None = None,
        exploit: Exploit | None = None,
    ) -> None:
        """Start in a planned run directory, from its newest checkpoint if it has one."""
        recorder, checkpoint = Recorder.of_run(trial, callbacks, folder, storage)
        self._start(TrainingLoop(trial, callbacks, recorder, runners, learners), folder)
        if checkpoint:
            snapshot = checkpoint.snapshot()
            self.loop.load_snapshot(exploit(snapshot, recorder.iteration) if exploit else snapshot)

    def _start_in_memory(self, requested: Trial, trial: Trial, callbacks: Callbacks) -> None:
        if trial.experiment.checkpoint_freq:
            print_notice("checkpoint_freq has no effect without a local_dir.")
        if restore := plan_restore(requested, print_notice, may_be_finished=True):
            trial = adopted(trial, requested, restore.settings)
        if trial.config.seed is None:
            trial = trial.with_config(seed=fresh_seed())
        self._start_from(restore.source if restore else None, trial, callbacks, None)

    def _start_from(
        self, checkpoint: Checkpoint | None, trial: Trial, callbacks: Callbacks, folder: Path | None
    ) -> None:
        last_result = checkpoint.description.result if checkpoint else {}
        recorder = Recorder(trial, callbacks, last_result, None)
        self._start(TrainingLoop(trial, callbacks, recorder), folder)
        if checkpoint:
            self.loop.load_snapshot(checkpoint.snapshot())


def reasons_for_ray(trial: Trial) -> list[str]:
    """Return whatever in `trial` cannot run in one process."""
    config, backend = trial.config, backend_of(trial.algorithm)
    needs = {
        f"run: {trial.experiment.run} is RLlib's own algorithm": backend.trainable,
        "scheduler is set": trial.experiment.scheduler,
        "config.num_env_runners is not 0": config.num_env_runners,
        "config.num_learners is not 0": getattr(config, "num_learners", 0),
    }
    return [cause for cause, holds in needs.items() if holds]


def require_no_ray(trial: Trial) -> None:
    """Raise an InputError that names whatever in `trial` cannot run in one process."""
    if causes := reasons_for_ray(trial):
        raise InputError(
            f"{trial.name}: {', and '.join(causes)}, which needs Ray. Change that, or run"
            " `procgen-kit train` without --in-process."
        )
