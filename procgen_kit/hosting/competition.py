"""A competition's folder and its database, format 1. Each change is one transaction."""

import contextlib
import enum
import fcntl
import json
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

from procgen_kit.errors import InputError, suggest
from procgen_kit.hosting.roster import Entrant, entrant_id
from procgen_kit.submission.repository import TAG_PREFIX

FORMAT_VERSION = 1
DATABASE = Path("private", "competition.sqlite")
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE settings (json TEXT NOT NULL);
    CREATE TABLE entrants (
        id TEXT PRIMARY KEY, name TEXT, repository TEXT, ssh_key TEXT,
        is_listed INTEGER NOT NULL DEFAULT 1, polled REAL, problem TEXT
    );
    CREATE TABLE submissions (
        id INTEGER PRIMARY KEY, entrant TEXT, tag TEXT, commit_id TEXT, received REAL,
        status TEXT, detail TEXT NOT NULL DEFAULT '', grade TEXT,
        attempt INTEGER NOT NULL DEFAULT 1, starts INTEGER NOT NULL DEFAULT 0, started REAL,
        UNIQUE (entrant, tag, commit_id)
    );
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""
_STARTS_BEFORE_YIELDING = 3


class Status(enum.StrEnum):
    waiting = "waiting"
    running = "running"
    graded = "graded"
    failed = "failed"
    refused = "refused"
    cancelled = "cancelled"


@dataclass(frozen=True)
class Settings:
    title: str
    rules: dict[str, Any]
    """The fields of `Rules`."""
    limits: dict[str, Any]
    """The fields of `Limits`."""
    level_seed: str
    deadline: float | None = None
    daily_quota: int = 5
    """Submissions per entrant per calendar day. 0 means any number."""
    is_confined: bool = True


@dataclass(frozen=True)
class Submission:
    id: int
    entrant: str
    tag: str
    commit: str
    received: float
    status: Status
    detail: str
    """The stage that is running, or why it failed or was refused."""
    grade: dict[str, Any] | None
    """What `grade --json` would write."""
    attempt: int
    """One more with each regrade."""
    starts: int
    """How often this attempt has been started. It is above 1 after a kill or a reboot."""
    started: float | None

    @property
    def score(self) -> float | None:
        return self.grade["score"] if self.grade and self.status == Status.graded else None

    @property
    def key(self) -> str:
        """The name of this attempt's files."""
        return f"{self.id}-{self.attempt}"


