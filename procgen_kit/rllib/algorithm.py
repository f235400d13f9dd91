"""The RLlib `Algorithm` that holds a `Trainer`, and hands it remote runners and learners."""

import time
from pathlib import Path
from typing import Any

from procgen_kit.checkpoints.checkpoint import Snapshot
from procgen_kit.rllib.config import DenseConfig
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.learner import RemoteLearners
from procgen_kit.rllib.sampling import AsynchronousRunners, RemoteRunners
from procgen_kit.rllib.trainable import RunAlgorithm
from procgen_kit.runs.exploit import with_donor_state
from procgen_kit.training.trainer import Trainer


class DenseAlgorithm(RunAlgorithm):
    """Runs any of the kit's algorithms under Tune."""

    env_runner_group: Any
    learner_group: Any

    @classmethod
    def get_default_config(cls) -> DenseConfig:
        return DenseConfig(cls)

    @classmethod
    def rllib_config(cls, job: Job, timesteps: int) -> DenseConfig:
        return DenseConfig(cls).for_job(job)

    def start(self, **kwargs: Any) -> None:
        config, began = self.trial.config, time.monotonic()
        self.build_workers(0, **kwargs)
        remote = AsynchronousRunners if config.is_asynchronous else RemoteRunners
        runners = remote(self.env_runner_group, config) if config.num_env_runners else None
        learners = None if self.learner_group.is_local else RemoteLearners(self.learner_group)
        folder, seconds_to_build = Path(self.job.folder), time.monotonic() - began
        self.trainer = Trainer.of_run(
            self.trial, folder, self.job.storage, runners, learners, self._exploit
        )
        self.recorder = self.trainer.loop.recorder
        self.recorder.discount(-seconds_to_build)

    def run_iteration(self) -> dict[str, Any]:
        if self.trainer.done:  # Its process died just after its last checkpoint.
            return self.recorder.last_result | {"done": True}
        return self.trainer.step()

    def checkpoint_now(self) -> int:
        self.trainer.checkpoint()
        return self.recorder.iteration

    def cleanup(self) -> None:
        self.trainer.loop.runners.close()
        super().cleanup()

    def _exploit(self, own: Snapshot, iteration: int) -> Snapshot:
        if self.job.exploits_at != iteration:
            return own
        return with_donor_state(own, Path(self.job.folder))
