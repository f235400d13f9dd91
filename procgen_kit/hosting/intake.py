"""Polling the entrants' repositories: taking in new tags, and pushing back each one's status."""

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

from procgen_kit.credentials import redact
from procgen_kit.errors import InputError, RunError
from procgen_kit.hosting.competition import Competition, Settings, Status, Submission
from procgen_kit.hosting.repositories import make_bare
from procgen_kit.hosting.roster import Entrant, is_local
from procgen_kit.hosting.standings import local_time
from procgen_kit.hosting.status_report import status_reports
from procgen_kit.submission.repository import TAG_PREFIX, Repository, parse_references
from procgen_kit.submission.status import FILE, REFERENCE

_SIDE_BY_SIDE, _GIT_SECONDS = 8, 120
_POLLS_APART = 300
"""A tag that is found within this many seconds of the last poll is dated to that poll."""
_TAGS = f"refs/tags/{TAG_PREFIX}*"
_SENT = "refs/status-sent"
_UNATTENDED = {
    "GIT_TERMINAL_PROMPT": "0",
    **{f"GIT_{who}_NAME": "procgen-kit" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "host@localhost" for who in ("AUTHOR", "COMMITTER")},
}


def poll(competition: Competition) -> None:
    """Visit every repository. One that fails is noted, and holds up no other."""
    links = [_Link(competition, entrant) for entrant in competition.entrants()]
    with ThreadPoolExecutor(_SIDE_BY_SIDE) as threads:
        list(threads.map(_Link.take_in, links))
        reports = status_reports(competition)
        list(threads.map(lambda link: link.send(reports.get(link.entrant.id)), links))


def refusal(
    settings: Settings, earlier: Sequence[Submission], tag: str, commit: str, received: float
) -> str:
    """Return why a new tag is not graded, given the entrant's earlier ones, or "" if it is."""
    accepted = [each for each in earlier if each.status != Status.refused]
    if first := next((each for each in accepted if each.tag == tag), None):
        return (
            f"the tag was moved, and its first commit, {first.commit[:10]}, stands. Use a new tag."
        )
    if same := next((each for each in accepted if each.commit == commit), None):
        return f"this commit was already submitted as {same.tag}."
    if settings.deadline is not None and received > settings.deadline:
        return f"it came after the deadline, {local_time(settings.deadline)}."
    day = date.fromtimestamp(received)
    used = sum(date.fromtimestamp(each.received) == day for each in accepted)
    if 0 < settings.daily_quota <= used:
        return f"the quota of {settings.daily_quota} a day was used up. Send a new commit tomorrow."
    return ""


class _Link:
    """One poll of one entrant's repository."""

    def __init__(self, competition: Competition, entrant: Entrant) -> None:
        self._competition, self.entrant = competition, entrant
        self._url = competition.url(entrant)
        self._mirror = Repository(competition.mirror(entrant.id), _UNATTENDED, _GIT_SECONDS)
        self._references: dict[str, str] | None = None

    def take_in(self) -> None:
        try:
            self._check_owner()
            mirror = make_bare(self._mirror.root).root
            for stale in (*mirror.glob("*.lock"), *mirror.glob("refs/**/*.lock")):
                stale.unlink()  # Left by a power cut, since only the worker writes here.
            began = time.time()
            listing = self._mirror.output("ls-remote", "--", self._url, _TAGS, REFERENCE)
            self._receive(references := parse_references(listing), began)
            self._competition.note_poll(self.entrant.id, began)
            self._references = references
        except (InputError, RunError, OSError) as error:
            self._note(f"cannot be read: {error}")

    def send(self, report: str | None) -> None:
        """Push the status, unless the repository has it already."""
        if self._references is None or report is None:
            return
        try:
            sent = self._mirror.git("log", "-1", "--format=%H%n%B", _SENT, "--").stdout
            blob = self._mirror.output("hash-object", "-w", "--stdin", stdin=report)
            if sent.split() != [self._references.get(REFERENCE), blob]:
                tree = self._mirror.output("mktree", stdin=f"100644 blob {blob}\t{FILE}\n")
                commit = self._mirror.output("commit-tree", "--no-gpg-sign", "-m", blob, tree)
                self._mirror.output(
                    "push", "--no-verify", "--", self._url, f"+{commit}:{REFERENCE}"
                )
                self._mirror.output("update-ref", _SENT, commit)
        except (InputError, RunError) as error:
            self._note(f"is read, but its status cannot be pushed to it: {error}")
        else:
            self._competition.note_problem(self.entrant.id, None)

    def _note(self, problem: str) -> None:
        text = " ".join(redact(f"{self._url} {problem}").split())
        self._competition.note_problem(self.entrant.id, text[:1000])

    def _check_owner(self) -> None:
        if not is_local(self._url):
            return
        if not Path(self._url).exists():
            raise InputError("there is no such folder.")
        if Path(self._url).stat().st_uid != self._competition.private.stat().st_uid:
            raise InputError(
                "it belongs to another user, whose git hooks would run as you. Give an ssh:// URL"
                " for it, or leave the cell empty and give the entrant's SSH key."
            )

    def _receive(self, references: dict[str, str], now: float) -> None:
        competition, own = self._competition, self.entrant.id
        known = {(each.tag, each.commit) for each in competition.submissions(own)}
        new = []
        for reference, tagged in references.items():
            tag, commit = reference.removeprefix("refs/tags/"), references.get(f"{reference}^{{}}")
            is_tag = tag.startswith(TAG_PREFIX) and not tag.endswith("^{}")
            if is_tag and (tag, commit or tagged) not in known:
                new.append((self._pushed_at(reference, tagged, now), tag, commit or tagged))
        if not new:
            return
        fetch = ["fetch", "--no-tags", "--prune", "--no-recurse-submodules", "--no-auto-gc"]
        self._mirror.output(*fetch, "--", self._url, f"+{_TAGS}:{_TAGS}")
        settings = competition.settings()
        for received, tag, commit in sorted(new):
            kind = self._mirror.git("cat-file", "-t", commit).stdout.strip()
            if not kind:  # The tag has changed since it was listed. The next poll takes it.
                continue
            self._mirror.output("update-ref", f"refs/received/{commit}", commit)
            cause = refusal(settings, competition.submissions(own), tag, commit, received)
            cause = cause if kind == "commit" else f"it tags a {kind}, not a commit."
            competition.receive(own, tag, commit, received, cause)

    def _pushed_at(self, reference: str, tagged: str, now: float) -> float:
        """Return when a tag arrived, by the host's clock. The dates in git are the entrant's."""
        if is_local(self._url):
            with contextlib.suppress(OSError, ValueError):
                file = Path(self._url, reference)
                if not file.is_symlink() and file.read_text().strip() == tagged:
                    return min(now, file.stat().st_ctime)  # Unlike mtime, no call can set it.
        last = self._competition.last_polled(self.entrant.id)
        return last if last and now - last < _POLLS_APART else now
