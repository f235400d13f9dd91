"""`report --figures`: the plots laid out at a column's and a page's width, and the score table."""

import functools
import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import matplotlib.style
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from procgen_kit.errors import InputError
from procgen_kit.reports import plots
from procgen_kit.reports.files import ReportFiles
from procgen_kit.reports.methods import method_order
from procgen_kit.reports.metrics import SECONDS, STEPS, TRAINING
from procgen_kit.reports.score_tables import score_tables
from procgen_kit.reports.scores import NothingToPlotError, Score, counted, curves, final_scores
from procgen_kit.reports.style import LITERAL, add_legend, line_style, wrapped

WIDTHS = {"column": 3.25, "page": 6.75}
"""In inches: ICML's two-column layout."""
_FORMATS = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
"""The metadata for each. Without a date, the same results give the same bytes."""
_INDEX = ".procgen-kit-files"
_LETTERS_PER_INCH, _LINE_INCHES = 16, 0.125
STYLE: dict[str, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.titlepad": 3,
    "figure.labelsize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "lines.linewidth": 1.1,
    "axes.linewidth": 0.6,
    "xtick.major.size": 2,
    "ytick.major.size": 2,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "grid.linewidth": 0.5,
    "pdf.fonttype": 42,  # Conferences refuse Matplotlib's default, Type 3 fonts.
    "svg.hashsalt": "procgen-kit",
}


