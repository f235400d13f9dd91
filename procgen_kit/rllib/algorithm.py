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
from procgen_kit.experiment.stop import share_spent
from procgen_kit.learning.batch import Batch, chain, join
from procgen_kit.rllib.config import DenseConfig
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.kept_run import KeptRun
from procgen_kit.rllib.learner import DenseLearner
from procgen_kit.rllib.runner import Order
from procgen_kit.rllib.sampling import AsynchronousRunners, RemoteRunners
from procgen_kit.sampling.episode_window import EpisodeWindow
from procgen_kit.sampling.episodes import EpisodeSampler, sampler_class
from procgen_kit.sampling.player import Outcome
from procgen_kit.sampling.sampler import Sample
from procgen_kit.trees import to_arrays

T = TypeVar("T")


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
        self._local_learner: Any = None
        self._episodes = EpisodeWindow(self.trial.config.metrics_num_episodes_for_smoothing)
        self._env_faults = 0
        group, kind = self.env_runner_group, self.trial.config.is_asynchronous
        self._remote = (AsynchronousRunners if kind else RemoteRunners)(group, self.trial.config)
        if self.learner_group.is_local:
            self._local_learner = self._on_learners(lambda learner: learner)
        if (runner := group.local_env_runner) and self._local_learner:
            runner.policy, runner.device = self._local_learner.policy, self._local_learner.device
        self._steers_envs = self._on_learners(_message) is not None

    def step(self) -> dict[str, Any]:
        before = self.timesteps
        self._outcomes: list[Outcome] = []
        self._figures: dict[str, float] = {}
        self._seconds = {"env_runner_sampling_timer": 0.0, "learner_update_timer": 0.0}
        self._is_spent = False
        fault_tolerance = super().step()["fault_tolerance"]
        self._episodes.add(self._outcomes)
        episodes, now = self._episodes.results(), self.timesteps
        score = episodes["episode_reward_mean"]
        figures, speeds = self._on_learners(lambda learner: learner.summarize(score, now))
        return episodes | {
            "timesteps_this_iter": self.timesteps - before,
            "learners": {DEFAULT_MODULE_ID: self._figures | figures},
            "timers": self._seconds | speeds,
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
        del samples
        if len(batches) > 1 and not self.trial.config.is_asynchronous:
            is_episodic = sampler_class(self.trial.config) is EpisodeSampler
            batches = [(chain if is_episodic else join)(batches)]
        while batches and not interruption.due():
            self._learn(batches.pop(0), before)
        self._seconds["learner_update_timer"] += time.monotonic() - sampled

    def _learn(self, batch: Batch, timesteps: int) -> None:
        sent, seconds = batch if self._local_learner else ray.put(batch), self.keeper.seconds_left
        spent = share_spent(self.trial.stop, timesteps, self.keeper.seconds, self.iteration)
        self._figures = self._on_learners(
            lambda learner: learner.update(
                batch=sent, timesteps=timesteps, seconds_left=seconds, share_spent=spent
            )
        )

    def _sample(self) -> list[Sample]:
        config, runner = self.trial.config, self.env_runner_group.local_env_runner
        order = Order(
            config.round_length(config.num_envs),
            self._budget,
            self.timesteps,
            self.keeper.seconds_left,
            None if runner and self._local_learner else to_arrays(self.policy_weights()),
            self._on_learners(_message) if self._steers_envs else None,
        )
        return [runner.sample(order=order)] if runner else self._remote.sample(order)

    def _on_learners(self, function: Callable[[Any], T]) -> T:
        """Calls all, and returns the first one's answer."""
        if self._local_learner:
            return function(self._local_learner)
        answers: list[T] = list(map(_value, self.learner_group.foreach_learner(function)))
        return answers[0]


def _message(learner: Any) -> dict[str, Any] | None:
    return learner.algorithm.message_for_envs()  # type: ignore[no-any-return]


def _value(reply: Any) -> Any:
    if not reply.ok:
        error = reply.get()
        cause = getattr(error, "cause", None)
        raise cause if isinstance(cause, RunError) else RunError(f"in a learner:\n{report(error)}")
    return reply.get()
