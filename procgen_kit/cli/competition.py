"""The host's commands: `host`, `serve`, `queue`, `cancel`, `regrade` and `leaderboard`."""

import shlex
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from procgen_kit.cli import output
from procgen_kit.credentials import redact
from procgen_kit.errors import InputError
from procgen_kit.grading.sandbox import printable
from procgen_kit.hosting import release_1
from procgen_kit.hosting.competition import Competition, Status
from procgen_kit.hosting.publishing import LEADERBOARD, PAGE, publish
from procgen_kit.hosting.repositories import AUTHORIZED_KEYS
from procgen_kit.hosting.roster import read_roster
from procgen_kit.hosting.standings import local_time


def host(
    folder: Path,
    roster: Path | None,
    rules: Mapping[str, Any],
    limits: Mapping[str, Any],
    others: dict[str, Any],
    regrade: bool,
) -> None:
    from procgen_kit.hosting.configuration import configure, parse_deadline

    if "deadline" in others:
        others["deadline"] = parse_deadline(others["deadline"])
    entrants, unused = read_roster(roster) if roster else (None, [])
    if unused:
        output.notice(printable(f"These columns of the roster are not used: {', '.join(unused)}."))
    competition = configure(folder, entrants, rules, limits, others, regrade)
    settings, entrants = competition.settings(), competition.entrants()
    rows = [[each.name, redact(competition.url(each))] for each in entrants]
    output.table(["Entrant", "Repository"], rows)
    deadline = "none" if settings.deadline is None else local_time(settings.deadline)
    output.console.print(
        f"Games: {', '.join(settings.rules['games'])}\n"
        f"Each has {settings.rules['steps']:,} steps and {settings.rules['time_limit']:,g} s"
        f" to train, and {settings.rules['episodes']:,} test levels.\n"
        f"Deadline: {deadline}. Submissions a day: {settings.daily_quota or 'any number'}."
    )
    if settings.deadline is not None and settings.deadline < time.time():
        output.notice("The deadline has passed, so new tags are refused.")
    if any(each.ssh_key for each in entrants):
        output.console.print(
            f"To let the SSH keys in, add the lines of {competition.root / AUTHORIZED_KEYS}"
            " to ~/.ssh/authorized_keys."
        )
    if keyless := sum(not (each.ssh_key or each.repository) for each in entrants):
        output.notice(
            f"{keyless} of the repositories have no `ssh key` in the roster, so only you can push"
            " to them."
        )
    _warn_if_unconfined(competition)
    output.console.print(f"To take in and grade submissions, run: {_serve_command(competition)}")


def serve(folder: Path, interval: float, forever: bool = True) -> None:
    from procgen_kit.cli.grade import exiting_on_signals
    from procgen_kit.hosting.worker import Worker

    _warn_if_unconfined(competition := _open(folder))
    if forever:
        page = competition.site / PAGE
        output.console.print(f"Polling every {interval:g} s. The leaderboard is {page}")

    def tell(text: str) -> None:
        output.console.print(f"{time.strftime('%H:%M:%S')} {printable(text)}")

    with exiting_on_signals():
        Worker(competition, tell, interval).run(forever)


def queue(folder: Path, shows_all: bool) -> None:
    competition = _open(folder)
    names = {each.id: each.name for each in competition.entrants()}
    has_worker, rows = competition.has_worker(), []
    for each in competition.submissions() if shows_all else competition.queue():
        status, detail = each.status.value, each.detail
        if each.status == Status.running and not has_worker:
            status = "interrupted"
        elif each.status == Status.running and each.started:
            detail += f", {(time.time() - each.started) / 60:,.0f} min in all"
        facts = [f"#{each.id}", names[each.entrant], each.tag, local_time(each.received)]
        rows.append([*facts, status, each.score, detail[:200]])
    if rows:
        output.table(["Number", "Entrant", "Tag", "Received", "Status", "Score", "Detail"], rows)
        output.console.print(f"Logs, by number: {competition.private / 'logs'}")
    else:
        output.console.print("Nothing has been submitted." if shows_all else "Nothing is waiting.")
    for name, problem in competition.problems().items():
        output.errors.print(printable(f"Warning: {name}: {problem}"), style="yellow")
    if not has_worker:
        output.notice(f"Nothing is polling or grading. Run: {_serve_command(competition)}")


def cancel(folder: Path, entrant: str, tag: str) -> None:
    competition = _open(folder)
    submission = competition.find(entrant, tag)
    if submission.status in (Status.refused, Status.cancelled):
        raise InputError(f"#{submission.id} was already {submission.status}.")
    competition.cancel(submission)
    publish(competition)
    output.console.print(f"Cancelled #{submission.id}, whose status was: {submission.status}.")


def regrade(folder: Path, entrant: str, tag: str) -> None:
    competition = _open(folder)
    competition.regrade(submission := competition.find(entrant, tag))
    publish(competition)
    output.console.print(f"Queued #{submission.id} afresh. Its status was: {submission.status}.")


def leaderboard(folder: Path, grade: bool) -> None:
    if grade:
        serve(folder, 30, forever=False)
    if release_1.is_shared_repository(folder):
        output.table(release_1.HEADINGS, list(map(release_1.row, release_1.standings(folder))))
        return
    competition, rows = _open(folder), []
    for each in publish(competition):
        shown = each.best or (each.submissions[-1] if each.submissions else None)
        score = each.score.text(3) if each.score else None
        entry = [shown.tag, score, shown.status.value] if shown else [None] * 3
        rows.append([each.rank, each.entrant.name, *entry, len(each.submissions)])
    output.table(["Rank", "Entrant", "Tag", "Score", "Status", "Submitted"], rows)
    output.console.print(f"Page: {competition.site / PAGE}")
    output.console.print(f"CSV: {competition.private / LEADERBOARD}")


def _open(folder: Path) -> Competition:
    if release_1.is_shared_repository(folder):
        raise InputError(
            f"{folder} is a shared repository, in which nothing more is graded. Start a competition"
            " with private ones: procgen-kit host FOLDER --roster roster.csv"
        )
    return Competition(folder)


def _serve_command(competition: Competition) -> str:
    return shlex.join(["procgen-kit", "serve", str(competition.root)])


def _warn_if_unconfined(competition: Competition) -> None:
    if not competition.settings().is_confined:
        output.errors.print(
            "Warning: with --no-sandbox, submissions run as you. They can read your files and their"
            " rivals', use the network and forge their scores.",
            style="yellow",
        )
