"""What every trial does around its iterations: resume, report, checkpoint and stop."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from procgen_kit import cpu, interruption
from procgen_kit.checkpoints.checkpoint import POLICY, STATE, Checkpoint, Snapshot, write_checkpoint
from procgen_kit.checkpoints.search import sound_checkpoints
from procgen_kit.errors import report
from procgen_kit.plugins.user_callbacks import load_callbacks
from procgen_kit.rllib.job import Job
from procgen_kit.runs.folder import ERROR
from procgen_kit.runs.keeper import RunKeeper
from procgen_kit.runtime.workers import join_launch

_TUNE_KEYS = ("config", "hostname", "node_ip", "trial_id", "timesteps_since_restore")


class KeptRun(Algorithm):
    """Its Tune config is a `Job` as a dict.

    The trial writes its own folder. Tune's checkpoints are not atomic, and Tune resumes from a
    snapshot of its own state that can be older than the checkpoints on the disk.
    """

    @classmethod
    def rllib_config(cls, job: Job) -> AlgorithmConfig:
        raise NotImplementedError

    def snapshot(self) -> Snapshot:
        raise NotImplementedError

    def load_snapshot(self, snapshot: Snapshot) -> None:
        raise NotImplementedError

    @classmethod
    def default_resource_request(cls, config: Any) -> Any:
        return super().default_resource_request(cls.rllib_config(_job(config)).to_dict())

    def __init__(self, config: dict[str, Any], **kwargs: Any) -> None:
        self.job = _job(config)
        self.timesteps = 0
        self._written: dict[str, Any] = {}
        with self._errors_to_file():
            join_launch(self.job.launch)
            cpu.configure(self.job.threads)
            self.trial, folder = self.job.trial(), Path(self.job.folder)
            self._hooks = load_callbacks()
            checkpoint = next(sound_checkpoints(folder, (POLICY, STATE), lambda _: None), None)
            last_result = checkpoint.description.result if checkpoint else {}
            self.keeper = RunKeeper(self.trial, folder, last_result)
            super().__init__(config=self.rllib_config(self.job), **kwargs)
            if checkpoint:
                self._resume(checkpoint)

    def train(self) -> dict[str, Any]:
        with self._errors_to_file():
            interruption.allow_seconds(self.keeper.seconds_left)
            result = {k: v for k, v in super().train().items() if k not in _TUNE_KEYS}
            result["env_runners"]["num_env_steps_sampled_lifetime"] = self.timesteps
            result.update(
                timesteps_total=self.timesteps,
                num_env_steps_sampled_lifetime=self.timesteps,
                time_total_s=self.keeper.seconds,
            )
            self._hooks.on_train_result(result=result)
            self._written = self.keeper.record(result, self.snapshot)
            return dict(self._written)

    def get_auto_filled_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Skips Algorithm's version, which copies the whole config into every result."""
        return {**super(Algorithm, self).get_auto_filled_metrics(*args, **kwargs), "config": {}}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """For Tune's schedulers, which pause trials and copy one into another."""
        folder, trial = Path(checkpoint_dir, "checkpoint"), self.trial
        write_checkpoint(folder, trial.name, trial.to_dict(), self._written, self.snapshot())

    def load_checkpoint(self, checkpoint_dir: str) -> None:
        self._resume(Checkpoint.open(Path(checkpoint_dir, "checkpoint")))

    def _resume(self, checkpoint: Checkpoint) -> None:
        self.load_snapshot(checkpoint.snapshot())
        self._written = checkpoint.description.result
        self.timesteps = self._written.get("timesteps_total", 0)
        self._iteration = self._written.get("training_iteration", 0)

    @contextlib.contextmanager
    def _errors_to_file(self) -> Iterator[None]:
        """Leaves the error in the run's folder, and hands Tune only its text."""
        try:
            yield
        except Exception as error:
            text = report(error)
            with contextlib.suppress(OSError):
                Path(self.job.folder, ERROR).write_text(text + "\n")
            raise TrialError(text) from None


class TrialError(Exception):
    """Its text survives Ray's wrapping, between two marks."""

    MARK = "\n--8<--\n"

    def __str__(self) -> str:
        return f"{self.MARK}{self.args[0]}{self.MARK}"

    @classmethod
    def text_in(cls, wrapped: str) -> str | None:
        parts = wrapped.split(cls.MARK.strip())
        return parts[-2].strip() if len(parts) >= 3 else None


def _job(config: dict[str, Any]) -> Job:
    return Job(**{key: value for key, value in config.items() if not key.startswith("__")})