@dataclass(frozen=True)
class Paper:
    """A results table and the user's choices, from which each figure is made at any width."""

    table: pd.DataFrame
    metric: str = TRAINING
    smoothing: float = 0
    statistic: Literal["mean", "iqm"] = "mean"
    score: Score | None = None

    def figures(self) -> dict[str, Callable[[float], Figure]]:
        """Return the function that lays out each figure, given its width in inches."""
        return {
            "curves": self._learning_curves,
            "aggregate-steps": functools.partial(self._aggregate_curves, STEPS),
            "aggregate-time": functools.partial(self._aggregate_curves, SECONDS),
            "iqm": self._aggregate_scores,
            "profiles": self._profiles,
            "improvement": self._improvement,
        }

    def _learning_curves(self, width: float) -> Figure:
        found = curves(self.table, STEPS, self.metric, self.smoothing)
        if not (games := sorted({game for own in found.values() for game in own})):
            raise InputError(f"--metric: no finished run has '{self.metric}'.")
        narrowest = 1.6 if len(games) <= 8 or width > WIDTHS["column"] else 1.05  # To fit a page.
        rows = -(-len(games) // int(width / narrowest))
        columns = -(-len(games) // rows)
        figure = _figure(width, rows * min(0.6 * width / columns + 0.25, 2.2) + 0.25)
        order = method_order(self.table)
        for at, game in enumerate(games, 1):
            ax = figure.add_subplot(rows, columns, at)
            plots.draw_learning_curves(ax, found, order, game, self.metric, STEPS, legend=False)
            x_label, y_label = ax.get_xlabel(), ax.get_ylabel()
            ax.set(xlabel="", ylabel="", title=wrapped(game, int(13 * width / columns)))
            ax.locator_params(nbins=4 if width / columns > 1.5 else 3, steps=[1, 2, 4, 5, 10])
        figure.supxlabel(x_label)
        figure.supylabel(wrapped(y_label, int(14 * figure.get_figheight())), **LITERAL)
        return self._with_legend(figure, [method for method, own in found.items() if own])

    def _aggregate_curves(self, x: str, width: float) -> Figure:
        figure = _figure(width, _height(width))
        plots.plot_aggregate_curves(
            self.table,
            figure.add_subplot(),
            statistic=self.statistic,
            metric=self.metric,
            x=x,
            smoothing=self.smoothing,
            legend=False,
        )
        return self._with_legend(figure, counted(self.table)["method"].unique())

    def _aggregate_scores(self, width: float) -> Figure:
        figure = _figure(width, 1)
        names: list[Any] = list(plots.STATISTICS)[: None if width > WIDTHS["column"] else 1]
        for at, name in enumerate(names, 1):
            ax = figure.add_subplot(1, len(names), at)
            plots.plot_aggregate_scores(self.table, ax, statistic=name, score=self.score)
            ax.tick_params(labelleft=at == 1)
            ax.locator_params(axis="x", nbins=3)
        if len(names) > 1:
            figure.set_layout_engine("constrained", wspace=0.06)
            for ax in figure.axes[::2]:
                ax.set_xlabel("")
        return _fitted_to_rows(figure, 0.6)

    def _profiles(self, width: float) -> Figure:
        figure = _figure(width, _height(width))
        ax = figure.add_subplot()
        plots.plot_performance_profiles(self.table, ax, score=self.score, legend=False)
        return self._with_legend(figure, counted(self.table)["method"].unique())

    def _improvement(self, width: float) -> Figure:
        figure = _figure(width, 1)
        plots.plot_probability_of_improvement(self.table, figure.add_subplot(), score=self.score)
        return _fitted_to_rows(figure, 0.45)

    def _with_legend(self, figure: Figure, methods: Iterable[str]) -> Figure:
        """Put a legend on top, in as many columns as fit, and make the figure taller by as much."""
        shown, width = set(methods), figure.get_figwidth()
        lines = {
            method: Line2D([], [], linewidth=1.6, **line_style(at))
            for at, method in enumerate(method_order(self.table))
            if method in shown
        }
        letters = int(_LETTERS_PER_INCH * (width - 0.5))
        for columns in range(min(len(lines), 6), 0, -1):
            options = {"ncols": columns, "loc": "outside upper center", "columnspacing": 1.2}
            legend = add_legend(figure, lines, letters, **options)
            size = legend.get_window_extent().size / figure.dpi
            if size[0] <= width - 0.1 or columns == 1:
                break
            legend.remove()
        figure.set_figheight(figure.get_figheight() + size[1])
        return figure


def write_figures(paper: Paper, folder: Path, notify: Callable[[str], None]) -> list[Path]:
    """Write every figure and table that the results allow into `folder`, and return the files."""
    files = score_tables(final_scores(paper.table, paper.score))
    with matplotlib.style.context(["default", STYLE]):
        for name, lay_out in paper.figures().items():
            files |= {f"{name}-{size}.{kind}": None for size in WIDTHS for kind in _FORMATS}
            try:
                for size, width in WIDTHS.items():
                    files |= _saved(lay_out(width), f"{name}-{size}")
            except NothingToPlotError as error:
                notify(f"No {name} figure: {error}")
    return ReportFiles(folder / _INDEX, files, "--figures").write()[1:]


def _saved(figure: Figure, stem: str) -> dict[str, bytes]:
    files = {}
    for kind, metadata in _FORMATS.items():
        stream = io.BytesIO()
        figure.savefig(stream, format=kind, metadata=metadata)
        figure.set_layout_engine("none")  # The layout is slow, and serves both formats.
        files[f"{stem}.{kind}"] = stream.getvalue()
    return files


def _figure(width: float, height: float) -> Figure:
    return Figure((width, height), layout="constrained")


def _height(width: float) -> float:
    return min(0.65 * width, 2.8)


def _fitted_to_rows(figure: Figure, margin: float) -> Figure:
    """Give each row of an interval plot the height of the tallest label."""
    for ax in figure.axes:
        ax.spines["left"].set_visible(False)
    ax = figure.axes[0]
    labels = [label for each in (ax, *ax.child_axes) for label in each.get_yticklabels()]
    lines = max(label.get_text().count("\n") + 1 for label in labels)
    figure.set_figheight(margin + len(ax.get_yticks()) * (lines * _LINE_INCHES + 0.12))
    return figure
