"""What the multi-agent adapters have in common."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

Transition = tuple[
    dict[str, Any], dict[str, float], dict[str, bool], dict[str, bool], dict[str, dict[str, Any]]
]


def vector_space(size: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (size,), np.float32)


def masked_space(size: int, actions: int) -> spaces.Dict:
    return spaces.Dict(observation=vector_space(size), action_mask=spaces.MultiBinary(actions))


class Adapter(ParallelEnv):
    """A parallel env that draws all its random numbers from `rng`, which `reset` seeds."""

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"]}
    render_mode: str | None = "rgb_array"

    def __init__(
        self, observation_spaces: Mapping[str, Any], action_spaces: Mapping[str, Any]
    ) -> None:
        self.possible_agents = list(observation_spaces)
        self.agents: list[str] = []
        self.observation_spaces, self.action_spaces = dict(observation_spaces), dict(action_spaces)
        self.rng = np.random.default_rng()
        self.steps = 0

    def observation_space(self, agent: str) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Any:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.steps = list(self.possible_agents), 0
        return self.start(), {agent: {} for agent in self.agents}

    def start(self) -> dict[str, Any]:
        """Begin an episode, and return each agent's observation."""
        raise NotImplementedError

    def new_seed(self) -> int:
        return int(self.rng.integers(2**31))

    def transition(
        self,
        observations: dict[str, Any],
        rewards: dict[str, float],
        terminated: bool,
        out_of_time: bool,
    ) -> Transition:
        """What `step` returns in a game that ends for all agents at once."""
        agents = self.agents
        if terminated or out_of_time:
            self.agents = []
        return (
            observations,
            rewards,
            dict.fromkeys(agents, terminated),
            dict.fromkeys(agents, out_of_time and not terminated),
            {agent: {} for agent in agents},
        )
