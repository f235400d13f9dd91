"""The kit's envs as the Gymnasium vector env that RLlib's own runner steps."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

from procgen_kit import interruption
from procgen_kit.environments import pools
from procgen_kit.environments.faults import FaultGuard
from procgen_kit.plugins.user_callbacks import load_callbacks
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.stock_spaces import rllib_actions, rllib_observations
from procgen_kit.sampling.player import EpisodeTracker, Outcome
from procgen_kit.sampling.sampler import Sample
from procgen_kit.seeding import derive_seed
from procgen_kit.trees import Tree, take


class StockEnv(VectorEnv[Any, Any, Any]):
    """It keeps its own count of game steps and game reward, which the results then use."""

    def __init__(self, job: Job, num_envs: int) -> None:
        self._trial, self.num_envs = job.trial(), num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        probe = self._trial.make_env([0])
        probe.close()
        config = self._trial.config
        observed, self._to_rllib = rllib_observations(probe.observation_space, config)
        self.single_action_space, self._to_env = rllib_actions(probe.action_space, config)
        self.single_observation_space = observed
        self.observation_space = batch_space(observed, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

        self.tracker: EpisodeTracker | None = None
        self.on_frame: Callable[[], None] = lambda: None
        self._guard: FaultGuard | None = None
        self._ended = np.zeros(num_envs, bool)
        self._outcomes: list[Outcome] = []
        self._reported = self._reported_faults = self._pool_steps = 0

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if self.tracker is None:  # Only now does RLlib tell the runner's seed.
            seeds = [derive_seed(seed or 0, "env", row) for row in range(self.num_envs)]
            self._guard = FaultGuard(self._trial.config.env_timeout_s)
            env = self._trial.make_guarded_env(seeds, self._guard)
            self.tracker = EpisodeTracker(env, self._trial.config, load_callbacks())
        self.tracker.begin(np.arange(self.num_envs))
        self._ended[:] = False
        return self._observations(self.tracker), {}

    def step(self, actions: Any) -> Any:
        assert self.tracker is not None
        interruption.check()
        tracker, count, before = self.tracker, self.num_envs, pools.all_steps.total
        if isinstance(actions, list):
            space = self.single_action_space
            actions = concatenate(space, actions, create_empty_array(space, count))
        rewards, terminated, truncated = (
            np.zeros(count),
            np.zeros(count, bool),
            np.zeros(count, bool),
        )
        if len(rows := np.flatnonzero(self._ended)):
            tracker.begin(rows)
        if len(rows := np.flatnonzero(~self._ended)):
            step, ended = tracker.apply(self._to_env(take(actions, rows)), rows)
            rewards[rows], terminated[rows], truncated[rows] = step[1:4]
            if finished := tracker.outcomes(ended):
                self._outcomes += finished
                if self._guard:
                    self._guard.note_finished_episodes(len(finished))
        self._ended = terminated | truncated
        self._pool_steps += pools.all_steps.total - before
        return self._observations(tracker), rewards, terminated, truncated, {}

    def drain(self) -> Sample:
        """Return the game steps, finished episodes and env faults since the last call."""
        total = max(self.tracker.env._meter.total, self._pool_steps) if self.tracker else 0
        steps, self._reported = total - self._reported, total
        outcomes, self._outcomes = self._outcomes, []
        so_far = self._guard.faults if self._guard else 0
        faults, self._reported_faults = so_far - self._reported_faults, so_far
        return Sample(None, steps, outcomes, faults)

    def close_extras(self, **kwargs: Any) -> None:
        if self.tracker:
            self.tracker.env.close()

    def _observations(self, tracker: EpisodeTracker) -> Tree:
        self.on_frame()
        return self._to_rllib(tracker.observations)
