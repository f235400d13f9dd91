"""RLlib's `EnvRunner`, as the actor that hosts one of the kit's."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.env.env_runner import EnvRunner as RLlibEnvRunner

from procgen_kit import cpu
from procgen_kit.errors import RunError, report
from procgen_kit.plugins.user_callbacks import load_callbacks
from procgen_kit.rllib.job import Job
from procgen_kit.runtime.workers import join_launch
from procgen_kit.sampling.sampler import Sample
from procgen_kit.training.env_runner import EnvRunner, SampleRequest, env_spaces


class DenseEnvRunner(RLlibEnvRunner):
    """Samples dense batches. The local one only tells the spaces, as the trainer has its own."""

    def __init__(self, *, config: Any, worker_index: int, **kwargs: Any) -> None:
        super().__init__(config=config, worker_index=worker_index, **kwargs)
        self._job: Job = config.job
        if worker_index:
            join_launch(self._job.launch)
            cpu.configure(max(1, self._job.threads // config.num_env_runners))

    @functools.cached_property
    def _runner(self) -> EnvRunner:
        trial = self._job.trial()
        device = torch.device("cuda" if trial.config.num_gpus_per_env_runner else "cpu")
        return EnvRunner(trial, load_callbacks(), device, worker_index=self.worker_index)

    def sample(self, *, request: SampleRequest, **kwargs: Any) -> Sample:
        return self._runner.sample(request)[0]

    def apply(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Return an error. RLlib would restart the runner instead, and a bug would look hung."""
        try:
            return func(self, *args, **kwargs)
        except Exception as error:
            return RunError(f"in runner {self.worker_index} (pid {os.getpid()}):\n{report(error)}")

    def __repr__(self) -> str:
        return f"{self._job.name} runner {self.worker_index}"

    def get_spaces(self) -> dict[str, Any]:
        spaces = env_spaces(self._job.trial())
        return {INPUT_ENV_SPACES: spaces, DEFAULT_MODULE_ID: spaces}

    def assert_healthy(self) -> None:
        """Do nothing, since a runner has nothing to check before its first request."""

    def set_state(self, state: Any) -> None:
        """Ignore the weights that RLlib sends at set-up. Each request brings its own."""

    def stop(self) -> None:
        if "_runner" in vars(self):
            self._runner.close()
