"""Polling and grading. One worker runs per competition, and grades one submission at a time."""

import contextlib
import fcntl
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from procgen_kit.errors import InputError, RunError, describe, report
from procgen_kit.grading import bubblewrap
from procgen_kit.grading.checkout import checked_out
from procgen_kit.grading.commit_grade import NOT_TRAINED, CommitGrade
from procgen_kit.grading.limits import Limits
from procgen_kit.grading.rules import Rules
from procgen_kit.grading.sandbox import Cancelled, Sandbox, printable, remove
from procgen_kit.hosting.competition import Competition, Status, Submission
from procgen_kit.hosting.intake import poll
from procgen_kit.hosting.publishing import publish
from procgen_kit.submission.repository import Repository

_LOG_BYTES = 2_000_000
_IDLE_SECONDS = 1


class Worker:
    """`tell` receives a line for each event. Repositories are polled every `interval` seconds."""

    def __init__(
        self, competition: Competition, tell: Callable[[str], None], interval: float = 30
    ) -> None:
        self._competition, self._tell, self._interval = competition, tell, interval
        self._polling = threading.Lock()
        self._problems: dict[str, str] = {}
        self._published: object = None

    def run(self, forever: bool) -> None:
        """Grade what is waiting. With `forever`, then wait for more."""
        if self._competition.settings().is_confined:
            bubblewrap.require()
            bubblewrap.check_hidden(self._competition.root)
        with self._competition.worker_lock().open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another process is grading {self._competition.root}.") from None
            self._exchange()
            with self._polling_meanwhile():
                while (queue := self._competition.queue()) or forever:
                    if not queue:
                        time.sleep(_IDLE_SECONDS)
                    elif self._competition.start(queue[0], time.time()):
                        self._grade(queue[0])
                        self._exchange()

    @contextlib.contextmanager
    def _polling_meanwhile(self) -> Iterator[None]:
        """A grade takes hours, and a tag's time of arrival must not wait for it."""
        stop = threading.Event()

        def keep_polling() -> None:
            while not stop.wait(self._interval):
                try:
                    self._exchange()
                except Exception as error:  # Such as a full disk. The next poll may succeed.
                    self._tell(f"Polling failed: {describe(error)}")

        (thread := threading.Thread(target=keep_polling, daemon=True)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _exchange(self) -> None:
        competition = self._competition
        with self._polling:
            poll(competition)
            problems = competition.problems()
            for name, problem in problems.items() - self._problems.items():
                self._tell(f"{name}: {problem}")
            self._problems = problems
            state = [(each.key, each.status) for each in competition.submissions()]
            if state != self._published:
                publish(competition)
                self._published = state

    def _grade(self, submission: Submission) -> None:
        competition, title = self._competition, f"{submission.entrant} {submission.tag}"
        settings, folder = competition.settings(), competition.run_folder(submission)
        rules, limits = Rules.from_flags(**settings.rules), Limits(**settings.limits)
        for earlier in set(folder.parent.glob(f"{submission.id}-*")) - {folder}:
            remove(earlier)
        log = _Log(competition.log_file(submission))

        def on_stage(name: str) -> None:
            competition.update(submission, Status.running, name)
            log.write(f"[{name}]\n")
            self._tell(f"{title}: {name}")

        def is_cancelled() -> bool:
            return not competition.is_running(submission)

        def warn(text: str) -> None:
            log.write(printable(f"{text}\n"))

        remove(scratch := competition.private / "scratch")  # A kill leaves a checkout behind.
        scratch.mkdir(exist_ok=True)
        mirror, grade = Repository(competition.mirror(submission.entrant), timeout=120), None
        try:
            with checked_out(mirror, submission.commit, limits, warn, scratch) as root:
                sandbox = Sandbox(root, limits, log.write, settings.is_confined, is_cancelled)
                seed = settings.level_seed
                grading = CommitGrade(
                    sandbox, rules, seed, folder, on_stage, stops_at_a_failure=True
                )
                grade = grading.run()
            errors = [f"{game}: {grade['games'][game]['error']}" for game in grade["failed"]]
            cause = min(errors, key=lambda each: NOT_TRAINED in each, default="")
        except Cancelled:
            self._tell(f"{title}: stopped by the host")
            return
        except (InputError, RunError) as error:
            cause = printable(str(error))
        except Exception as error:  # No submission may end the worker. The host alone sees why.
            self._tell(report(error))
            cause = f"the grader failed ({type(error).__name__}). Ask the host to regrade it."
        if cause:
            log.write(f"Error: {cause}\n")
        competition.update(submission, Status.failed if cause else Status.graded, cause, grade)
        self._tell(f"{title}: " + (f"{grade['score']:.3f}" if grade and not cause else cause))


class _Log:
    """A file that drops its older half when it is full, so that no submission fills the disk."""

    def __init__(self, file: Path) -> None:
        file.parent.mkdir(exist_ok=True)
        self._file = file

    def write(self, text: str) -> None:
        with self._file.open("a", encoding="utf-8", errors="replace") as stream:
            stream.write(text)
            is_full = stream.tell() > _LOG_BYTES
        if is_full:
            self._file.write_bytes(self._file.read_bytes()[-_LOG_BYTES // 2 :])
