"""The RLlib Algorithm that runs any of the kit's algorithms: sample, learn, report."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID

from procgen_kit import interruption
from procgen_kit.checkpoints.checkpoint import Snapshot
from procgen_kit.errors import RunError
from procgen_kit.learning.batch import join
from procgen_kit.rllib.config import DenseConfig
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.kept_run import KeptRun
from procgen_kit.rllib.learner import DenseLearner
from procgen_kit.rllib.runner import Order
from procgen_kit.sampling.sampler import Sample, share_budget
from procgen_kit.tracking.episodes import EpisodeWindow

T = TypeVar("T")


class DenseAlgorithm(KeptRun):
    env_runner_group: Any
    learner_group: Any

    @classmethod
    def get_default_config(cls) -> DenseConfig:
        return DenseConfig(cls)

    @classmethod
    def rllib_config(cls, job: Job) -> DenseConfig:
        return DenseConfig(cls).for_job(job)

    def setup(self, config: Any) -> None:
        super().setup(config)
        self._episodes = EpisodeWindow(self.trial.config.metrics_num_episodes_for_smoothing)
        self._report: dict[str, Any] = {}
        if runner := self.env_runner_group.local_env_runner:
            runner.policy, runner.device = self._on_learner(lambda it: (it.policy, it.device))

    def training_step(self) -> None:
        began, before = time.monotonic(), self.timesteps
        samples = self._sample()
        steps = sum(sample.game_steps for sample in samples)
        self.timesteps += steps
        self._episodes.add([outcome for sample in samples for outcome in sample.outcomes])
        is_spent = any(sample.budget_spent for sample in samples)

        sampled, figures = time.monotonic(), {}
        batches = [sample.batch for sample in samples if sample.batch]
        if batches and not interruption.due():
            batch = join(batches)
            del batches, samples
            figures = self._on_learner(lambda it: it.update(batch=batch, timesteps=before))
        self._report = {
            "timesteps_this_iter": steps,
            "learners": {DEFAULT_MODULE_ID: figures},
            "timers": {
                "env_runner_sampling_timer": sampled - began,
                "learner_update_timer": time.monotonic() - sampled,
            },
            "stop_reason": "timesteps_total" if is_spent else None,
        }

    def step(self) -> dict[str, Any]:
        fault_tolerance = Algorithm.step(self)["fault_tolerance"]
        return self._episodes.results() | self._report | {"fault_tolerance": fault_tolerance}

    def restore_env_runners(self, env_runner_group: Any) -> list[int]:
        """A restarted runner needs no state: the next order brings the weights."""
        return list(env_runner_group.probe_unhealthy_env_runners())

    def snapshot(self) -> Snapshot:
        snapshot = self._on_learner(DenseLearner.snapshot)
        snapshot.state["episodes"] = self._episodes.state_dict()
        return snapshot

    def load_snapshot(self, snapshot: Snapshot) -> None:
        self._on_learner(lambda learner: learner.restore(snapshot))
        self._episodes.load_state_dict(snapshot.state["episodes"])

    def _sample(self) -> list[Sample]:
        config, group = self.trial.config, self.env_runner_group
        steps = config.train_batch_size // config.num_envs
        budget = self.trial.stop.get("timesteps_total", math.inf) - self.timesteps
        timesteps, seconds = self.timesteps, self.keeper.seconds_left
        if runner := group.local_env_runner:
            return [runner.sample(order=Order(steps, budget, timesteps, seconds, None))]

        weights, runners = (
            ray.put(self._on_learner(DenseLearner.weights)),
            group.healthy_worker_ids(),
        )

        def order(share: float) -> Callable[[Any], Sample]:
            return lambda runner: runner.sample(
                order=Order(steps, share, timesteps, seconds, ray.get(weights))
            )

        shares = (
            share_budget(budget, len(runners), config.num_envs_per_env_runner) if runners else []
        )
        replies = group.foreach_env_runner(list(map(order, shares)), remote_worker_ids=runners)
        for reply in replies:
            if isinstance(reply, RunError):
                raise reply
        return list(replies)

    def _on_learner(self, function: Callable[[Any], T]) -> T:
        results: list[T] = [each.get() for each in self.learner_group.foreach_learner(function)]
        return results[0]
