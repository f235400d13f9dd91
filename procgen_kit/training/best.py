"""Which of a run's weights have scored best."""

import copy
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from procgen_kit.checkpoints.checkpoint import Snapshot

_MIN_EPISODES = 10
"""A training return over fewer episodes than this would select the luckiest weights."""


@dataclass(frozen=True)
class Candidate:
    """The training state after one iteration, with that iteration's result."""

    result: dict[str, Any]
    snapshot: Snapshot

    def scored(self, metric: str, value: float, episodes: int) -> "Candidate":
        score = {"metric": metric, "value": value, "episodes": episodes}
        return replace(self, result=self.result | {"best": score})


class BestWeights:
    """Ranks weights by their evaluation, or in a run without one by their training return.

    An iteration's episodes are sampled before its update. So they score the weights that the
    iteration before left, of which a copy is held until enough episodes have ended.
    On several games, each needs enough, and the score is the mean of their normalised returns.
    """

    def __init__(self, by_evaluation: bool, score_so_far: float | None) -> None:
        self._by_evaluation, self._score = by_evaluation, score_so_far
        self._unsaved: Candidate | None = None
        self._playing: Candidate | None = None
        self._episodes: Counter[str] = Counter()
        self._sums: defaultdict[str, float] = defaultdict(float)
        """Of the scores of `_playing`'s episodes, by game."""

    def observe(self, result: dict[str, Any], snapshot: Callable[[], Snapshot]) -> None:
        """Take in an iteration's result. `snapshot` gives the state at that iteration's end."""
        if self._by_evaluation:
            self._observe_evaluation(result, snapshot)
        else:
            self._observe_training(result, snapshot)

    def _observe_evaluation(self, result: dict[str, Any], snapshot: Callable[[], Snapshot]) -> None:
        evaluation = result.get("evaluation", {})
        is_normalized = _has_normalized_returns(evaluation)
        key = "mean_normalized_return" if is_normalized else "episode_reward_mean"
        if self._is_beaten_by(score := evaluation.get(key)):
            self._score, episodes = score, evaluation["episodes_this_iter"]
            candidate = Candidate(result, copy.deepcopy(snapshot()))
            self._unsaved = candidate.scored(f"evaluation/{key}", score, episodes)

    def _observe_training(self, result: dict[str, Any], snapshot: Callable[[], Snapshot]) -> None:
        games, is_normalized = result.get("games", {"": result}), _has_normalized_returns(result)
        key = "normalized_return_this_iter" if is_normalized else "episode_reward_mean_this_iter"
        for game, section in games.items():
            if self._playing and (episodes := section["episodes_this_iter"]):
                self._episodes[game] += episodes
                self._sums[game] += episodes * section[key]
        if self._playing and all(self._episodes[game] >= _MIN_EPISODES for game in games):
            score = statistics.fmean(self._sums[game] / self._episodes[game] for game in games)
            if self._is_beaten_by(score):
                metric = "mean normalised training return" if is_normalized else "training return"
                self._score = score
                self._unsaved = self._playing.scored(metric, score, self._episodes.total())
            self._playing, self._episodes, self._sums = None, Counter(), defaultdict(float)
        if self._playing is None:
            self._playing = Candidate(result, copy.deepcopy(snapshot()))

    def take_unsaved(self) -> Candidate | None:
        """Return the best candidate, unless an earlier call has returned it."""
        unsaved, self._unsaved = self._unsaved, None
        return unsaved

    def _is_beaten_by(self, score: float | None) -> bool:
        """Let a tie go to the later weights, which have trained longer."""
        return score is not None and (self._score is None or score >= self._score)


def _has_normalized_returns(section: dict[str, Any]) -> bool:
    """Return whether these are the results of several games, in a mode that has score ranges."""
    return any(game["normalized_return"] is not None for game in section.get("games", {}).values())
