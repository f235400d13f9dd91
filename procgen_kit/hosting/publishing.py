"""Writing the public leaderboard page, and the host's CSV files."""

import csv
import fcntl
import io
import shutil
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from procgen_kit.checkpoints.files import replace_text
from procgen_kit.hosting.competition import Competition, Submission
from procgen_kit.hosting.standings import (
    Standing,
    game_scores,
    local_time,
    score_interval,
    standings,
)
from procgen_kit.submission.status import Interval

PAGE, LEADERBOARD, SUBMISSIONS = "index.html", "leaderboard.csv", "submissions.csv"
_CLIPS = "clips"


def publish(competition: Competition) -> list[Standing]:
    """Bring the page and the CSV files up to date, and return the standings."""
    with (competition.private / "publishing.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        table = standings(competition)
        _write_site(competition, table)
        _write_tables(competition, table)
    return table


def _write_site(competition: Competition, table: Sequence[Standing]) -> None:
    (folder := competition.site / _CLIPS).mkdir(parents=True, exist_ok=True)
    sources = {
        f"{standing.best.key}-{file.name}": file
        for standing in table
        if standing.best
        for file in competition.run_folder(standing.best).glob(f"{_CLIPS}/*")
    }
    present = {file.name for file in folder.iterdir()}
    for name in sources.keys() - present:
        Path(shutil.copyfile(sources[name], folder / ".partial")).rename(folder / name)

    scores = [standing.score for standing in table if standing.score]
    low = min((score.low for score in scores), default=0)
    span = max((score.high for score in scores), default=0) - low or 1
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    page = template.render(
        settings=competition.settings(),
        table=table,
        clips=sources,
        now=time.time(),
        game_scores=game_scores,
        local_time=local_time,
        percent=lambda value: f"{100 * (value - low) / span:.1f}%",
    )
    replace_text(competition.site / PAGE, page)
    for name in present - sources.keys():
        (folder / name).unlink(missing_ok=True)


def _write_tables(competition: Competition, table: Sequence[Standing]) -> None:
    games = competition.settings().rules["games"]
    headings = ["tag", "commit", "received", "status", "detail"]
    headings += [f"{name}{end}" for name in ("score", *games) for end in ("", "_low", "_high")]

    def cells(submission: Submission | None) -> list[Any]:
        if submission is None:
            return [None] * len(headings)
        returns = {game.name: game.returns for game in game_scores(submission)}
        row: list[Any] = [submission.tag, submission.commit, local_time(submission.received)]
        row += [submission.status, submission.detail]
        for interval in (score_interval(submission), *map(returns.get, games)):
            row += _bounds(interval)
        return row

    _write_csv(
        competition.private / LEADERBOARD,
        ["rank", "entrant", "submissions", *headings],
        ([s.rank, s.entrant.name, len(s.submissions), *cells(s.best)] for s in table),
    )
    _write_csv(
        competition.private / SUBMISSIONS,
        ["number", "entrant", *headings],
        ([each.id, s.entrant.name, *cells(each)] for s in table for each in s.submissions),
    )


def _bounds(interval: Interval | None) -> list[float | None]:
    if interval is None or interval.margin is None:
        return [interval.mean if interval else None, None, None]
    return [interval.mean, interval.low, interval.high]


def _write_csv(file: Path, headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write CSV for Excel: with a byte order mark, and no text that reads as a formula."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(headings)
    for row in rows:
        is_formula = (isinstance(c, str) and c.startswith(tuple("=+-@\t\r")) for c in row)
        writer.writerow(f"'{c}" if quote else c for c, quote in zip(row, is_formula, strict=True))
    replace_text(file, "\ufeff" + text.getvalue())
