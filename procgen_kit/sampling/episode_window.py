"""Summaries of the latest episodes, under the result keys."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from procgen_kit.sampling.player import Outcome


class EpisodeWindow:
    """All episodes of the last iteration, topped up with earlier ones to `size`.

    Where the envs share several games, each game also has such a window of its own.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._outcomes: list[Outcome] = []
        self._new = self._total = 0
        self._games: dict[str, EpisodeWindow] = {}

    def add(self, outcomes: Sequence[Outcome]) -> None:
        self._extend(outcomes)
        self._games = {
            game: self._games.get(game) or EpisodeWindow(self._size) for game in self._score_ranges
        }
        for game, window in self._games.items():
            window._extend([outcome for outcome in outcomes if outcome.game == game])

    def results(self) -> dict[str, Any]:
        results = self._pooled_results()
        if newest := _custom_values(self._outcomes[len(self._outcomes) - self._new :]):
            results["custom_metrics_this_iter"] = {
                f"{name}_{kind}": value
                for name, values in newest.items()
                for kind, value in (("mean", statistics.fmean(values)), ("episodes", len(values)))
            }
        if not self._games:
            return results
        games = {game: self._game_results(game) for game in self._games}
        scores = [each["normalized_return"] for each in games.values()]
        mean = None if None in scores else statistics.fmean(scores)
        return results | {"games": games, "mean_normalized_return": mean}

    @property
    def _score_ranges(self) -> dict[str, tuple[float, float] | None]:
        """The games now being played. A restored run may have begun with others."""
        return (self._outcomes[-1].score_ranges if self._outcomes else None) or {}

    def _game_results(self, game: str) -> dict[str, Any]:
        results = self._games[game]._pooled_results()
        del results["env_runners"]
        for key, mean in (
            ("normalized_return", "episode_reward_mean"),
            ("normalized_return_this_iter", "episode_reward_mean_this_iter"),
        ):
            results[key] = normalized(results[mean], self._score_ranges[game])
        return results

    def _extend(self, outcomes: Sequence[Outcome]) -> None:
        self._new = len(outcomes)
        self._total += self._new
        self._outcomes = [*self._outcomes, *outcomes][-max(self._size, self._new) :]

    def _pooled_results(self) -> dict[str, Any]:
        returns = _summary([outcome.total_reward for outcome in self._outcomes])
        length = _summary([outcome.length for outcome in self._outcomes])["mean"]
        agents = defaultdict(list)
        for outcome in self._outcomes:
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
            "custom_metrics": custom_metrics(self._outcomes),
            "env_runners": {
                **{f"episode_return_{kind}": value for kind, value in returns.items()},
                "episode_len_mean": length,
                "num_episodes": self._new,
                "num_episodes_lifetime": self._total,
                **({"agent_episode_returns_mean": each} if each else {}),
            },
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "total": self._total,
            "outcomes": [tuple(outcome) for outcome in self._outcomes],
            "games": {game: window.state_dict() for game, window in self._games.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._total = state["total"]
        self._outcomes = [Outcome(*outcome) for outcome in state["outcomes"]]
        self._games = {game: EpisodeWindow(self._size) for game in state.get("games", {})}
        for game, window in self._games.items():
            window.load_state_dict(state["games"][game])


def custom_metrics(outcomes: Sequence[Outcome]) -> dict[str, float | None]:
    """Return each custom metric's `_mean`, `_min` and `_max` over the episodes that have it."""
    return {
        f"{name}_{kind}": value
        for name, values in _custom_values(outcomes).items()
        for kind, value in _summary(values).items()
    }


def _custom_values(outcomes: Sequence[Outcome]) -> dict[str, list[float]]:
    values = defaultdict(list)
    for outcome in outcomes:
        for name, value in outcome.custom_metrics.items():
            values[name].append(value)
    return values


def normalized(value: float | None, score_range: tuple[float, float] | None) -> float | None:
    """Return `value` on the scale where the range's ends are 0 and 1, if there are both."""
    if value is None or score_range is None:
        return None
    low, high = score_range
    return (value - low) / (high - low)


def _summary(values: Sequence[float]) -> dict[str, float | None]:
    if not values:
        return dict.fromkeys(("mean", "min", "max"))
    return {"mean": statistics.fmean(values), "min": min(values), "max": max(values)}
