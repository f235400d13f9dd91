"""Aggregates over games and runs, with stratified bootstrap intervals (Agarwal et al., 2021).

`Scores` has one array per game, whose last axis is that game's runs. Every game weighs the same,
however many runs it has.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Scores: TypeAlias = Sequence[Any]
RESAMPLES = 2000


class Estimate(NamedTuple):
    value: float
    low: float | None
    """The lower end of the 95% percentile interval. None with one run per game."""
    high: float | None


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


def estimate(statistic: Callable[..., Any], *samples: Scores) -> Estimate:
    """Return the statistic with its stratified bootstrap interval, from a fixed seed."""
    arrays = [[np.asarray(runs, float) for runs in scores] for scores in samples]
    value = float(statistic(*arrays))
    if any(all(len(runs) == 1 for runs in scores) for scores in arrays):
        return Estimate(value, None, None)
    generator = np.random.default_rng(0)
    drawn = [[generator.choice(r, (RESAMPLES, len(r))) for r in scores] for scores in arrays]
    low, high = np.percentile(statistic(*drawn), [2.5, 97.5])
    return Estimate(value, float(low), float(high))
