"""Which of a run's weights have scored best."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from procgen_kit.checkpoints.checkpoint import Snapshot

_MIN_EPISODES = 10
"""A training return over fewer episodes than this would crown the luckiest weights."""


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
    """

    def __init__(self, by_evaluation: bool, score_so_far: float | None) -> None:
        self._by_evaluation, self._score = by_evaluation, score_so_far
        self._unsaved: Candidate | None = None
        self._playing: Candidate | None = None
        self._episodes, self._sum_of_returns = 0, 0.0

    def observe(self, result: dict[str, Any], snapshot: Callable[[], Snapshot]) -> None:
        """Take in an iteration's result. `snapshot` gives the state at that iteration's end."""
        if self._by_evaluation:
            evaluation = result.get("evaluation", {})
            if self._is_beaten_by(score := evaluation.get("episode_reward_mean")):
                self._score, episodes = score, evaluation["episodes_this_iter"]
                candidate = Candidate(result, copy.deepcopy(snapshot()))
                self._unsaved = candidate.scored("evaluation/episode_reward_mean", score, episodes)
            return
        if self._playing and (episodes := result["episodes_this_iter"]):
            self._episodes += episodes
            self._sum_of_returns += episodes * result["episode_reward_mean_this_iter"]
        if self._playing and self._episodes >= _MIN_EPISODES:
            if self._is_beaten_by(score := self._sum_of_returns / self._episodes):
                self._score = score
                self._unsaved = self._playing.scored("training return", score, self._episodes)
            self._playing, self._episodes, self._sum_of_returns = None, 0, 0.0
        if self._playing is None:
            self._playing = Candidate(result, copy.deepcopy(snapshot()))

    def take_unsaved(self) -> Candidate | None:
        """Return the best candidate, unless an earlier call has returned it."""
        unsaved, self._unsaved = self._unsaved, None
        return unsaved

    def _is_beaten_by(self, score: float | None) -> bool:
        """Let a tie go to the later weights, which have trained longer."""
        return score is not None and (self._score is None or score >= self._score)
