"""Summaries of the latest episodes, under the result keys."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from procgen_kit.sampling.player import Outcome


class EpisodeWindow:
    """All episodes of the last iteration, topped up with earlier ones to `size`."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._outcomes: list[Outcome] = []
        self._new = self._total = 0

    def add(self, outcomes: Sequence[Outcome]) -> None:
        self._new = len(outcomes)
        self._total += self._new
        self._outcomes = [*self._outcomes, *outcomes][-max(self._size, self._new) :]

    def results(self) -> dict[str, Any]:
        returns = _summary([outcome.total_reward for outcome in self._outcomes])
        length = _summary([outcome.length for outcome in self._outcomes])["mean"]
        custom, agents = defaultdict(list), defaultdict(list)
        for outcome in self._outcomes:
            for name, value in outcome.custom_metrics.items():
                custom[name].append(value)
            for name, value in (outcome.agent_returns or {}).items():
                agents[name].append(value)
        newest = self._outcomes[len(self._outcomes) - self._new :]
        each = {name: statistics.fmean(values) for name, values in agents.items()}
        return {
            **{f"episode_reward_{kind}": value for kind, value in returns.items()},
            "episode_reward_mean_this_iter": _summary([o.total_reward for o in newest])["mean"],
            "episode_len_mean": length,
            "episodes_this_iter": self._new,
            "episodes_total": self._total,
            "custom_metrics": {
                f"{name}_{kind}": value
                for name, values in custom.items()
                for kind, value in _summary(values).items()
            },
            "env_runners": {
                **{f"episode_return_{kind}": value for kind, value in returns.items()},
                "episode_len_mean": length,
                "num_episodes": self._new,
                "num_episodes_lifetime": self._total,
                **({"agent_episode_returns_mean": each} if each else {}),
            },
        }

    def state_dict(self) -> dict[str, Any]:
        return {"total": self._total, "outcomes": [tuple(outcome) for outcome in self._outcomes]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._total = state["total"]
        self._outcomes = [Outcome(*outcome) for outcome in state["outcomes"]]


def _summary(values: Sequence[float]) -> dict[str, float | None]:
    if not values:
        return dict.fromkeys(("mean", "min", "max"))
    return {"mean": statistics.fmean(values), "min": min(values), "max": max(values)}
