"""`procgen-kit report`. Its work is imported only when it runs, to keep --help quick."""

import enum
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from procgen_kit.errors import InputError, located, suggest


class Score(enum.StrEnum):
    grade = "grade"
    evaluation = "evaluation"
    training = "training"


class Statistic(enum.StrEnum):
    mean = "mean"
    iqm = "iqm"


def report(
    folders: Annotated[
        list[str], typer.Argument(metavar="DIR...", help="Folders or storage URIs above runs.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="A page, with PNG and CSV beside it.")
    ] = None,
    no_clips: Annotated[bool, typer.Option("--no-clips", help="Record no videos.")] = False,
    figures: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder for a paper's figures and tables.")
    ] = None,
    methods: Annotated[
        list[str] | None,
        typer.Option(
            "--method", metavar="NAME[=LABEL]", help="Show this method. Repeat it, in your order."
        ),
    ] = None,
    group_by: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Make a method of each value of this setting."),
    ] = None,
    smoothing: Annotated[
        float | None,
        typer.Option(metavar="STEPS", help="Average curves over a window of this many env steps."),
    ] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="KEY", help="Plot this instead of the training return.")
    ] = None,
    statistic: Annotated[
        Statistic | None, typer.Option(help="Of the aggregate curves. By default, the mean.")
    ] = None,
    score: Annotated[
        Score | None, typer.Option(help="A run's final score. By default, the first that all have.")
    ] = None,
) -> None:
    """Compare runs on one self-contained page, or in a paper's figures and tables."""
    given = {"smoothing": smoothing, "metric": metric, "statistic": statistic, "score": score}
    choices: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    if not out and not figures:
        raise InputError("give --out FILE.html for a page, --figures DIR for figures, or both.")
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out: {out} should end in .html.")
    flags = [*choices, *["method"] * bool(methods), *["group-by"] * bool(group_by)]
    if flags and not figures:
        raise InputError(f"--{flags[0]} applies only to --figures.")

    from procgen_kit.cli import output
    from procgen_kit.cli.destinations import check_file, make_writable
    from procgen_kit.reports.comparison import Comparison
    from procgen_kit.reports.page import write_report
    from procgen_kit.reports.paper import Paper, write_figures
    from procgen_kit.reports.results import warn_of_damage
    from procgen_kit.reports.runs import find_runs, one_per_folder

    runs = find_runs(folders)
    distinct = one_per_folder(runs)
    statuses = Counter(run.status for run in distinct)
    output.console.print("Runs: " + ", ".join(f"{n} {status}" for status, n in statuses.items()))
    if faults := [run.env_faults for run in distinct if run.env_faults]:
        output.console.print(
            f"Env faults: {sum(faults):,}, in {len(faults)} of {len(distinct)} runs"
        )
    if out:
        check_file(out := out.expanduser(), "--out")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            warn_of_damage(runs)
            if figures:
                table = _labelled_table(runs, methods or [], group_by or [])
                make_writable(figures := figures.expanduser(), "--figures")
                files = write_figures(Paper(table, **choices), figures, output.notice)
                shown = table.loc[table["counted"], "method"].drop_duplicates().sort_values()
                output.console.print("Methods:", *shown, sep="\n  ")
                output.console.print(f"Wrote {len(files)} figures and tables to {figures}")
        finally:
            for message in dict.fromkeys(str(each.message) for each in caught):
                output.notice(message)
    if out:
        for file in write_report(Comparison(runs), out, not no_clips, output.notice):
            output.console.print(f"Wrote {file}")


def _labelled_table(runs: Sequence[Any], methods: Sequence[str], group_by: Sequence[str]) -> Any:
    from procgen_kit.reports.methods import label_methods, method_order
    from procgen_kit.reports.results import results_table

    with located("--group-by"):
        settings = [key for key in group_by if key not in ("experiment", "seed")]
        table = label_methods(results_table(runs, settings), group_by=group_by)
    if not methods:
        return table
    known, names = method_order(table), {}
    for text in methods:
        # A name may itself hold "=", so the longest name that fits is meant.
        if not (fitting := [name for name in known if f"{text}=".startswith(f"{name}=")]):
            hint = suggest(text, known, list_up_to=50)
            raise InputError(f"--method: there is no method '{text}'.{hint}")
        if (name := max(fitting, key=len)) in names:
            raise InputError(f"--method: '{name}' is given twice.")
        names[name] = text[len(name) + 1 :] or name
    return label_methods(table, names)
