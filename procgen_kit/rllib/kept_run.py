"""What every trial does around its iterations: resume, evaluate, report, checkpoint and stop."""

import contextlib
from pathlib import Path
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.tune import PlacementGroupFactory
from torch import Tensor

from procgen_kit import cpu, interruption
from procgen_kit.checkpoints.checkpoint import Checkpoint, Snapshot, write_checkpoint
from procgen_kit.checkpoints.search import sound_checkpoints
from procgen_kit.errors import report
from procgen_kit.evaluation.periodic import evaluate
from procgen_kit.plugins.user_callbacks import load_callbacks
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.meeting import private_meetings
from procgen_kit.runs.folder import ERROR
from procgen_kit.runs.keeper import RunKeeper
from procgen_kit.runtime.workers import join_launch

FAILURE = "failure"
_TUNE_KEYS = ("config", "hostname", "node_ip", "trial_id", "timesteps_since_restore")


class KeptRun(Algorithm):
    """Its Tune config is a `Job` as a dict.

    The trial writes its own folder. Tune's checkpoints are not atomic, and Tune resumes from a
    snapshot of its own state that can be older than the checkpoints on the disk.

    An exception becomes a last result with the key `FAILURE`. So Tune sees a failure only when the
    process dies, and then it starts another, which resumes.
    """

    @classmethod
    def rllib_config(cls, job: Job, timesteps: int) -> AlgorithmConfig:
        raise NotImplementedError

    def policy_weights(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def snapshot(self) -> Snapshot:
        raise NotImplementedError

    def load_snapshot(self, snapshot: Snapshot) -> None:
        raise NotImplementedError

    @classmethod
    def default_resource_request(cls, config: Any) -> PlacementGroupFactory:
        job = _job(config)
        request = super().default_resource_request(cls.rllib_config(job, 0).to_dict())
        bundles = request.bundles
        # The trial's own process stays beside the command, where the run's folder is.
        nodes = [{"ray.io/node-id": job.node}, *[{}] * (len(bundles) - 1)]
        return PlacementGroupFactory(bundles, request.strategy, bundle_label_selector=nodes)

    def __init__(self, config: dict[str, Any], **kwargs: Any) -> None:
        self.job = _job(config)
        self.timesteps = 0
        self._written: dict[str, Any] = {}
        self._failure: str | None = None
        try:
            join_launch(self.job.launch)
            cpu.configure(self.job.threads)
            self.trial, folder = self.job.trial(), Path(self.job.folder)
            self._hooks = load_callbacks()
            checkpoint = next(sound_checkpoints(folder, warn=lambda _: None), None)
            last_result = checkpoint.description.result if checkpoint else {}
            self.keeper = RunKeeper(self.trial, folder, last_result, self.job.storage)
            settings = self.rllib_config(self.job, last_result.get("timesteps_total", 0))
            with private_meetings(settings):
                super().__init__(config=settings, **kwargs)
            if checkpoint:
                self._resume(checkpoint)
        except Exception as error:
            self._failure = report(error)

    def __repr__(self) -> str:
        """Ray puts this before each line that a plug-in prints."""
        return self.job.name

    def train(self) -> dict[str, Any]:
        if self._failure is None:
            try:
                return self._iterate()
            except (Exception, SystemExit) as error:
                self._failure = report(error)
        with contextlib.suppress(OSError):
            Path(self.job.folder, ERROR).write_text(self._failure + "\n")
        return {"done": True, FAILURE: self._failure}

    def _iterate(self) -> dict[str, Any]:
        interruption.allow_seconds(self.keeper.seconds_left)
        result = {key: value for key, value in super().train().items() if key not in _TUNE_KEYS}
        interval = self.trial.config.evaluation_interval
        if interval and result["training_iteration"] % interval == 0:
            result |= evaluate(self.trial, self.policy_weights(), result)
        result["env_runners"]["num_env_steps_sampled_lifetime"] = self.timesteps
        result.update(
            timesteps_total=self.timesteps,
            num_env_steps_sampled_lifetime=self.timesteps,
            time_total_s=self.keeper.seconds,
        )
        self._hooks.on_train_result(result=result)
        self._written = self.keeper.record(result, self.snapshot)
        return dict(self._written)

    def stop(self) -> None:
        if self._failure is None:  # Otherwise there may be nothing to stop, or no answer from it.
            super().stop()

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


def _job(config: dict[str, Any]) -> Job:
    return Job(**{key: value for key, value in config.items() if not key.startswith("__")})
