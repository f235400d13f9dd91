"""A vector env and the policy that samples from it, in one process."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from gymnasium import Space

from procgen_kit import interruption
from procgen_kit.environments.faults import FaultGuard
from procgen_kit.experiment.trial import Trial
from procgen_kit.learning.algorithm import speed_up_for
from procgen_kit.learning.policy import Policy
from procgen_kit.sampling.callbacks import Callbacks
from procgen_kit.sampling.episodes import sampler_class
from procgen_kit.sampling.player import Player
from procgen_kit.sampling.revisit_limit import RevisitLimit
from procgen_kit.sampling.sampler import Sample, Sampler
from procgen_kit.seeding import derive_seed, seed_process
from procgen_kit.trees import Tree, tree_map


@dataclass(frozen=True)
class SampleRequest:
    """One round of sampling. It carries the weights, since `sync_weights` can drop an update."""

    steps: int
    """For each env."""
    budget: float
    """The most game steps that the round may take."""
    timesteps: int
    seconds_left: float
    weights: Tree
    """None for a runner that shares the learner's policy."""
    message: dict[str, Any] | None = None


class EnvRunners(Protocol):
    """The env runners of one trial."""

    def sample(self, request: SampleRequest) -> list[Sample]:
        """Return one sample from each runner that delivered."""

    def health(self) -> dict[str, int]:
        """Return the `fault_tolerance` metrics of the remote runners."""

    def close(self) -> None:
        """Release the envs."""


class EnvRunner:
    """Samples batches from its own envs. A single one serves as a trial's `EnvRunners`."""

    def __init__(
        self,
        trial: Trial,
        callbacks: Callbacks,
        device: torch.device,
        policy: Policy | None = None,
        worker_index: int = 0,
    ) -> None:
        """Without the learner's own `policy`, it builds a copy and expects weights in requests."""
        self._trial, self._callbacks = trial.for_given_weights(), callbacks
        self._policy, self._device, self._index = policy, device, worker_index
        self._guard = FaultGuard(trial.config.env_timeout_s)
        self._sampler: Sampler | None = None

    def sample(self, request: SampleRequest) -> list[Sample]:
        interruption.allow_seconds(request.seconds_left)
        if self._sampler is None:
            self._sampler = self._make_sampler(request.timesteps)
        if request.weights is not None and self._policy is not None:
            self._policy.load_state_dict(tree_map(torch.tensor, request.weights))
        if request.message:
            self._sampler.player.tell(request.message)
        with self._guard.armed():
            sample = self._sampler.sample(request.steps, request.budget)
        if sample.batch and self._index:
            sample.batch = replace(sample.batch, source=self._index)
        return [sample]

    def health(self) -> dict[str, int]:
        return {"num_healthy_workers": 0, "num_remote_worker_restarts": 0}

    def close(self) -> None:
        sampler, self._sampler = self._sampler, None
        if sampler:
            sampler.player.env.close()

    def _make_sampler(self, timesteps: int) -> Sampler:
        """Seed the envs from `timesteps`, so that a resumed or replaced runner sees new levels."""
        trial, device = self._trial, self._device
        seed, count = trial.config.seed or 0, trial.config.num_envs_per_env_runner
        if self._index:
            seed_process(derive_seed(seed, "runner", self._index, timesteps))
        first = max(0, self._index - 1) * count
        seeds = [derive_seed(seed, "env", first + row, timesteps) for row in range(count)]
        env = trial.make_guarded_env(seeds, self._guard)
        if limit := getattr(trial.config, "revisit_limit", None):
            env = RevisitLimit(env, limit)
        if self._policy is None:
            self._policy = trial.make_policy(env.observation_space, env.action_space).to(device)
            speed_up_for(trial.config, [self._policy], device)
        player = Player(env, self._policy, trial.config, device, self._callbacks, first)
        return sampler_class(trial.config)(player, self._callbacks, self._guard)


def env_spaces(trial: Trial) -> tuple[Space[Any], Space[Any]]:
    """Return the observation space and the action space of the trial's env."""
    with closing(trial.make_env([0])) as env:
        return env.observation_space, env.action_space
