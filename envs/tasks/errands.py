"""A small task for a team, with masks, a hidden state and agents that leave early."""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pydantic import Field

from procgen_kit.api import Options, register_env

_MOVES = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
_STEP_COST, _CROWDING_COST = 0.02, 0.2
_COLORS = np.array([[230, 80, 60], [70, 170, 90], [70, 120, 230], [220, 190, 60]])


class ErrandOptions(Options):
    agents: int = Field(3, ge=1, le=32)
    """How many there are."""
    size: int = Field(6, ge=3, le=64)
    """The side of the grid. An episode times out after twice as many steps."""
    continuous: bool = False
    """Move by a vector, instead of to a neighbouring cell."""
    forgetful: bool = False
    """Show each agent its goal only at the start."""


@register_env("errands", ErrandOptions)
class Errands(ParallelEnv):
    """Each agent earns 1 for reaching its own goal, and leaves. Steps and crowding cost a little.

    It sees its place, its goal and the way to the nearest other agent. Walls mask its moves.
    """

    def __init__(self, options: ErrandOptions) -> None:
        self.options, self.generator = options, np.random.default_rng()
        self.metadata, self.render_mode = {"name": "errands", "render_fps": 4}, None
        self.possible_agents = [f"runner_{number}" for number in range(options.agents)]
        self.state_space = spaces.Box(-1, 1, (5 * options.agents + 1,), np.float32)
        self.sight: spaces.Space[Any] = spaces.Box(-1, 1, (6,), np.float32)
        self.moves: spaces.Space[Any] = spaces.Box(-1, 1, (2,), np.float32)
        if not options.continuous:
            self.sight = spaces.Dict(observation=self.sight, action_mask=spaces.MultiBinary(5))
            self.moves = spaces.Discrete(5)

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self.sight

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self.moves

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self.generator = np.random.default_rng(seed)
        count, size = self.options.agents, self.options.size
        cells = self.generator.integers(size**2, size=count)
        goals = (cells + self.generator.integers(1, size**2, count)) % size**2
        self.places, self.goals = (np.stack(divmod(each, size), 1) * 1.0 for each in (cells, goals))
        self.agents, self.time = list(self.possible_agents), 0
        self.is_out = np.ones(count, bool)
        return self._observe(self.is_out), {name: {} for name in self.agents}

    def step(self, actions: dict[str, Any]) -> Any:
        names, acting = self.agents, self.is_out.copy()
        moves = np.array([actions[name] for name in names])
        self.places[acting] += moves if self.options.continuous else _MOVES[moves]
        self.places, self.time = self.places.clip(0, self.options.size - 1), self.time + 1
        is_crowded = np.abs(self._nearest(acting)).max(1) < 0.5
        arrived = np.abs(self.goals - self.places).max(1) < 0.5
        rewards = arrived - _STEP_COST - _CROWDING_COST * is_crowded
        is_late = self.time >= 2 * self.options.size
        self.is_out &= ~arrived
        self.agents = [] if is_late else np.array(self.possible_agents)[self.is_out].tolist()
        columns = (rewards, arrived, is_late & ~arrived)
        outcome = (dict(zip(names, each[acting].tolist(), strict=True)) for each in columns)
        return self._observe(acting), *outcome, {name: {} for name in names}

    def state(self) -> Any:
        size = self.options.size
        each = np.column_stack([self.places / size, (self.goals - self.places) / size, self.is_out])
        return np.append(each, self.time / (2 * size)).astype(np.float32)

    def render(self) -> Any:
        picture = np.full((self.options.size, self.options.size, 3), 24, np.uint8)
        colors = _COLORS[np.arange(self.options.agents) % len(_COLORS)][self.is_out]
        for cells, shade in ((self.goals, 0.4), (self.places, 1)):
            picture[*cells[self.is_out].round().astype(int).T] = shade * colors
        return picture

    def _nearest(self, among: Any) -> Any:
        """The way from each agent to the nearest other, or across the grid if there is none."""
        ways = self.places[None] - self.places[:, None]
        ways[:, ~among] = ways[np.diag_indices(len(ways))] = self.options.size
        return ways[np.arange(len(ways)), np.abs(ways).sum(2).argmin(1)]

    def _observe(self, among: Any) -> dict[str, Any]:
        size = self.options.size
        goals = (self.goals - self.places) * (not self.options.forgetful or not self.time)
        parts = [self.places / size, np.tanh(goals / 2), self._nearest(among) / size]
        sights = np.concatenate(parts, 1).astype(np.float32)
        ahead = self.places[:, None] + _MOVES
        masks = ((ahead >= 0) & (ahead < size)).all(2).astype(np.int8)
        return {
            self.possible_agents[at]: sights[at]
            if self.options.continuous
            else {"observation": sights[at], "action_mask": masks[at]}
            for at in np.flatnonzero(among)
        }