class Competition:
    """Only `site/` is meant for other eyes. It may be used from several threads and processes."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        self.private, self.site = self.root / DATABASE.parent, self.root / "site"
        if not (self.root / DATABASE).is_file():
            raise InputError(f"{root} holds no competition. Make one with: procgen-kit host")
        if self._query("PRAGMA user_version")[0][0] > FORMAT_VERSION:
            raise InputError(f"{root} has a newer format. Upgrade procgen-kit to read it.")

    @classmethod
    def create(cls, root: Path, settings: Settings) -> "Competition":
        (root / DATABASE).parent.mkdir(0o700, parents=True, exist_ok=True)
        (draft := (root / DATABASE).with_suffix(".partial")).unlink(missing_ok=True)
        with contextlib.closing(sqlite3.connect(draft)) as database, database:
            database.executescript(_SCHEMA)
            database.execute("INSERT INTO settings VALUES (?)", [json.dumps(asdict(settings))])
        draft.rename(root / DATABASE)
        return cls(root)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        connection = sqlite3.connect(self.root / DATABASE, timeout=60)
        with contextlib.closing(connection), connection:
            yield connection

    def _query(self, statement: str, *values: object) -> list[Any]:
        try:
            with self._transaction() as database:
                return database.execute(statement, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise InputError(f"{self.root / DATABASE} cannot be used: {error}.") from None

    def mirror(self, entrant: str) -> Path:
        """The host's copy of an entrant's submitted commits."""
        return self.private / "mirrors" / f"{entrant}.git"

    def url(self, entrant: Entrant) -> str:
        return entrant.repository or str(self.root / "repositories" / f"{entrant.id}.git")

    def run_folder(self, submission: Submission) -> Path:
        return self.private / "runs" / submission.key

    def log_file(self, submission: Submission) -> Path:
        return self.private / "logs" / f"{submission.key}.log"

    def worker_lock(self) -> Path:
        return self.private / "worker.lock"

    def has_worker(self) -> bool:
        """Return whether a process is polling and grading."""
        with self.worker_lock().open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def settings(self) -> Settings:
        return Settings(**json.loads(self._query("SELECT json FROM settings")[0][0]))

    def configure(self, settings: Settings, regrade: bool = False) -> None:
        """Store the settings, and with `regrade` start every accepted submission afresh."""
        with self._transaction() as database:
            database.execute("UPDATE settings SET json = ?", [json.dumps(asdict(settings))])
            if regrade:
                database.execute(f"{_REGRADE} WHERE status NOT IN ('refused', 'cancelled')")

    def entrants(self) -> list[Entrant]:
        columns = "id, name, repository, ssh_key"
        rows = self._query(f"SELECT {columns} FROM entrants WHERE is_listed ORDER BY id")
        return [Entrant(*row) for row in rows]

    def enrol(self, entrants: Sequence[Entrant]) -> None:
        """Replace the roster. Those who are no longer on it keep their submissions, unlisted."""
        with self._transaction() as database:
            database.execute("UPDATE entrants SET is_listed = 0")
            database.executemany(
                "INSERT INTO entrants (id, name, repository, ssh_key) VALUES (?, ?, ?, ?)"
                " ON CONFLICT (id) DO UPDATE SET name = excluded.name, is_listed = 1,"
                " repository = excluded.repository, ssh_key = excluded.ssh_key",
                map(astuple, entrants),
            )

    def last_polled(self, entrant: str) -> float | None:
        polled: float | None = self._query("SELECT polled FROM entrants WHERE id = ?", entrant)[0][
            0
        ]
        return polled

    def note_poll(self, entrant: str, time: float) -> None:
        self._query("UPDATE entrants SET polled = ? WHERE id = ?", time, entrant)

    def note_problem(self, entrant: str, problem: str | None) -> None:
        self._query("UPDATE entrants SET problem = ? WHERE id = ?", problem, entrant)

    def problems(self) -> dict[str, str]:
        """Return why each entrant's repository could not be read or written at the last poll."""
        return dict(
            self._query("SELECT name, problem FROM entrants WHERE is_listed AND problem > ''")
        )

    def submissions(self, entrant: str | None = None) -> list[Submission]:
        """Return those of one entrant, or of all who are listed, oldest first."""
        if entrant:
            return self._select("entrant = ? ORDER BY received, id", entrant)
        return self._select("1 ORDER BY received, id")

    def queue(self) -> list[Submission]:
        """Return what is running, then what is waiting, in the order of grading."""
        # One that keeps taking the host down with it goes last, so that it blocks nobody.
        order = f"starts >= {_STARTS_BEFORE_YIELDING}, status = 'waiting', received, id"
        return self._select(f"status IN ('running', 'waiting') ORDER BY {order}")

    def _select(self, condition: str, *values: object) -> list[Submission]:
        listed = "entrant IN (SELECT id FROM entrants WHERE is_listed)"
        found = []
        for row in self._query(
            f"SELECT * FROM submissions WHERE {listed} AND {condition}", *values
        ):
            number, entrant, tag, commit, received, status, detail, grade, *progress = row
            outcome = (Status(status), detail, grade and json.loads(grade))
            found.append(Submission(number, entrant, tag, commit, received, *outcome, *progress))
        return found

    def find(self, entrant: str, tag: str) -> Submission:
        """Return an entrant's submission, by its tag or by its number in the queue's table."""
        names = [each.id for each in self.entrants()]
        if (key := entrant_id(entrant)) not in names:
            raise InputError(f"there is no entrant '{entrant}'.{suggest(key, names)}")
        own, full = self.submissions(key), TAG_PREFIX + tag.removeprefix(TAG_PREFIX)
        if not (found := [each for each in own if each.tag == full or f"#{each.id}" == tag]):
            tags = (each.tag for each in own)
            raise InputError(f"{entrant} has submitted no tag '{full}'.{suggest(full, tags)}")
        return min(found, key=lambda each: each.status == Status.refused)

    def receive(self, entrant: str, tag: str, commit: str, time: float, refusal: str = "") -> None:
        self._query(
            "INSERT OR IGNORE INTO submissions (entrant, tag, commit_id, received, status, detail)"
            " VALUES (?, ?, ?, ?, ?, ?)",
            *(entrant, tag, commit, time, Status.refused if refusal else Status.waiting, refusal),
        )

    def start(self, submission: Submission, time: float) -> bool:
        """Mark it as the one that is running. Return False if it has just been cancelled."""
        with self._transaction() as database:
            database.execute(_REQUEUE)
            changed = database.execute(
                "UPDATE submissions SET status = 'running', starts = starts + 1, started = ?"
                " WHERE id = ? AND attempt = ? AND status = 'waiting'",
                (time, submission.id, submission.attempt),
            )
            return changed.rowcount == 1

    def is_running(self, submission: Submission) -> bool:
        return bool(self._query(f"SELECT 1 FROM submissions {_RUNNING}", *_attempt(submission)))

    def update(
        self, submission: Submission, status: Status, detail: str, grade: object = None
    ) -> None:
        """Record progress or the outcome, unless it has been cancelled or regraded meanwhile."""
        statement = f"UPDATE submissions SET status = ?, detail = ?, grade = ? {_RUNNING}"
        self._query(statement, status, detail, grade and json.dumps(grade), *_attempt(submission))

    def cancel(self, submission: Submission) -> None:
        change = "status = 'cancelled', detail = 'the host cancelled it.'"
        self._query(f"UPDATE submissions SET {change} WHERE id = ?", submission.id)

    def regrade(self, submission: Submission) -> None:
        self._query(f"{_REGRADE} WHERE id = ?", submission.id)


_RUNNING = "WHERE id = ? AND attempt = ? AND status = 'running'"
_REQUEUE = "UPDATE submissions SET status = 'waiting', detail = '' WHERE status = 'running'"
_REGRADE = (
    "UPDATE submissions SET status = 'waiting', detail = '', grade = NULL,"
    " attempt = attempt + 1, starts = 0, started = NULL"
)


def _attempt(submission: Submission) -> tuple[int, int]:
    return submission.id, submission.attempt
