"""A paper's plots. Each draws a table from `load_results` on one Matplotlib axis and returns it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from procgen_kit.errors import InputError, suggest
from procgen_kit.reports import statistics
from procgen_kit.reports.methods import method_order
from procgen_kit.reports.metrics import EVALUATION, SECONDS, STEPS, TRAINING
from procgen_kit.reports.results import NORMALIZED
from procgen_kit.reports.scores import (
    Curves,
    NothingToPlotError,
    Score,
    curves,
    final_scores,
    scores_by_method,
    shared_games,
    shared_grid,
)
from procgen_kit.reports.statistics import Estimate
from procgen_kit.reports.style import LITERAL, add_legend, line_style, printable, wrapped

STATISTICS = {
    "iqm": ("IQM", statistics.interquartile_mean),
    "mean": ("Mean", statistics.mean),
    "optimality_gap": ("Optimality gap", statistics.optimality_gap),
}
_METRIC_LABELS = {TRAINING: "Training return", EVALUATION: "Evaluation return"}
_CURVE_POINTS, _BOOTSTRAPPED_POINTS, _PROFILE_POINTS = 300, 80, 150
_MOST_PAIRED = 4
_LEGEND_WIDTH = 32


def plot_learning_curves(
    table: pd.DataFrame,
    ax: Axes,
    *,
    game: str | None = None,
    metric: str = TRAINING,
    x: str = STEPS,
    smoothing: float = 0,
    legend: bool = True,
) -> Axes:
    """Plot each method's mean over seeds on one game, in a band of one standard deviation.

    Args:
        table: A table from `load_results`.
        ax: The axis to draw on.
        game: May be left out if the table has only one.
        metric: Any column of numbers, such as a loss.
        x: "timesteps_total", "time_total_s" or "training_iteration".
        smoothing: The width in env steps of a centred moving average over each run.
        legend: Whether to add a legend to the axis.
    """
    games = sorted(table["game"].unique())
    if game is None and len(games) != 1:
        raise InputError(f"name a game, since the results have {len(games)}: {', '.join(games)}.")
    if (game := game or games[0]) not in games:
        raise InputError(f"the results have no game '{game}'.{suggest(game, games)}")
    found = curves(table[table["game"] == game], x, metric, smoothing)
    if not any(found.values()):
        raise NothingToPlotError(f"no finished run of {game} has '{metric}'.")
    return draw_learning_curves(ax, found, method_order(table), game, metric, x, legend)


def draw_learning_curves(
    ax: Axes, found: Curves, order: Sequence[str], game: str, metric: str, x: str, legend: bool
) -> Axes:
    """Draw one game's panel from curves that have been extracted already."""
    bands = {}
    for method, games in found.items():
        if runs := list(games.get(game, {}).values()):
            grid = shared_grid(runs, _CURVE_POINTS)
            values = np.array([np.interp(grid, *run) for run in runs])
            mean, deviation = values.mean(0), values.std(0, ddof=int(len(runs) > 1))
            bands[method] = grid, Estimate(mean, mean - deviation, mean + deviation)
    _draw_bands(ax, bands, order, legend)
    _label_x(ax, x)
    ax.set_title(printable(game), **LITERAL)
    ax.set_ylabel(printable(_METRIC_LABELS.get(metric, metric)), **LITERAL)
    return ax


