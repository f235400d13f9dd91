"""Aggregates over games and runs, with stratified bootstrap intervals (Agarwal et al., 2021).

`Scores` has one array per game, whose last axis is that game's runs. Every game weighs the same,
however many runs it has.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Scores: TypeAlias = Sequence[Any]
RESAMPLES = 2000


class JointScores(list[Any]):
    """Scores of agents that each played every game, so the bootstrap resamples whole agents."""


class Estimate(NamedTuple):
    value: Any
    low: Any
    """The lower end of the 95% percentile interval. None with one run per game."""
    high: Any


def mean(scores: Scores) -> Any:
    return np.mean([runs.mean(-1) for runs in scores], 0)


def optimality_gap(scores: Scores) -> Any:
    """Return the mean shortfall from a normalised score of 1. A higher score counts as 1."""
    return 1 - mean([np.minimum(runs, 1) for runs in scores])


def interquartile_mean(scores: Scores) -> Any:
    """Return the mean of all runs, with a quarter of them (rounded down) cut from each end."""
    pooled = np.concatenate(scores, -1)
    shares = [np.full(runs.shape[-1], 1 / runs.shape[-1] / len(scores)) for runs in scores]
    order, count = pooled.argsort(-1, kind="stable"), pooled.shape[-1]
    weights, cut = np.concatenate(shares)[order], count // 4 / count
    upper = weights.cumsum(-1)
    kept = upper.clip(cut, 1 - cut) - (upper - weights).clip(cut, 1 - cut)
    return (kept * np.take_along_axis(pooled, order, -1)).sum(-1) / (1 - 2 * cut)


def probability_of_improvement(first: Scores, second: Scores) -> Any:
    """Return the probability that `first` beats `second` on a random game. A tie counts half."""
    signs = (np.sign(a[..., None] - b[..., None, :]) for a, b in zip(first, second, strict=True))
    return np.mean([(sign.mean((-2, -1)) + 1) / 2 for sign in signs], 0)


AGGREGATES = {
    "Normalised mean": mean,
    "IQM": interquartile_mean,
    "Optimality gap": optimality_gap,
}


def by_game(games: Iterable[Mapping[str, Any]]) -> Scores:
    """Return `Scores` from each game's `{run: score}`. A score may be an array, such as a curve."""
    games = list(games)
    scores = [
        np.stack([np.asarray(game[run], float) for run in sorted(game)], -1) for game in games
    ]
    return JointScores(scores) if all(game.keys() == games[0].keys() for game in games) else scores


def estimate(statistic: Callable[..., Any], *samples: Scores) -> Estimate:
    """Return the statistic with its 95% stratified bootstrap interval, from a fixed seed.

    Scores with leading axes, such as curves, give arrays: a pointwise estimate.
    """
    arrays = [[np.asarray(runs, float) for runs in scores] for scores in samples]
    value = statistic(*arrays)
    plain = float if np.ndim(value) == 0 else np.asarray
    if any(all(runs.shape[-1] == 1 for runs in scores) for scores in arrays):
        return Estimate(plain(value), None, None)
    generator, resampled = np.random.default_rng(0), []
    for sample, scores in zip(samples, arrays, strict=True):
        counts = [runs.shape[-1] for runs in scores]
        draws = [generator.integers(count, size=(RESAMPLES, count)) for count in counts]
        if isinstance(sample, JointScores):
            draws = draws[:1] * len(draws)
        resampled.append([runs[..., draw] for runs, draw in zip(scores, draws, strict=True)])
    low, high = np.percentile(statistic(*resampled), [2.5, 97.5], axis=-1)
    return Estimate(plain(value), plain(low), plain(high))
