"""The RLlib Algorithm that runs any of the kit's algorithms: sample, learn, report."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import ray
from ray.rllib.core import DEFAULT_MODULE_ID
from torch import Tensor

from procgen_kit import interruption
from procgen_kit.checkpoints.checkpoint import Snapshot
from procgen_kit.errors import RunError, report
from procgen_kit.learning.batch import join
from procgen_kit.rllib.config import DenseConfig
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.kept_run import KeptRun
from procgen_kit.rllib.learner import DenseLearner
from procgen_kit.rllib.runner import Order
from procgen_kit.sampling.player import Outcome
from procgen_kit.sampling.sampler import Sample, share_budget
from procgen_kit.tracking.episodes import EpisodeWindow
from procgen_kit.trees import to_arrays

T = TypeVar("T")
_SECONDS_WITHOUT_RUNNERS = 120


class DenseAlgorithm(KeptRun):
    env_runner_group: Any
    learner_group: Any

    @classmethod
    def get_default_config(cls) -> DenseConfig:
        return DenseConfig(cls)

    @classmethod
    def rllib_config(cls, job: Job, timesteps: int) -> DenseConfig:
        return DenseConfig(cls).for_job(job)

    def setup(self, config: Any) -> None:
        super().setup(config)
        self._episodes = EpisodeWindow(self.trial.config.metrics_num_episodes_for_smoothing)
        self._env_faults = 0
        runner = self.env_runner_group.local_env_runner
        if runner and self.learner_group.is_local:
            runner.policy, runner.device = self._on_learners(lambda it: (it.policy, it.device))

    def step(self) -> dict[str, Any]:
        before = self.timesteps
        self._outcomes: list[Outcome] = []
        self._figures: dict[str, float] = {}
        self._seconds = {"env_runner_sampling_timer": 0.0, "learner_update_timer": 0.0}
        self._is_spent = False
        fault_tolerance = super().step()["fault_tolerance"]
        self._episodes.add(self._outcomes)
        return self._episodes.results() | {
            "timesteps_this_iter": self.timesteps - before,
            "learners": {DEFAULT_MODULE_ID: self._figures},
            "timers": self._seconds,
            "fault_tolerance": fault_tolerance | {"num_env_faults": self._env_faults},
            "stop_reason": "timesteps_total" if self._is_spent else None,
        }

    def training_step(self) -> None:
        config, began = self.trial.config, time.monotonic()
        goal = self.timesteps + config.min_sample_timesteps_per_iteration
        self._sample_and_learn()
        while self.timesteps < goal or time.monotonic() - began < config.min_time_s_per_iteration:
            if self._is_spent or not self._budget or interruption.due():
                return
            self._sample_and_learn()

    def restore_env_runners(self, env_runner_group: Any) -> list[int]:
        """A restarted runner needs no state: the next order brings the weights."""
        return list(env_runner_group.probe_unhealthy_env_runners(timeout_seconds=0.2))

    def policy_weights(self) -> dict[str, Tensor]:
        return self._on_learners(DenseLearner.weights)

    def snapshot(self) -> Snapshot:
        snapshot = self._on_learners(DenseLearner.snapshot)
        snapshot.state["episodes"] = self._episodes.state_dict()
        return snapshot

    def load_snapshot(self, snapshot: Snapshot) -> None:
        self._on_learners(lambda learner: learner.restore(snapshot))
        self._episodes.load_state_dict(snapshot.state["episodes"])

    @property
    def _budget(self) -> float:
        return self.trial.stop.get("timesteps_total", math.inf) - self.timesteps

    def _sample_and_learn(self) -> None:
        began, before = time.monotonic(), self.timesteps
        samples = self._sample()
        self.timesteps += sum(sample.game_steps for sample in samples)
        self._env_faults += sum(sample.env_faults for sample in samples)
        self._outcomes += [outcome for sample in samples for outcome in sample.outcomes]
        self._is_spent = any(sample.budget_spent for sample in samples)
        sampled = time.monotonic()
        self._seconds["env_runner_sampling_timer"] += sampled - began

        batches = [sample.batch for sample in samples if sample.batch]
        if batches and not interruption.due():
            batch, seconds = join(batches), self.keeper.seconds_left
            del batches, samples
            sent = batch if self.learner_group.is_local else ray.put(batch)
            self._figures = self._on_learners(
                lambda learner: learner.update(batch=sent, timesteps=before, seconds_left=seconds)
            )
        self._seconds["learner_update_timer"] += time.monotonic() - sampled

    def _sample(self) -> list[Sample]:
        config, group = self.trial.config, self.env_runner_group
        if runner := group.local_env_runner:
            weights = None if self.learner_group.is_local else to_arrays(self.policy_weights())
            steps = config.train_batch_size // config.num_envs
            order = Order(steps, self._budget, self.timesteps, self.keeper.seconds_left, weights)
            return [runner.sample(order=order)]

        give_up_at = time.monotonic() + _SECONDS_WITHOUT_RUNNERS
        while not (replies := self._ask(group.healthy_worker_ids())) and not interruption.due():
            if time.monotonic() > give_up_at:
                raise RunError(
                    f"no runner has delivered for {_SECONDS_WITHOUT_RUNNERS} s: they keep dying, or"
                    " their nodes are gone. With num_env_runners: 0 a crash is easier to see."
                )
            time.sleep(0.2)
            self.restore_env_runners(group)
        for reply in replies:
            if isinstance(reply, RunError):
                raise reply
        return replies

    def _ask(self, runners: list[int]) -> list[Any]:
        """The runners that are alive play longer, to make up for any that are not."""
        if not runners:
            return []
        envs_each = self.trial.config.num_envs_per_env_runner
        steps = -(-self.trial.config.train_batch_size // (len(runners) * envs_each))
        timesteps, seconds = self.timesteps, self.keeper.seconds_left
        weights = ray.put(to_arrays(self.policy_weights()))

        def order(share: float) -> Callable[[Any], Sample]:
            return lambda runner: runner.sample(
                order=Order(steps, share, timesteps, seconds, ray.get(weights))
            )

        orders = [order(share) for share in share_budget(self._budget, len(runners), envs_each)]
        return list(self.env_runner_group.foreach_env_runner(orders, remote_worker_ids=runners))

    def _on_learners(self, function: Callable[[Any], T]) -> T:
        """Calls all, and returns the first one's answer."""
        answers: list[T] = list(map(_value, self.learner_group.foreach_learner(function)))
        return answers[0]


def _value(reply: Any) -> Any:
    if not reply.ok:
        error = reply.get()
        cause = getattr(error, "cause", None)
        raise cause if isinstance(cause, RunError) else RunError(f"in a learner:\n{report(error)}")
    return reply.get()
