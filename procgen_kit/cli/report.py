"""`procgen-kit report`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from procgen_kit.cli import output
from procgen_kit.cli.destinations import check_file
from procgen_kit.errors import InputError
from procgen_kit.reports.comparison import Comparison
from procgen_kit.reports.page import write_report
from procgen_kit.reports.runs import find_runs


def report(folders: Sequence[Path], out: Path, with_clips: bool) -> None:
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out: {out} should end in .html.")
    runs = find_runs(folders)
    check_file(out := out.expanduser(), "--out")
    files = write_report(Comparison(runs), out, with_clips, output.notice)
    statuses = Counter(run.status for run in runs)
    output.console.print("Runs: " + ", ".join(f"{n} {status}" for status, n in statuses.items()))
    if faults := [run.env_faults for run in runs if run.env_faults]:
        output.console.print(f"Env faults: {sum(faults):,}, in {len(faults)} of {len(runs)} runs")
    for file in files:
        output.console.print(f"Wrote {file}")
