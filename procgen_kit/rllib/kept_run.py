"""What every trial does around its iterations: resume, evaluate, report, checkpoint and stop."""

from pathlib import Path
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.tune import PlacementGroupFactory
from torch import Tensor

from procgen_kit import cpu, interruption
from procgen_kit.checkpoints.checkpoint import Checkpoint, Snapshot
from procgen_kit.checkpoints.search import sound_checkpoints
from procgen_kit.datasets.scores import normalized_score
from procgen_kit.errors import report
from procgen_kit.evaluation.periodic import evaluate
from procgen_kit.experiment.stop import reached
from procgen_kit.plugins.user_callbacks import load_callbacks
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.meeting import private_meetings
from procgen_kit.runs.inheritance import with_inheritance
from procgen_kit.runs.keeper import DISMISSED, RunKeeper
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
        self._is_dismissed = False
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
        return {"done": True, FAILURE: self._failure}

    def _iterate(self) -> dict[str, Any]:
        interruption.allow_seconds(self.keeper.seconds_left)
        result = {key: value for key, value in super().train().items() if key not in _TUNE_KEYS}
        result |= normalized_score(self.trial, result.get("episode_reward_mean"))
        interval = self.trial.config.evaluation_interval
        if interval and result["training_iteration"] % interval == 0:
            result |= evaluate(self.trial, self.policy_weights(), result)
        result["env_runners"]["num_env_steps_sampled_lifetime"] = self.timesteps
        result.update(
            timesteps_total=self.timesteps,
            num_env_steps_sampled_lifetime=self.timesteps,
            time_total_s=self.keeper.seconds,
        )
        if values := self.trial.mutable_values:
            result["hyperparameters"] = values
        if self._is_dismissed and not reached(self.trial.stop, result):
            result["stop_reason"] = DISMISSED
        self._hooks.on_train_result(result=result)
        self._written = self.keeper.record(result, self.snapshot)
        return dict(self._written)

    def stop(self) -> None:
        if self._failure is None:  # Otherwise there may be nothing to stop, or no answer from it.
            self.keeper.close()
            super().stop()

    def get_auto_filled_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Skips Algorithm's version, which copies the whole config into every result."""
        return {**super(Algorithm, self).get_auto_filled_metrics(*args, **kwargs), "config": {}}

    def dismiss(self) -> None:
        """A scheduler's verdict: the next iteration is the last."""
        self._is_dismissed = True

    def keep(self) -> int:
        """Write a checkpoint of the latest iteration, and return its number."""
        self.keeper.save_now(self._written, self.snapshot)
        return int(self._written["training_iteration"])

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Tune calls this before it pauses a trial, or lets another copy it."""
        self.keep()

    def restore(self, checkpoint_path: Any) -> None:
        """The trial has resumed from its own folder already."""

    def _resume(self, checkpoint: Checkpoint) -> None:
        snapshot, self._written = checkpoint.snapshot(), checkpoint.description.result
        if self.job.inherits_at == self._written["training_iteration"]:
            snapshot = with_inheritance(snapshot, Path(self.job.folder))
        self.load_snapshot(snapshot)
        self.timesteps = self._written.get("timesteps_total", 0)
        self._iteration = self._written.get("training_iteration", 0)


def _job(config: dict[str, Any]) -> Job:
    return Job(**{key: value for key, value in config.items() if not key.startswith("__")})
