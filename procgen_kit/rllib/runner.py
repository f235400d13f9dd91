"""RLlib's EnvRunner around the dense sampler."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.env.env_runner import EnvRunner

from procgen_kit import cpu, interruption
from procgen_kit.environments.faults import FaultGuard
from procgen_kit.errors import RunError, report
from procgen_kit.learning.algorithm import speed_up_for
from procgen_kit.learning.policy import Policy
from procgen_kit.plugins.user_callbacks import load_callbacks
from procgen_kit.rllib.job import Job
from procgen_kit.runtime.workers import join_launch
from procgen_kit.sampling.episodes import sampler_class
from procgen_kit.sampling.player import Player
from procgen_kit.sampling.sampler import Sample, Sampler
from procgen_kit.seeding import derive_seed, seed_process
from procgen_kit.trees import Tree, tree_map


@dataclass(frozen=True)
class Order:
    """One round of sampling. The weights travel with it: `sync_weights` can drop an update."""

    steps: int
    budget: float
    timesteps: int
    seconds_left: float
    weights: Tree
    message: dict[str, Any] | None = None


class DenseEnvRunner(EnvRunner):
    def __init__(self, *, config: Any, worker_index: int, **kwargs: Any) -> None:
        super().__init__(config=config, worker_index=worker_index, **kwargs)
        self._job: Job = config.job
        self._sampler: Sampler | None = None
        self.policy: Policy | None = None
        """A runner in the learner's process is handed the learner's own."""
        self.device = torch.device("cpu")
        if worker_index:
            join_launch(self._job.launch)
            cpu.configure(max(1, self._job.threads // config.num_env_runners))
            self.device = torch.device("cuda" if config.num_gpus_per_env_runner else "cpu")

    def sample(self, *, order: Order, **kwargs: Any) -> Sample:
        interruption.allow_seconds(order.seconds_left)
        if self._sampler is None:
            self._sampler = self._make_sampler(order.timesteps)
        if order.weights is not None and self.policy is not None:
            self.policy.load_state_dict(tree_map(torch.tensor, order.weights))
        if order.message:
            self._sampler.player.tell(order.message)
        sample = self._sampler.sample(order.steps, order.budget)
        if sample.batch and self.worker_index:
            sample.batch = replace(sample.batch, source=self.worker_index)
        return sample

    def _make_sampler(self, timesteps: int) -> Sampler:
        """Seeds depend on `timesteps`, so that a resumed or replaced runner sees new levels."""
        trial = self._job.trial().for_given_weights()
        seed, count = trial.config.seed or 0, trial.config.num_envs_per_env_runner
        if self.worker_index:
            seed_process(derive_seed(seed, "runner", self.worker_index, timesteps))
        first = max(0, self.worker_index - 1) * count
        seeds = [derive_seed(seed, "env", first + row, timesteps) for row in range(count)]
        guard = FaultGuard(trial.config.env_timeout_s)
        env = trial.make_guarded_env(seeds, guard)
        if self.policy is None:
            self.policy = trial.make_policy(env.observation_space, env.action_space).to(self.device)
            speed_up_for(trial.config, [self.policy], self.device)
        callbacks = load_callbacks()
        player = Player(env, self.policy, trial.config, self.device, callbacks, first)
        return sampler_class(trial.config)(player, callbacks, guard)

    def apply(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Returns an error. RLlib would restart the runner instead, and a bug would look hung."""
        try:
            return func(self, *args, **kwargs)
        except Exception as error:
            return RunError(f"in runner {self.worker_index} (pid {os.getpid()}):\n{report(error)}")

    def __repr__(self) -> str:
        return f"{self._job.name} runner {self.worker_index}"

    def get_spaces(self) -> dict[str, Any]:
        with closing(self._job.trial().make_env([0])) as env:
            spaces = (env.observation_space, env.action_space)
        return {INPUT_ENV_SPACES: spaces, DEFAULT_MODULE_ID: spaces}

    def assert_healthy(self) -> None:
        """A runner has nothing to check before its first order."""

    def set_state(self, state: Any) -> None:
        """RLlib sends weights this way at set-up. Ours come with each order."""

    def stop(self) -> None:
        if self._sampler:
            self._sampler.player.env.close()
