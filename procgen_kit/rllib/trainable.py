"""What Tune runs as a trial: an RLlib `Algorithm` that writes its own run directory."""

from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.tune import PlacementGroupFactory

from procgen_kit import cpu
from procgen_kit.errors import report
from procgen_kit.experiment.stop import BY_SCHEDULER
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.process_group import private_process_groups
from procgen_kit.runtime.workers import join_launch
from procgen_kit.training.recorder import Recorder

FAILURE = "failure"


class RunAlgorithm(Algorithm):
    """The base of the kit's `Algorithm` and of RLlib's own. Its Tune config is a `Job` as a dict.

    Tune's checkpoints are not atomic, and Tune resumes from a snapshot of its own state that can
    be older than the checkpoints on the disk. So the trial saves and resumes by itself.

    An exception becomes a last result with the key `FAILURE`. So Tune sees a failure only when the
    process dies, and then it starts another, which resumes.
    """

    recorder: Recorder

    @classmethod
    def rllib_config(cls, job: Job, timesteps: int) -> AlgorithmConfig:
        """Return the config for a trial that starts after `timesteps`."""
        raise NotImplementedError

    def start(self, **kwargs: Any) -> None:
        """Call `build_workers`, set `recorder`, and load the newest checkpoint."""
        raise NotImplementedError

    def run_iteration(self) -> dict[str, Any]:
        """Train for one iteration, and return its recorded result."""
        raise NotImplementedError

    def checkpoint_now(self) -> int:
        """Checkpoint the latest iteration in the run directory, and return its number."""
        raise NotImplementedError

    @classmethod
    def default_resource_request(cls, config: Any) -> PlacementGroupFactory:
        job = _job(config)
        request = super().default_resource_request(cls.rllib_config(job, 0).to_dict())
        bundles = request.bundles
        # The trial's own process stays beside the command, where the run directory is.
        nodes = [{"ray.io/node-id": job.node}, *[{}] * (len(bundles) - 1)]
        return PlacementGroupFactory(bundles, request.strategy, bundle_label_selector=nodes)

    def __init__(self, config: dict[str, Any], **kwargs: Any) -> None:
        self.job = _job(config)
        self._failure: str | None = None
        try:
            join_launch(self.job.launch)
            cpu.configure(self.job.threads)
            self.trial = self.job.trial()
            self.start(**kwargs)
        except Exception as error:
            self._failure = report(error)

    def __repr__(self) -> str:
        """Return what Ray puts before each line that a plug-in prints."""
        return self.job.name

    def build_workers(self, timesteps: int, **kwargs: Any) -> None:
        """Have RLlib set up its env runner group and its learner group."""
        settings = self.rllib_config(self.job, timesteps)
        with private_process_groups(settings):
            super().__init__(config=settings, **kwargs)

    def train(self) -> dict[str, Any]:
        if self._failure is None:
            try:
                return self.run_iteration()
            except (Exception, SystemExit) as error:
                self._failure = report(error)
        return {"done": True, FAILURE: self._failure}

    def stop(self) -> None:
        if self._failure is None:  # Otherwise there may be nothing to stop, or no answer from it.
            if self.recorder.writer:
                self.recorder.writer.close()
            super().stop()

    def stop_by_scheduler(self) -> None:
        """Make the next iteration the last."""
        self.recorder.request_stop(BY_SCHEDULER)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Checkpoint when Tune is about to pause this trial, or to let another exploit it."""
        self.checkpoint_now()

    def restore(self, checkpoint_path: Any) -> None:
        """Do nothing, since the trial has resumed from its run directory already."""


def _job(config: dict[str, Any]) -> Job:
    return Job(**{key: value for key, value in config.items() if not key.startswith("__")})
