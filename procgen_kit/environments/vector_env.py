"""Many envs behind one call, with explicit resets.

An env never resets itself, so each `step` is a real transition and nothing downstream needs a mask.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import gymnasium
import numpy as np
from numpy.typing import NDArray

from procgen_kit.errors import InputError

if TYPE_CHECKING:  # The Gymnasium envs use this file, and must not import torch.
    from procgen_kit.trees import Tree

Rows: TypeAlias = NDArray[np.intp]
"""Which envs of the vector a call is about, in ascending order."""


class Step(NamedTuple):
    """What the stepped envs returned. The first axis of each array follows `rows`."""

    observations: Tree
    """Where an episode ended, this is its last observation."""
    rewards: NDArray[np.floating]
    """With an `AgentSpace`, `[env, agent]`."""
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    """The episode was cut off, by a time limit for instance, and could have gone on."""
    info: Mapping[str, Any]


class BudgetSpent(BaseException):
    """A step would pass the run's limit. Not an Exception, so that wrappers let it by."""


class StepCount:
    def __init__(self) -> None:
        self.total = 0
        self.limit = math.inf

    def add(self, steps: int) -> None:
        if self.total + steps > self.limit:
            raise BudgetSpent
        self.total += steps


class Meter(StepCount):
    """Counts game steps and game reward beneath every wrapper, and enforces the step limit."""

    def __init__(self, num_envs: int) -> None:
        super().__init__()
        self.returns = np.zeros(num_envs)
        """With several agents, their mean."""
        self.agent_returns = np.zeros((num_envs, 0))
        self.lengths = np.zeros(num_envs, np.int64)
        self.level_seeds: NDArray[np.int64] | None = None
        self.score_ranges: dict[str, tuple[float, float] | None] | None = None
        """Where the envs share several games: each game's name and score range."""
        self.game_ids: NDArray[np.int64] | None = None
        """Where they do: the game that each env is playing, as its index among the 16."""
        self.lost: set[int] = set()
        """The envs whose episode was lost to a fault."""
        self.refuses_info_masks = False
        """Whether action masks are wanted and none were found, so one in `info` would go unread."""

    def charge(self, rows: Rows) -> None:
        self.add(len(rows))
        self.lengths[rows] += 1

    def pay(self, rows: Rows, rewards: Any) -> None:
        if np.ndim(rewards) == 2:
            if not self.agent_returns.size:
                self.agent_returns = np.zeros((len(self.returns), rewards.shape[1]))
            self.agent_returns[rows] += rewards
            rewards = rewards.mean(1)
        self.returns[rows] += rewards

    def note_levels(self, rows: Rows, seeds: Any) -> None:
        if self.level_seeds is None:
            self.level_seeds = np.zeros_like(self.lengths)
        self.level_seeds[rows] = seeds


class VectorEnv(ABC):
    """The interface that the sampler plays. Subclass `Simulator` or `VectorWrapper`."""

    num_envs: int
    observation_space: gymnasium.Space[Any]
    """Of one env. Images are `uint8` and `[height, width, channel]`."""
    action_space: gymnasium.Space[Any]
    score_range: tuple[float, float] | None = None
    """The returns that normalise to 0 and to 1, where such a range is agreed."""
    frames_per_second: float = 30
    _meter: Meter

    @abstractmethod
    def reset(self, rows: Rows) -> Tree:
        """Begin a new episode in these envs and return their first observations."""

    @abstractmethod
    def step(self, actions: Tree, rows: Rows) -> Step:
        """Take one action in each of these envs. None of them may be at the end of an episode."""

    def render(self, row: int) -> NDArray[np.uint8]:
        """Return an RGB picture of one env, for videos."""
        raise NotImplementedError(f"{type(self).__name__} has no render method")

    def receive(self, message: Mapping[str, Any]) -> None:
        """Take in an algorithm's `message_for_envs`."""
        raise InputError(
            f"the algorithm sets its env's {', '.join(message)}, which this env lacks."
        )

    def close(self) -> None:  # noqa: B027 - optional
        """Release what the envs hold."""


class Simulator(VectorEnv):
    """The game itself. Its steps are the steps of the budget, and its rewards are the score."""

    def __init__(
        self,
        num_envs: int,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
    ) -> None:
        self.num_envs = num_envs
        self.observation_space = observation_space
        self.action_space = action_space
        self._meter = Meter(num_envs)

    @abstractmethod
    def simulate(self, actions: Tree, rows: Rows) -> Step:
        """Advance these envs by one step."""

    def step(self, actions: Tree, rows: Rows) -> Step:
        self._meter.charge(rows)
        step = self.simulate(actions, rows)
        self._meter.pay(rows, step.rewards)
        return step


class VectorWrapper(VectorEnv):
    """Passes everything on to `env`. Override what should differ."""

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        self.num_envs = env.num_envs
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.score_range = env.score_range
        self.frames_per_second = env.frames_per_second
        self._meter = env._meter

    def reset(self, rows: Rows) -> Tree:
        return self.env.reset(rows)

    def step(self, actions: Tree, rows: Rows) -> Step:
        return self.env.step(actions, rows)

    def render(self, row: int) -> NDArray[np.uint8]:
        return self.env.render(row)

    def receive(self, message: Mapping[str, Any]) -> None:
        self.env.receive(message)

    def close(self) -> None:
        self.env.close()
