"""One of the kit's vector envs behind Gymnasium's vector interface."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space

from procgen_kit.environments.vector_env import VectorEnv
from procgen_kit.errors import InputError
from procgen_kit.learning.config import SamplingConfig
from procgen_kit.sampling.callbacks import Callbacks
from procgen_kit.sampling.player import EpisodeTracker
from procgen_kit.trees import Tree, take, tree_map


class GymnasiumVectorEnv(gymnasium.vector.VectorEnv[Any, Any, Any]):
    """Resets an env in the step that ends its episode, so that every step is a real transition.

    That step returns the next episode's first observation, and the last one in `info["final_obs"]`.
    """

    metadata = {
        "autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP,
        "render_modes": ["rgb_array"],
    }
    render_mode = "rgb_array"

    def __init__(self, make: Callable[[int], VectorEnv], seed: int, config: SamplingConfig) -> None:
        """`make(seed)` builds the kit's env."""
        self._make, self._config = make, config
        self._episodes = EpisodeTracker(make(seed), config, Callbacks())
        env = self._episodes.env
        self.num_envs, self._rows = env.num_envs, np.arange(env.num_envs)
        self.single_observation_space, self.single_action_space = (
            env.observation_space,
            env.action_space,
        )
        self.observation_space = batch_space(env.observation_space, env.num_envs)
        self.action_space = batch_space(env.action_space, env.num_envs)
        self._has_begun = False

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Tree, dict[str, Any]]:
        if options:
            raise InputError(f"reset: this env takes no options, but got {', '.join(options)}.")
        if seed is not None:
            self._episodes.env.close()
            self._episodes = EpisodeTracker(self._make(seed), self._config, Callbacks())
        self._episodes.begin(self._rows)
        self._has_begun = True
        return self._observations(), self._levels()

    def step(self, actions: Tree) -> tuple[Tree, Any, Any, Any, dict[str, Any]]:
        if not self._has_begun:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        step, ended = self._episodes.apply(tree_map(np.asarray, actions), self._rows)
        info = dict(step.info) | self._levels()
        if len(ended):
            info["final_obs"] = np.full(self.num_envs, None)
            info["_final_obs"] = np.isin(self._rows, ended)
            for row in ended.tolist():
                info["final_obs"][row] = tree_map(np.copy, take(self._episodes.observations, row))
            self._episodes.begin(ended)
        return self._observations(), step.rewards, step.terminated, step.truncated, info

    def render(self) -> Any:
        return tuple(map(self._episodes.env.render, self._rows.tolist()))

    def close_extras(self, **kwargs: Any) -> None:
        self._episodes.env.close()

    def _observations(self) -> Tree:
        return tree_map(np.copy, self._episodes.observations)

    def _levels(self) -> dict[str, Any]:
        seeds = self._episodes.env._meter.level_seeds
        return {} if seeds is None else {"level_seed": seeds.copy()}
