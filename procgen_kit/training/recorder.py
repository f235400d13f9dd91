"""What follows each iteration: evaluation, callbacks, the decision to stop, and the writing."""

import contextlib
import copy
import math
import os
import time
from datetime import datetime
from pathlib import Path
from typing import Any

from procgen_kit import interruption
from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.checkpoints.search import valid_checkpoints
from procgen_kit.datasets.scores import normalized_score
from procgen_kit.environments import audit
from procgen_kit.errors import print_notice
from procgen_kit.evaluation.periodic import Evaluator
from procgen_kit.experiment.stop import BY_CALLBACK, INTERRUPTED, reached
from procgen_kit.experiment.trial import Trial
from procgen_kit.experiment.variants import flattened, merged
from procgen_kit.plugins.registry import preserving_objects
from procgen_kit.plugins.user_callbacks import for_evaluation
from procgen_kit.runs.repair import clear_the_way
from procgen_kit.runs.result_files import plain
from procgen_kit.sampling.callbacks import Callbacks, overrides
from procgen_kit.seeding import preserving_random_state
from procgen_kit.training.writer import Checkpointable, RunWriter

_SECONDS_TO_WIND_DOWN = 2.0
_SECONDS_TO_FINISH_EVALUATING = 60.0
"""How far an evaluation may pass `time_total_s`. It is dropped if it needs longer."""


