"""Ranking the entrants by their best submission, with 95% confidence intervals."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime

from procgen_kit.hosting.competition import Competition, Submission
from procgen_kit.hosting.roster import Entrant
from procgen_kit.submission.status import Interval


@dataclass(frozen=True)
class GameScore:
    name: str
    returns: Interval
    normalized: Interval


@dataclass
class Standing:
    entrant: Entrant
    submissions: list[Submission]
    best: Submission | None
    score: Interval | None
    rank: int | None = None
    possible_ranks: tuple[int, int] | None = None
    """The best and the worst rank that the intervals leave open."""


def local_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds).astimezone():%Y-%m-%d %H:%M:%S %Z}"


@functools.cache
def _critical_value(samples: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(samples - 1, 0.975))


def game_scores(submission: Submission) -> list[GameScore]:
    """Return Student's intervals: over the levels, or with several seeds over their means."""
    if submission.score is None or not submission.grade:
        return []
    scores = []
    for name, game in submission.grade["games"].items():
        samples = len(game["runs"]) if game["runs"][1:] else submission.grade["episodes"]
        intervals = []
        for key in ("mean_return", "normalized_return"):
            error = game[f"{key}_standard_error"]
            intervals.append(Interval(game[key], error and error * _critical_value(samples)))
        scores.append(GameScore(name, *intervals))
    return scores


def score_interval(submission: Submission) -> Interval | None:
    """Return the mean normalised return. The games' errors are independent."""
    if submission.score is None:
        return None
    margins = [game.normalized.margin for game in game_scores(submission)]
    known = [margin for margin in margins if margin is not None]
    return Interval(submission.score, math.hypot(*known) / len(known) if known else None)


def standings(competition: Competition) -> list[Standing]:
    """Return every entrant: those with a score by rank, and then the others. Ties share a rank."""
    own = defaultdict(list)
    for submission in competition.submissions():
        own[submission.entrant].append(submission)
    table = []
    for entrant in competition.entrants():
        graded = (each for each in own[entrant.id] if each.score is not None)
        best = max(graded, key=lambda each: each.score or 0, default=None)
        score = score_interval(best) if best else None
        table.append(Standing(entrant, own[entrant.id], best, score))
    scores = [standing.score for standing in table if standing.score]
    for standing in table:
        if mine := standing.score:
            standing.rank = 1 + sum(other.mean > mine.mean for other in scores)
            standing.possible_ranks = (
                1 + sum(other.low > mine.high for other in scores),
                len(scores) - sum(other.high < mine.low for other in scores),
            )
    return sorted(table, key=lambda standing: standing.rank or math.inf)
