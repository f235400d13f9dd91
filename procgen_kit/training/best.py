"""Which of a run's weights have scored best."""

import copy
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from procgen_kit.checkpoints.checkpoint import Snapshot
from procgen_kit.trees import leaves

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
    With `metric`, a `best_checkpoint_metric`, that custom metric is the score instead.
    """

    def __init__(
        self, by_evaluation: bool, score_so_far: float | None, metric: str | None = None
    ) -> None:
        self._metric, self._sign = metric, -1 if (metric or "").startswith("-") else 1
        self._name = (metric or "").partition("custom_metrics/")[2].removesuffix("_mean")
        if metric:
            by_evaluation = metric.removeprefix("-").startswith("evaluation/")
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

    @property
    def has_score(self) -> bool:
        return self._score is not None

    def _observe_evaluation(self, result: dict[str, Any], snapshot: Callable[[], Snapshot]) -> None:
        evaluation = result.get("evaluation", {})
        if metric := self._metric:
            value = evaluation.get("custom_metrics", {}).get(f"{self._name}_mean")
            score = None if value is None else self._sign * value
        else:
            is_normalized = _has_normalized_returns(evaluation)
            key = "mean_normalized_return" if is_normalized else "episode_reward_mean"
            metric, score = f"evaluation/{key}", evaluation.get(key)
        if score is not None and self._is_beaten_by(score):
            self._score, episodes = score, evaluation["episodes_this_iter"]
            candidate = Candidate(result, _detached(snapshot()))
            self._unsaved = candidate.scored(metric, score, episodes)

    def _training_scores(self, result: dict[str, Any]) -> tuple[str, dict[str, tuple[int, Any]]]:
        """Return the metric's name, and by game the iteration's episodes and their mean score."""
        if self._metric:
            newest = result.get("custom_metrics_this_iter", {})
            if (mean := newest.get(f"{self._name}_mean")) is None:
                return self._metric, {"": (0, None)}
            return self._metric, {"": (newest[f"{self._name}_episodes"], self._sign * mean)}
        metric, key = "training return", "episode_reward_mean_this_iter"
        if _has_normalized_returns(result):
            metric, key = "mean normalised training return", "normalized_return_this_iter"
        games = result.get("games", {"": result})
        return metric, {
            game: (own["episodes_this_iter"], own.get(key)) for game, own in games.items()
        }

    def _observe_training(self, result: dict[str, Any], snapshot: Callable[[], Snapshot]) -> None:
        metric, games = self._training_scores(result)
        for game, (episodes, mean) in games.items():
            if self._playing and episodes:
                self._episodes[game] += episodes
                self._sums[game] += episodes * mean
        if self._playing and all(self._episodes[game] >= _MIN_EPISODES for game in games):
            score = statistics.fmean(self._sums[game] / self._episodes[game] for game in games)
            if self._is_beaten_by(score):
                self._score = score
                self._unsaved = self._playing.scored(metric, score, self._episodes.total())
            self._playing, self._episodes, self._sums = None, Counter(), defaultdict(float)
        if self._playing is None:
            self._playing = Candidate(result, _detached(snapshot()))

    def take_unsaved(self) -> Candidate | None:
        """Return the best candidate, unless an earlier call has returned it."""
        unsaved, self._unsaved = self._unsaved, None
        return unsaved

    def _is_beaten_by(self, score: float) -> bool:
        """Let a tie go to the later weights, which have trained longer."""
        return self._score is None or score >= self._score


def _has_normalized_returns(section: dict[str, Any]) -> bool:
    """Return whether these are the results of several games, in a mode that has score ranges."""
    return any(game["normalized_return"] is not None for game in section.get("games", {}).values())


def _detached(snapshot: Snapshot) -> Snapshot:
    """Copy what shares memory with training. The rest is new already, and slow to copy."""
    fresh = {key: snapshot.state[key] for key in ("random", "episodes") if key in snapshot.state}
    shared = {key: value for key, value in snapshot.state.items() if key not in fresh}
    tensors = [each for each in leaves((snapshot.weights, shared)) if type(each) is Tensor]
    # `deepcopy` is several times slower than `clone` on small tensors.
    clones = {id(each): each.clone() for each in tensors if not each.requires_grad}
    weights, shared = copy.deepcopy((snapshot.weights, shared), clones)
    return Snapshot(weights, shared | fresh)