class Recorder:
    """Keeps a trial's counters and clock, and turns each iteration's metrics into its result.

    The kit's `Trainer` and RLlib's own algorithms each have one.
    """

    def __init__(
        self,
        trial: Trial,
        callbacks: Callbacks,
        last_result: dict[str, Any],
        writer: RunWriter | None,
    ) -> None:
        """`last_result` is that of the checkpoint being resumed, or empty."""
        self._trial, self._callbacks, self.writer = trial, callbacks, writer
        self.last_result = last_result
        self.iteration: int = last_result.get("training_iteration", 0)
        self.timesteps: int = last_result.get("timesteps_total", 0)
        self._env_faults: int = last_result.get("fault_tolerance", {}).get("num_env_faults", 0)
        self._origin: float = time.monotonic() - last_result.get("time_total_s", 0)
        evaluates = trial.config.evaluation_interval
        self._evaluator = Evaluator(trial, for_evaluation(callbacks) if evaluates else None)
        self._seconds_to_evaluate = 0.0
        self._stop_requested_by: str | None = None
        self._has_started = False
        self.trainer: Any = None
        """What callbacks are handed."""
        self._keys_defended: set[str] = set()

    @classmethod
    def of_run(
        cls, trial: Trial, callbacks: Callbacks, folder: Path, storage: str | None
    ) -> tuple["Recorder", Checkpoint | None]:
        """Return one that goes on in a run directory, and the checkpoint that it goes on from."""
        checkpoint = next(valid_checkpoints(folder, warn=lambda _: None), None)
        last_result = checkpoint.description.result if checkpoint else {}
        clear_the_way(folder, checkpoint)
        audit.start(folder, checkpoint.description.created if checkpoint else None)
        writer = RunWriter(trial, folder, last_result, storage)
        return cls(trial, callbacks, last_result, writer), checkpoint

    @property
    def seconds(self) -> float:
        """`time_total_s`: the wall time of this trial, over all its launches."""
        return time.monotonic() - self._origin

    @property
    def seconds_left(self) -> float:
        """The time for training, less what is needed to evaluate and save before the limit."""
        margin = min(_SECONDS_TO_WIND_DOWN, self._time_limit / 4) + self._seconds_to_evaluate
        margin += 2 * self.writer.seconds_to_save if self.writer else 0
        return self._time_limit - margin - self.seconds

    def discount(self, seconds: float) -> None:
        """Take time in which the trial was not running off its clock."""
        self._origin += seconds

    def request_stop(self, reason: str) -> None:
        """Make the iteration that is running the last, or between iterations the next one."""
        self._stop_requested_by = reason

    def begin_iteration(self) -> None:
        """Call `on_training_start` if it is due, and set the deadline of the time limit."""
        if not self._has_started:
            self._has_started = True
            self._call_hook("on_training_start")
        interruption.allow_seconds(self.seconds_left)

    def checkpoint(self, source: Checkpointable) -> None:
        """Checkpoint the run directory, unless the latest iteration has a checkpoint."""
        if self.writer and self.last_result and (path := self.writer.save(source)):
            self._call_hook("on_checkpoint", path=path)

    def record(
        self, metrics: dict[str, Any], source: Checkpointable, budget_is_spent: bool = False
    ) -> dict[str, Any]:
        """Count, evaluate and write an iteration, and return its result as it was written."""
        earlier_metrics = self.last_result.get("learners", {})
        result = self.last_result = self._with_counters(metrics)  # For a hook that saves.
        reason = "timesteps_total" if budget_is_spent else self._stop_reason(result)
        interval = self._trial.config.evaluation_interval
        is_evaluated = bool(interval and (reason or self.iteration % interval == 0))
        if is_evaluated:
            self._evaluate(result, source)
        result = self._after_callbacks(result)
        reason = reason or self._stop_reason(result)
        if interval and reason and not is_evaluated:
            self._evaluate(result, source)
        if reason:  # The last iteration may have had no time or no steps left for an update.
            result["learners"] = merged(earlier_metrics, result.get("learners", {}))
        self.last_result = result | {"done": bool(reason), "stop_reason": reason}
        if self.writer and (path := self.writer.write(self.last_result, source)):
            self._call_hook("on_checkpoint", path=path)
        if reason:
            self._has_started = False
            self._call_hook("on_training_end", result=self.last_result)
        return copy.deepcopy(self.last_result)

    @property
    def _time_limit(self) -> float:
        return self._trial.stop.get("time_total_s", math.inf)

    def _with_counters(self, metrics: dict[str, Any]) -> dict[str, Any]:
        result, now = dict(plain(metrics)), datetime.now()
        self.iteration += 1
        self.timesteps += result["timesteps_this_iter"]
        self._count_env_faults(result, result.pop("env_faults_this_iter", 0))
        result["env_runners"]["num_env_steps_sampled_lifetime"] = self.timesteps
        result |= normalized_score(self._trial, result["episode_reward_mean"])
        if values := self._trial.mutable_values:
            result["hyperparameters"] = values
        return result | {
            "timesteps_total": self.timesteps,
            "num_env_steps_sampled_lifetime": self.timesteps,
            "training_iteration": self.iteration,
            "time_total_s": self.seconds,
            "date": f"{now:%Y-%m-%d_%H-%M-%S}",
            "timestamp": int(now.timestamp()),
            "pid": os.getpid(),
            "done": False,
            "stop_reason": None,
        }

    def _count_env_faults(self, result: dict[str, Any], faults: int) -> None:
        self._env_faults += faults
        result.setdefault("fault_tolerance", {})["num_env_faults"] = self._env_faults

    def _stop_reason(self, result: dict[str, Any]) -> str | None:
        if key := reached(self._trial.stop, result):
            return key
        if self.seconds_left <= 0:
            return "time_total_s"
        if self._stop_requested_by or result["done"]:
            return self._stop_requested_by or BY_CALLBACK
        return INTERRUPTED if interruption.requested() else None

    def _evaluate(self, result: dict[str, Any], source: Checkpointable) -> None:
        if interruption.requested():
            return
        began = self.seconds
        interruption.allow_seconds(self._time_limit - began + _SECONDS_TO_FINISH_EVALUATING)
        if evaluation := self._evaluator.evaluate(source.policy_weights(), result):
            result["evaluation"] = plain(evaluation)
            self._count_env_faults(result, evaluation["num_env_faults"])
        self._seconds_to_evaluate, result["time_total_s"] = self.seconds - began, self.seconds
        if evaluation:
            self._call_hook("on_evaluation", result=result)

    def _call_hook(self, hook: str, **arguments: Any) -> None:
        """Call a hook that may play the agent, without disturbing training's random numbers."""
        if overrides(self._callbacks, hook):
            interruption.allow_seconds(math.inf)
            with (
                preserving_random_state(),
                preserving_objects(),
                contextlib.suppress(interruption.Interrupted),
            ):
                getattr(self._callbacks, hook)(trainer=self.trainer, **copy.deepcopy(arguments))

    def _after_callbacks(self, result: dict[str, Any]) -> dict[str, Any]:
        """Let `on_train_result` add keys and set `done`, but change none of the trainer's own."""
        if not overrides(self._callbacks, "on_train_result"):
            return result
        edited = copy.deepcopy(result)
        self._callbacks.on_train_result(result=edited)
        edited = plain(edited)
        own = result | {"done": bool(edited.get("done"))}
        theirs = flattened(edited, "/")
        changed = {key for key, value in flattened(own, "/").items() if theirs.get(key) != value}
        if news := sorted(changed - self._keys_defended - {"done"}):
            self._keys_defended |= changed
            print_notice(
                f"on_train_result may add keys to a result, but not change {', '.join(news)}."
                " The trainer's own values stand."
            )
        return merged(edited, own)
