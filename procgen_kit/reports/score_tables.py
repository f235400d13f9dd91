"""A paper's score table, as LaTeX and as CSV."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pandas as pd

from procgen_kit.reports import statistics
from procgen_kit.reports.files import csv_bytes
from procgen_kit.reports.metrics import STEPS
from procgen_kit.reports.scores import NothingToPlotError, scores_by_method
from procgen_kit.reports.statistics import AGGREGATES, Estimate
from procgen_kit.reports.style import printable, wrapped

_LATEX = {letter: f"\\{letter}" for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # After `\\`, these two would be read as its arguments.
    "*": "{*}",
}
_GREEK = re.compile(r"GREEK (SMALL|CAPITAL) LETTER (\w+)")
_HEADING_WIDTH = 20


def score_tables(scores: pd.DataFrame) -> dict[str, bytes | None]:
    """Return the contents of scores.tex, scores.csv and aggregates.csv, from `final_scores`."""
    by_game = scores.groupby(["game", "method"], observed=True).agg(
        runs=("score", "size"),
        timesteps_total=(STEPS, "mean"),
        mean=("score", "mean"),
        std=("score", "std"),
        normalized_mean=("normalized_score", "mean"),
        basis=("basis", "first"),
    )
    rows = by_game.reset_index().astype(object)
    rows = rows.where(rows.notna(), None).to_dict("records")
    aggregates: dict[str, dict[str, Estimate]] = {}
    with suppress(NothingToPlotError):
        samples = scores_by_method(scores, "normalized_score")
        for name, statistic in AGGREGATES.items():
            aggregates[name] = {m: statistics.estimate(statistic, s) for m, s in samples.items()}
    aggregate_rows = [
        {"statistic": name, "method": method, "games": len(samples[method])} | each._asdict()
        for name, estimates in aggregates.items()
        for method, each in estimates.items()
    ]
    return {
        "scores.tex": _latex_table(list(scores["method"].unique()), rows, aggregates).encode(),
        "scores.csv": csv_bytes(rows),
        "aggregates.csv": csv_bytes(aggregate_rows) if aggregate_rows else None,
    }


def latex_text(name: str) -> str:
    """Return LaTeX that prints `name` as it is."""
    text = "".join(_LATEX.get(letter) or _greek(letter) for letter in printable(name))
    return re.sub(r"([-',])(?=\1)", r"\1{}", text)  # Doubled, these would form ligatures.


def _greek(letter: str) -> str:
    """Spell a Greek letter as a command, since pdfLaTeX refuses the letter itself."""
    if not (match := _GREEK.fullmatch(unicodedata.name(letter, ""))):
        return letter
    name = match[2].lower().replace("lamda", "lambda")
    if match[1] == "CAPITAL":  # LaTeX has no command for those that look like Latin letters.
        return rf"$\{name.title()}$" if letter in "ΓΔΘΛΞΠΣΥΦΨΩ" else letter
    return "o" if name == "omicron" else rf"$\{name}$"


def _latex_table(
    methods: Sequence[str],
    rows: Sequence[dict[str, Any]],
    aggregates: Mapping[str, Mapping[str, Estimate]],
) -> str:
    headings = (wrapped(method, _HEADING_WIDTH).splitlines() for method in methods)
    stacked = [r"\shortstack{" + r"\\".join(map(latex_text, lines)) + "}" for lines in headings]
    lines = [
        f"% Needs \\usepackage{{booktabs}}. Basis of the scores: {rows[0]['basis']}.",
        "% Games: mean and standard deviation over runs. Aggregates: 95% bootstrap intervals.",
        rf"\begin{{tabular}}{{l{'c' * len(methods)}}}",
        r"\toprule",
        " & ".join(["Game", *stacked]) + r" \\",
        r"\midrule",
    ]
    for game in dict.fromkeys(row["game"] for row in rows):
        own = {row["method"]: row for row in rows if row["game"] == game}
        cells = {
            method: (row["mean"], "" if row["std"] is None else rf" \pm {row['std']:.2f}")
            for method, row in own.items()
        }
        lines.append(_latex_row("{" + latex_text(game) + "}", methods, cells, 2, max))
    lines += [r"\midrule"] * bool(aggregates)
    for name, estimates in aggregates.items():
        cells = {
            method: (value, "" if low is None else rf"\;{{\scriptstyle[{low:.3f},\,{high:.3f}]}}")
            for method, (value, low, high) in estimates.items()
        }
        best = min if AGGREGATES[name] is statistics.optimality_gap else max
        lines.append(_latex_row(name, methods, cells, 3, best))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _latex_row(
    label: str,
    methods: Sequence[str],
    cells: Mapping[str, tuple[float, str]],
    decimals: int,
    best: Any,
) -> str:
    """Return a row with each method's value and spread. The best value is bold."""
    top = f"{best(value for value, _ in cells.values()):.{decimals}f}"
    texts = dict.fromkeys(methods, "--")
    for method, (value, spread) in cells.items():
        number = f"{value:.{decimals}f}"
        is_bold = number == top and len(cells) > 1
        texts[method] = rf"$\mathbf{{{number}}}{spread}$" if is_bold else f"${number}{spread}$"
    return " & ".join([label, *texts.values()]) + r" \\"