def plot_aggregate_curves(
    table: pd.DataFrame,
    ax: Axes,
    *,
    statistic: Literal["mean", "iqm"] = "mean",
    metric: str = TRAINING,
    x: str = STEPS,
    smoothing: float = 0,
    legend: bool = True,
) -> Axes:
    """Plot the normalised return over all games, with pointwise 95% bootstrap intervals.

    `metric` is "episode_reward_mean" or "evaluation/episode_reward_mean". A method's curve ends
    where its shortest run does. The other arguments are those of `plot_learning_curves`.
    """
    name, aggregate = _statistic(statistic)
    if metric not in _METRIC_LABELS:
        raise NothingToPlotError(f"'{metric}' is not a return, so it cannot be normalised.")
    found = curves(table, x, NORMALIZED[metric], smoothing)
    games, bands = shared_games(found.values()), {}
    for method, own in found.items():
        grid = shared_grid((run for g in games for run in own[g].values()), _BOOTSTRAPPED_POINTS)
        if len(grid):
            scores = statistics.by_game(
                {folder: np.interp(grid, *run) for folder, run in own[game].items()}
                for game in games
            )
            bands[method] = grid, statistics.estimate(aggregate, scores)
    _draw_bands(ax, bands, method_order(table), legend)
    _label_x(ax, x)
    ax.set_ylabel(f"{name} normalised\n{_METRIC_LABELS[metric].lower()}")
    return ax


def plot_aggregate_scores(
    table: pd.DataFrame,
    ax: Axes,
    *,
    statistic: Literal["iqm", "mean", "optimality_gap"] = "iqm",
    score: Score | None = None,
) -> Axes:
    """Plot each method's aggregate of normalised `final_scores`, with a 95% bootstrap interval."""
    name, aggregate = _statistic(statistic)
    scores, label = _normalized_scores(table, score)
    order = method_order(table)
    for row, (method, own) in enumerate(scores.items()):
        _draw_interval(ax, row, statistics.estimate(aggregate, own), order.index(method))
    _label_rows(ax, list(scores), share=0.4)
    ax.set(title=name, xlabel=label)
    return ax


def plot_performance_profiles(
    table: pd.DataFrame, ax: Axes, *, score: Score | None = None, legend: bool = True
) -> Axes:
    """Plot the fraction of runs whose normalised score exceeds τ, with 95% bootstrap bands."""
    scores, label = _normalized_scores(table, score)
    pooled = np.concatenate([runs for own in scores.values() for runs in own])
    margin = 0.02 * max(np.ptp(pooled), 0.5)
    thresholds = np.linspace(min(0, pooled.min() - margin), pooled.max() + margin, _PROFILE_POINTS)
    bands = {}
    for method, own in scores.items():
        above = [runs > thresholds[:, None] for runs in own]
        sample = statistics.JointScores(above) if isinstance(own, statistics.JointScores) else above
        bands[method] = thresholds, statistics.estimate(statistics.mean, sample)
    _draw_bands(ax, bands, method_order(table), legend)
    ax.set(xlabel=rf"{label} $\tau$", ylabel="Fraction of runs\nwith score $> \\tau$")
    ax.set(xlim=(thresholds[0], thresholds[-1]), ylim=(-0.02, 1.02))
    return ax


def plot_probability_of_improvement(
    table: pd.DataFrame,
    ax: Axes,
    *,
    pairs: Sequence[tuple[str, str]] | None = None,
    score: Score | None = None,
) -> Axes:
    """Plot the probability that a run of X beats a run of Y on a random game, in X's colour.

    `pairs` lists each (X, Y). By default every method is compared with those before it, or only
    with the first if there are more than four.
    """
    scores, order = scores_by_method(final_scores(table, score), "score"), method_order(table)
    if pairs is None:
        pairs = [(later, earlier) for earlier, later in itertools.combinations(scores, 2)]
        pairs = pairs[: len(scores) - 1] if len(scores) > _MOST_PAIRED else pairs
    if not pairs:
        raise NothingToPlotError("the probability of improvement needs two methods.")
    for name in itertools.chain(*pairs):
        if name not in scores:
            raise InputError(f"there is no method '{name}'.{suggest(name, scores)}")
    for row, (first, second) in enumerate(pairs):
        samples = scores[first], scores[second]
        probability = statistics.estimate(statistics.probability_of_improvement, *samples)
        _draw_interval(ax, row, probability, order.index(first))
    _label_rows(ax, [first for first, _ in pairs], share=0.28)
    right = ax.secondary_yaxis("right")
    labels = [wrapped(second, _letters(ax, 0.28)) for _, second in pairs]
    right.set_yticks(range(len(pairs)), labels, **LITERAL)
    right.tick_params(length=0)
    right.spines["right"].set_visible(False)
    ax.axvline(0.5, color="0.4", linestyle=":", linewidth=0.8)
    ax.set(xlabel="P(left > right)", xlim=(-0.03, 1.03), xticks=[0, 0.25, 0.5, 0.75, 1])
    ax.xaxis.set_major_formatter("{x:g}")
    return ax


