"""`procgen-kit host` and `procgen-kit leaderboard`."""

from pathlib import Path

from procgen_kit.cli import output
from procgen_kit.grading.competition import HEADINGS, Competition, row


def host(repository: Path, grade_flags: list[str]) -> None:
    competition = Competition(repository)
    competition.install(grade_flags)
    output.console.print(
        f"{repository} now grades each submission-* tag that is pushed to it.\n"
        f"The leaderboard will be {competition.folder / 'leaderboard.md'}."
    )
    output.errors.print(
        "Warning: grading runs the submitter's code as the user who receives the push, with no"
        " sandbox. Let only people whom you trust push here.",
        style="yellow",
    )


def leaderboard(repository: Path, grade: bool) -> None:
    competition = Competition(repository)
    if grade:
        competition.grade_waiting(output.console.print)
    if standings := competition.standings():
        output.table(HEADINGS, list(map(row, standings)))
    else:
        output.console.print("No submission-* tag has been pushed yet.")
