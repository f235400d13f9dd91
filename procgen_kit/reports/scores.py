"""Final scores and learning curves, as arrays, from a results table."""

import warnings
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from procgen_kit.errors import InputError, suggest
from procgen_kit.reports import statistics
from procgen_kit.reports.methods import check_columns, method_order
from procgen_kit.reports.metrics import EVALUATION, SECONDS, STEPS, TRAINING
from procgen_kit.reports.results import GRADE, NORMALIZED, ResultsWarning

Score: TypeAlias = Literal["grade", "evaluation", "training"]
Curves: TypeAlias = dict[str, dict[str, dict[str, Any]]]
"""By method, game and run folder: the x and the y of a curve, `[2, point]`."""

_SCORES = {"grade": GRADE, "evaluation": EVALUATION, "training": TRAINING}
_RUN = ["method", "game", "folder"]


class NothingToPlotError(InputError):
    """The results lack what a figure or a table shows."""


def final_scores(table: pd.DataFrame, score: Score | None = None) -> pd.DataFrame:
    """Return one row for each counted run and game, with its `score` and `normalized_score`.

    Where the runs of a game had different budgets, all are scored at the last step that all
    reached, with a `ResultsWarning`. `timesteps_total` and `basis` say what each score is.

    Args:
        table: A table from `load_results`.
        score: "grade", "evaluation" or "training". By default, the first that every run has.
    """
    if score is not None and score not in _SCORES:
        raise InputError(f"there is no score '{score}'.{suggest(score, _SCORES)}")
    table = counted(table)
    limits = {game: _common_budget(rows) for game, rows in table.groupby("game")}
    for basis in [score] if score else _SCORES:
        if scores := _scores(table, _SCORES[basis], limits):
            break
    else:
        raise NothingToPlotError(f"not every run has a {basis} score at a budget that all share.")
    if cut := [f"{game} at {at:,.0f}" for game, at in limits.items() if at is not None]:
        message = "The runs have different budgets, so each game is scored at the last step that"
        warnings.warn(f"{message} all reached: {', '.join(cut)}.", ResultsWarning, stacklevel=2)
    result = pd.DataFrame(scores, columns=[*_RUN, "seed", STEPS, "score", "normalized_score"])
    result["method"] = pd.Categorical(result["method"], method_order(table), ordered=True)
    return result.assign(basis=basis).sort_values(["method", "game", "seed"], ignore_index=True)


def scores_by_method(scores: pd.DataFrame, column: str) -> dict[str, statistics.Scores]:
    """Return each method's `column` of `final_scores`, on the games that all methods have."""
    nested: dict[str, dict[str, dict[str, float]]] = {name: {} for name in scores["method"]}
    for method, game, folder, value in scores[[*_RUN, column]].dropna().itertuples(index=False):
        nested[method].setdefault(game, {})[folder] = value
    games = shared_games(nested.values())
    return {name: statistics.by_game(own[game] for game in games) for name, own in nested.items()}


def shared_games(played: Iterable[Iterable[str]]) -> list[str]:
    """Return the games that every method has, since an aggregate over others would not compare."""
    sets = list(map(set, played))
    if not set().union(*sets):
        raise NothingToPlotError("no run has a normalised return: only Procgen's games have one.")
    if not (shared := set.intersection(*sets)):
        raise NothingToPlotError("there is no game that every method has finished.")
    if others := sorted(set.union(*sets) - shared):
        message = f"Aggregates leave out {', '.join(others)}, which not every method has finished."
        warnings.warn(message, ResultsWarning, stacklevel=2)
    return sorted(shared)


def counted(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that enter figures and statistics."""
    check_columns(table, *_RUN, "counted", STEPS)
    if not table["counted"].any():
        raise NothingToPlotError("there is no finished run among these results.")
    return table if table["counted"].all() else table[table["counted"]]


def curves(table: pd.DataFrame, x: str, y: str, smoothing: float) -> Curves:
    """Return each counted run's curve, averaged over a centred window of `smoothing` env steps."""
    check_columns(table, x, y)
    if not 0 <= smoothing < np.inf:
        raise InputError(f"smoothing should be a number of env steps, 0 or more, not {smoothing}.")
    if not all(pd.api.types.is_numeric_dtype(table[key]) for key in (x, y)):
        raise InputError(f"'{x}' and '{y}' should both be columns of numbers.")
    table = counted(table)
    found: Curves = {name: {} for name in method_order(table) if (table["method"] == name).any()}
    for (method, game, folder), points in _points(table, x, y).items():
        steps, along, values = points
        if len(steps):
            smooth = _moving_average(steps, values, smoothing) if smoothing else values
            found[method].setdefault(game, {})[folder] = np.array([along, smooth])
    return found


def shared_grid(lines: Iterable[Any], most_points: int) -> Any:
    """Return x values that lie within all these curves, which are none if they do not overlap."""
    each = [line[0] for line in lines]
    first, last = max(x[0] for x in each), min(x[-1] for x in each)
    grid = np.unique(np.concatenate(each))
    grid = grid[(grid >= first) & (grid <= last)]
    return np.linspace(first, last, most_points) if len(grid) > most_points else grid


def _points(table: pd.DataFrame, *columns: str) -> dict[tuple[str, str, str], Any]:
    """Return each run's steps and `columns`, `[column, point]`, where none of them is missing."""
    values = np.array([table[key].to_numpy(float, na_value=np.nan) for key in (STEPS, *columns)])
    points = {}
    for run, rows in table.groupby(_RUN, observed=True).indices.items():
        own = values[:, rows[np.argsort(values[0, rows], kind="stable")]]
        points[run] = own[:, ~np.isnan(own).any(0)]
    return points


def _moving_average(steps: Any, values: Any, window: float) -> Any:
    start = np.searchsorted(steps, steps - window / 2, "left")
    end = np.searchsorted(steps, steps + window / 2, "right")
    sums = np.concatenate([[0], values.cumsum()])
    return (sums[end] - sums[start]) / (end - start)


def _common_budget(rows: pd.DataFrame) -> float | None:
    """Return the step at which one game's runs are scored, or None if each is scored at its end."""
    reasons = set(rows["stop_reason"].dropna())
    limits = [rows[key] for key in (f"stop.{STEPS}", f"stop.{SECONDS}") if key in rows]
    same_limits = all(limit.nunique(dropna=False) == 1 for limit in limits)
    if SECONDS in reasons and reasons <= {STEPS, SECONDS} and same_limits:
        return None  # Under one time limit, training faster is part of the result.
    ends = rows.groupby("folder")[STEPS].transform("max")
    # RLlib's own algorithms pass a step limit by up to one iteration.
    overshoots = reasons == {STEPS} and same_limits
    beyond = rows[STEPS].between(ends.min(), ends, "left") if overshoots else ends > ends.min()
    return float(ends.min()) if beyond.any() else None


def _scores(table: pd.DataFrame, key: str, limits: dict[str, float | None]) -> list[list[Any]]:
    """Return a row for each run, or no rows if some run has no such score."""
    seeds = dict(table[["folder", "seed"]].drop_duplicates().itertuples(index=False))
    normalized, rows = _points(table, NORMALIZED[key]), []
    for run, (steps, values) in _points(table, key).items():
        limit = limits[run[1]]
        if not len(steps) or (limit is not None and limit < steps[0]):
            return []
        at = steps[-1] if limit is None else min(limit, steps[-1])
        scaled = np.interp(at, *normalized[run]) if normalized[run].size else np.nan
        rows.append([*run, seeds[run[2]], int(at), np.interp(at, steps, values), scaled])
    return rows
