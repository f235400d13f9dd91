"""The plots of the report page, which also show unfinished runs and published returns."""

import io
import itertools
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from procgen_kit.reports.comparison import Comparison
from procgen_kit.reports.experiments import Experiment
from procgen_kit.reports.metrics import EVALUATION, TRAINING
from procgen_kit.reports.runs import ReportedRun
from procgen_kit.reports.statistics import AGGREGATES
from procgen_kit.reports.style import COLORS, add_legend, natural_order

_STYLE: Any = {
    "text.parse_math": False,  # A name with dollar signs stays text.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}
_POINTS = 300


def plots(comparison: Comparison) -> dict[str, bytes | None]:
    """Return each plot as a PNG, or None where there is nothing to draw."""
    drawings = {"curves": _curves, "train-test": _train_test, "aggregates": _aggregates}
    pictures = {}
    for name, draw in drawings.items():
        picture = io.BytesIO()
        with matplotlib.rc_context(_STYLE):
            if figure := draw(comparison):
                figure.savefig(picture, format="png", dpi=130, metadata={"Software": None})
        pictures[name] = picture.getvalue() or None
    return pictures


def band(runs: Sequence[ReportedRun], key: str) -> tuple[Any, Any, Any] | None:
    """Return the steps that all runs cover, and the mean and standard deviation over runs."""
    curves = [curve for run in runs if (curve := run.curve(key)).size]
    if not curves:
        return None
    first, last = max(curve[0, 0] for curve in curves), min(curve[0, -1] for curve in curves)
    steps = np.unique(np.concatenate([curve[0] for curve in curves]))
    steps = steps[(steps >= min(first, last)) & (steps <= last)]
    if len(steps) > _POINTS:
        steps = np.linspace(steps[0], steps[-1], _POINTS)
    values = np.array([np.interp(steps, *curve) for curve in curves])
    return steps, values.mean(0), values.std(0, ddof=int(len(curves) > 1))


def _colours(comparison: Comparison) -> dict[Experiment, Any]:
    """Return the colours that the figures give by default. Dashes have other meanings here."""
    order = sorted(comparison.experiments, key=lambda each: natural_order(each.title))
    palette = [*COLORS, *matplotlib.color_sequences["tab20b"][::4], "0.5"]
    return dict(zip(order, itertools.cycle(palette), strict=False))


def _short(title: str, width: int = 90) -> str:
    return textwrap.fill(title[:200], width)


def _panels(games: Sequence[str], legend_lines: int) -> tuple[Figure, dict[str, Any]]:
    columns = min(4, len(games))
    rows = -(-len(games) // columns)
    size = (max(7, 3.1 * columns), (2.5 if rows > 1 else 3.1) * rows + 0.2 * legend_lines)
    figure = Figure(size, layout="constrained")
    panels = {game: figure.add_subplot(rows, columns, at) for at, game in enumerate(games, 1)}
    for game, axes in panels.items():
        axes.set(title=game, xlabel="game steps", ylabel="return")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure, panels


def _draw_band(axes: Any, runs: Sequence[ReportedRun], key: str, colour: Any, style: str) -> None:
    if found := band(runs, key):
        steps, middle, spread = found
        axes.plot(steps, middle, style, color=colour, marker="o" if len(steps) < 2 else "")
        axes.fill_between(steps, middle - spread, middle + spread, color=colour, alpha=0.2, lw=0)


def _legend(figure: Figure, lines: dict[str, Line2D]) -> None:
    add_legend(figure, lines, 90, loc="outside lower center")


def _reference(
    panels: dict[str, Any], runs: Sequence[ReportedRun], test: bool
) -> dict[str, Line2D]:
    """Mark the reference returns near the runs' steps. Later ones would squash the curves."""
    lines = {}
    for game, axes in panels.items():
        played = [run for run in runs if run.game == game]
        reach = 1.25 * max((run.steps for run in played), default=0)
        settings = dict.fromkeys(run.procgen for run in played if run.procgen)
        published = {k: v for each in settings for k, v in each.published().items()}
        for label, returns in published.items():
            near = {steps: value for steps, value in returns.items() if steps <= reach}
            if near and (test or "test" not in label):
                marker = "x" if "test" in label else "D" if "all" in label else "s"
                (lines[f"Published: {label}"],) = axes.plot(
                    list(near), list(near.values()), marker, color="0.25", ms=5, mfc="none"
                )
        for card in filter(None, (each.pretrained() for each in settings)):
            if near := {at: value for at, value in card.learning_curve.items() if at <= reach}:
                (lines["Reference: the pretrained agent's training"],) = axes.plot(
                    list(near), list(near.values()), "-.", color="0.45", lw=1
                )
    return lines


def _curves(comparison: Comparison) -> Figure | None:
    if not any(run.curve(TRAINING).size for run in comparison.runs):
        return None
    figure, panels = _panels(comparison.games, len(comparison.experiments) + 2)
    lines, others = {}, {}
    for experiment, colour in _colours(comparison).items():
        lines[experiment.title] = Line2D([], [], color=colour)
        for game, runs in experiment.counted.items():
            _draw_band(panels[game], runs, TRAINING, colour, "-")
        for run in experiment.runs:
            if run not in experiment.counted.get(run.game, ()) and run.curve(TRAINING).size:
                panels[run.game].plot(*run.curve(TRAINING), ":", color=colour, lw=1)
                others["A run that is unfinished or not counted"] = Line2D(
                    [], [], ls=":", color="k"
                )
    _legend(figure, lines | others | _reference(panels, comparison.runs, test=False))
    return figure


def _train_test(comparison: Comparison) -> Figure | None:
    tested = [run for run in comparison.runs if run.curve(EVALUATION).size]
    if not tested:
        return None
    figure, panels = _panels(sorted({run.game for run in tested}), len(comparison.experiments) + 3)
    lines = {}
    for experiment, colour in _colours(comparison).items():
        for game, axes in panels.items():
            own = [run for run in experiment.runs if run.game == game and run in tested]
            counted = [run for run in own if run in experiment.counted.get(game, ())]
            for key, style in ((TRAINING, "-"), (EVALUATION, "--")) if own else ():
                _draw_band(axes, counted or own, key, colour, style)
                title = experiment.title + ("" if counted else " (unfinished)")
                lines[title] = Line2D([], [], color=colour)
    lines["Training"] = Line2D([], [], color="k")
    lines["Test: held-out levels, where training has a fixed set"] = Line2D([], [], ls="--", c="k")
    _legend(figure, lines | _reference(panels, tested, test=True))
    return figure


def _aggregates(comparison: Comparison) -> Figure | None:
    colours = _colours(comparison)
    shown = [(colours[each], each) for each in comparison.experiments if each.aggregates]
    if not shown:
        return None
    figure = Figure((10, 1 + 0.6 * len(shown)), layout="constrained")
    labels = [f"{_short(each.title, 40)}\n({each.budget})" for _, each in shown]
    leaders = [ranking[0] for ranking in comparison.rankings]
    for axes, name in zip(figure.subplots(1, 3, sharey=True), AGGREGATES, strict=True):
        for row, (colour, experiment) in enumerate(shown):
            if row and experiment in leaders:
                axes.axhline(row - 0.5, color="0.3", lw=1)
            value, low, high = experiment.aggregates[name]
            if low is not None:
                axes.hlines(row, low, high, color=colour, lw=9, alpha=0.45)
            axes.plot(value, row, "o", color=colour)
        axes.set(title=name, ylim=(len(shown) - 0.5, -0.5))
        axes.set_yticks(range(len(shown)), labels)
    return figure