def _normalized_scores(
    table: pd.DataFrame, score: Score | None
) -> tuple[dict[str, statistics.Scores], str]:
    """Return each method's normalised final scores, and an axis label that says what they are."""
    scores = final_scores(table, score)
    basis = scores["basis"].iloc[0].replace("grade", "graded")
    return scores_by_method(scores, "normalized_score"), f"Normalised {basis} return"


def _statistic(name: str) -> tuple[str, Any]:
    if name not in STATISTICS:
        raise InputError(f"there is no statistic '{name}'.{suggest(name, STATISTICS)}")
    return STATISTICS[name]


def _label_x(ax: Axes, x: str) -> None:
    """Label the x axis. Time stays in seconds, with ticks in the unit that suits its length."""
    if x == SECONDS:
        end = ax.dataLim.x1
        name, unit = ("h", 3600) if end > 7200 else ("min", 60) if end > 300 else ("s", 1)
        ax.xaxis.set_major_locator(_UnitLocator(unit))
        ax.xaxis.set_major_formatter(lambda seconds, _: f"{seconds / unit:g}")
        ax.set_xlabel(f"Wall-clock time ({name})")
    else:
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        ax.set_xlabel("Env steps" if x == STEPS else printable(x), **LITERAL)


class _UnitLocator(MaxNLocator):
    """Places ticks at round multiples of a unit."""

    def __init__(self, unit: float) -> None:
        super().__init__("auto", steps=[1, 2, 5, 10])
        self._unit = unit

    def tick_values(self, vmin: float, vmax: float) -> Any:
        return np.asarray(super().tick_values(vmin / self._unit, vmax / self._unit)) * self._unit


def _draw_bands(
    ax: Axes, bands: Mapping[str, tuple[Any, Estimate]], order: Sequence[str], legend: bool
) -> None:
    lines = {}
    for method, (grid, (value, low, high)) in bands.items():
        style = line_style(order.index(method))
        label = printable(method).replace("$", r"\$")  # For a legend that the caller adds.
        (lines[method],) = ax.plot(grid, value, marker="o" * (len(grid) == 1), label=label, **style)
        if low is not None:
            ax.fill_between(grid, low, high, color=style["color"], alpha=0.18, linewidth=0)
    if legend:
        add_legend(ax, lines, _LEGEND_WIDTH, fontsize="small")


def _draw_interval(ax: Axes, row: int, estimate: Estimate, place: int) -> None:
    color, (value, low, high) = line_style(place)["color"], estimate
    if low is None:
        ax.plot(value, row, "o", color=color)
    else:
        ax.plot([low, high], [row, row], color=color, linewidth=8, solid_capstyle="butt")
        ax.plot(value, row, "|", color="0.5" if color == "#000000" else "black", markersize=11)


def _label_rows(ax: Axes, names: Sequence[str], share: float) -> None:
    ax.set_yticks(range(len(names)), [wrapped(n, _letters(ax, share)) for n in names], **LITERAL)
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.grid(False, axis="y")


def _letters(ax: Axes, share: float) -> int:
    """Return how many letters of a tick label fit in this share of the figure's width."""
    points = 72 * ax.figure.bbox.width / ax.figure.dpi
    letter = 0.55 * float(ax.yaxis.get_major_ticks()[0].label1.get_fontsize())
    return min(36, int(share * points / letter))
