"""One iteration of any of the kit's algorithms: sample, learn, and record."""

import math
import time
from typing import Any

import torch

from procgen_kit import interruption
from procgen_kit.checkpoints.checkpoint import Snapshot
from procgen_kit.experiment.machine import local_device
from procgen_kit.experiment.stop import share_spent
from procgen_kit.experiment.trial import Trial
from procgen_kit.learning.batch import Batch, chain, join
from procgen_kit.sampling.callbacks import Callbacks
from procgen_kit.sampling.episode_window import EpisodeWindow
from procgen_kit.sampling.episodes import EpisodeSampler, sampler_class
from procgen_kit.sampling.player import Outcome
from procgen_kit.training.env_runner import EnvRunner, EnvRunners, SampleRequest, env_spaces
from procgen_kit.training.learner import Learner, Learners
from procgen_kit.training.recorder import Recorder
from procgen_kit.trees import to_arrays

POLICY_ID = "default_policy"
"""RLlib's name for the only policy, under which results hold the learner's metrics."""


class _Iteration:
    """What has been gathered since the last result."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.timesteps = self.env_faults = 0
        self.outcomes: list[Outcome] = []
        self.metrics: dict[str, float] = {}
        self.sampling_seconds = self.learning_seconds = 0.0
        self.budget_is_spent = False


class TrainingLoop:
    """Alternates sampling and learning. It builds what it is not handed in this process."""

    def __init__(
        self,
        trial: Trial,
        callbacks: Callbacks,
        recorder: Recorder,
        runners: EnvRunners | None = None,
        learners: Learners | None = None,
    ) -> None:
        self.trial, self.recorder = trial, recorder
        device = torch.device("cpu") if learners else local_device(trial.config)
        self.learners = learners or Learner(trial, env_spaces(trial), device)
        policy = self.learners.policy if isinstance(self.learners, Learner) else None
        self.runners = runners or EnvRunner(trial, callbacks, device, policy)
        self._sends_weights = bool(runners or learners)
        self._steers_envs = self.learners.call(Learner.message_for_envs) is not None
        self._episodes = EpisodeWindow(trial.config.metrics_num_episodes_for_smoothing)

    def step(self) -> dict[str, Any]:
        """Run one iteration, and return its result."""
        self.recorder.begin_iteration()
        config, iteration = self.trial.config, _Iteration()
        self._sample_and_learn(iteration)
        while (
            iteration.timesteps < config.min_sample_timesteps_per_iteration
            or time.monotonic() - iteration.began < config.min_time_s_per_iteration
        ):
            if iteration.budget_is_spent or not self._budget(iteration) or interruption.due():
                break
            self._sample_and_learn(iteration)
        return self.recorder.record(self._metrics(iteration), self, iteration.budget_is_spent)

    def policy_weights(self) -> dict[str, torch.Tensor]:
        return self.learners.call(Learner.weights)

    def snapshot(self, with_buffers: bool) -> Snapshot:
        snapshot = self.learners.call(lambda learner: learner.snapshot(with_buffers))
        snapshot.state["episodes"] = self._episodes.state_dict()
        return snapshot

    def load_snapshot(self, snapshot: Snapshot) -> None:
        self.learners.call(lambda learner: learner.restore(snapshot))
        self._episodes.load_state_dict(snapshot.state["episodes"])

    def _timesteps(self, iteration: _Iteration) -> int:
        return self.recorder.timesteps + iteration.timesteps

    def _budget(self, iteration: _Iteration) -> float:
        return self.trial.stop.get("timesteps_total", math.inf) - self._timesteps(iteration)

    def _sample_and_learn(self, iteration: _Iteration) -> None:
        recorder, timesteps, began = self.recorder, self._timesteps(iteration), time.monotonic()
        batches = self._sample(iteration)
        sampled = time.monotonic()
        while batches and not interruption.due():
            progress = share_spent(self.trial.stop, timesteps, recorder.seconds, recorder.iteration)
            metrics = self.learners.update(
                batches.pop(0), timesteps, recorder.seconds_left, progress
            )
            if metrics is not None:
                iteration.metrics = metrics
        iteration.sampling_seconds += sampled - began
        iteration.learning_seconds += time.monotonic() - sampled

    def _sample(self, iteration: _Iteration) -> list[Batch]:
        config = self.trial.config
        request = SampleRequest(
            config.round_length(config.num_envs),
            self._budget(iteration),
            self._timesteps(iteration),
            self.recorder.seconds_left,
            to_arrays(self.policy_weights()) if self._sends_weights else None,
            self.learners.call(Learner.message_for_envs) if self._steers_envs else None,
        )
        samples = self.runners.sample(request)
        for sample in samples:
            iteration.timesteps += sample.game_steps
            iteration.env_faults += sample.env_faults
            iteration.outcomes += sample.outcomes
            iteration.budget_is_spent |= sample.budget_spent
        batches = [sample.batch for sample in samples if sample.batch]
        if len(batches) > 1 and not config.is_asynchronous:
            return [(chain if sampler_class(config) is EpisodeSampler else join)(batches)]
        return batches

    def _metrics(self, iteration: _Iteration) -> dict[str, Any]:
        self._episodes.add(iteration.outcomes)
        episodes, timesteps = self._episodes.results(), self._timesteps(iteration)
        mean_return = episodes["episode_reward_mean"]
        summary, speeds = self.learners.call(lambda each: each.summarize(mean_return, timesteps))
        return episodes | {
            "timesteps_this_iter": iteration.timesteps,
            "env_faults_this_iter": iteration.env_faults,
            "time_this_iter_s": time.monotonic() - iteration.began,
            "learners": {POLICY_ID: iteration.metrics | summary},
            "timers": {
                "env_runner_sampling_timer": iteration.sampling_seconds,
                "learner_update_timer": iteration.learning_seconds,
                **speeds,
            },
            "fault_tolerance": self.runners.health(),
        }
