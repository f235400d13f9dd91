"""Two players choose at once, and a table pays them."""

from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pydantic import model_validator

from procgen_kit.api import Options, register_env

_TABLES = {
    "non_monotonic": [[8, -12, -12], [-12, 0, 0], [-12, 0, 0]],  # Son et al., 2019.
    "rock_paper_scissors": [[0, -1, 1], [1, 0, -1], [-1, 1, 0]],
}


class MatrixOptions(Options):
    payoffs: Literal["non_monotonic", "rock_paper_scissors"] | list[list[float]] = "non_monotonic"
    """What the first player gets: a row for each of its choices, and a column for the other's."""
    zero_sum: bool | None = None
    """Whether the second gets the negative, or the same. Null is true for rock_paper_scissors."""

    @model_validator(mode="after")
    def _is_a_table(self) -> "MatrixOptions":
        rows = self.payoffs
        if not isinstance(rows, str) and (len({len(row) for row in rows}) != 1 or not rows[0]):
            raise ValueError("payoffs should have rows of one length, and at least one entry")
        return self


@register_env("matrix_game", MatrixOptions)
class MatrixGame(ParallelEnv):
    """A two-player game of one step, cooperative or zero-sum."""

    def __init__(self, options: MatrixOptions) -> None:
        payoffs, zero_sum = options.payoffs, options.zero_sum
        self.table = np.array(_TABLES[payoffs] if isinstance(payoffs, str) else payoffs, float)
        is_opposed = payoffs == "rock_paper_scissors" if zero_sum is None else zero_sum
        self.sign = -1 if is_opposed else 1
        self.metadata, self.possible_agents = {"name": "matrix_game"}, ["row", "column"]
        self.sight = spaces.Box(0, 1, (1,), np.float32)
        self.moves: dict[str, spaces.Space[Any]] = dict(
            zip(self.possible_agents, map(spaces.Discrete, self.table.shape), strict=True)
        )

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self.sight

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self.moves[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self.agents = list(self.possible_agents)
        return self._each(np.ones(1, np.float32)), self._each({})

    def step(self, actions: dict[str, int]) -> Any:
        self.agents, paid = [], self.table[actions["row"], actions["column"]]
        rewards, seen = (
            {"row": paid, "column": self.sign * paid},
            self._each(np.zeros(1, np.float32)),
        )
        return seen, rewards, self._each(True), self._each(False), self._each({})

    def _each(self, value: Any) -> dict[str, Any]:
        return dict.fromkeys(self.possible_agents, value)
