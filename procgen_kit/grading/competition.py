"""A bare git repository that grades the tags pushed to it. The tags themselves are the queue."""

import contextlib
import fcntl
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from procgen_kit.checkpoints.files import replace_text
from procgen_kit.errors import InputError
from procgen_kit.grading.games import games
from procgen_kit.submission.checks import SECONDS
from procgen_kit.submission.repository import Repository
from procgen_kit.subprocesses import end_with_parent, module_command

FORMAT_VERSION = 1
HEADINGS = ("Rank", "Tag", "Author", "Commit", "Score", "Status")
_HOOK = Path(__file__).with_name("post-receive")
_FLAGS = "procgen-kit.gradeFlags"
_SECONDS_BESIDE_TRAINING = 3600


class Competition:
    def __init__(self, root: Path) -> None:
        self._repository = Repository(root := root.expanduser().absolute())
        if self._repository.git("rev-parse", "--git-dir").stdout.strip() != ".":
            raise InputError(f"{root} is not a bare git repository. Make one: git init --bare")
        self.folder = root / "competition"

    def install(self, flags: Sequence[str]) -> None:
        hook = self._repository.root / "hooks" / _HOOK.name
        if hook.exists() and b"procgen-kit" not in hook.read_bytes():
            raise InputError(f"{hook} exists, and is not the kit's. Move it away first.")
        if list(flags) != self._flags() and any(self.folder.glob("grades/*.json")):
            raise InputError(
                f"submissions were graded under other rules: {shlex.join(self._flags())}."
                f" To grade them all again, move {self.folder} away first."
            )
        self._repository.output("config", "procgen-kit.python", sys.executable)
        self._repository.output("config", _FLAGS, shlex.join(flags))
        self._repository.output("config", "core.hooksPath", "hooks")  # Over any global setting.
        hook.parent.mkdir(exist_ok=True)
        hook.write_bytes(_HOOK.read_bytes())
        hook.chmod(0o755)

    def _flags(self) -> list[str]:
        return shlex.split(self._repository.git("config", _FLAGS).stdout)

    def grade_waiting(self, tell: Callable[[str], None]) -> None:
        """Grade the waiting tags one at a time, so that each has the whole machine."""
        (self.folder / "grades").mkdir(parents=True, exist_ok=True)
        self.publish()
        with (self.folder / ".grading").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            while entry := next((e for e in self._entries() if e["status"] == "waiting"), None):
                tell(f"Grading {entry['tag']}")
                self._grade(entry["tag"], entry["commit"])
                self.publish()

    def _grade(self, tag: str, commit: str) -> None:
        file = self.folder / "grades" / f"{commit}.json"
        draft, log = file.with_suffix(".partial"), file.with_suffix(".log")
        command = [*module_command("procgen_kit"), "grade", f"--tag={tag}", *self._flags()]
        command += [f"--local-dir={self.folder / 'runs'}", f"--json={draft}"]
        draft.unlink(missing_ok=True)
        with log.open("ab") as stream:
            process = subprocess.Popen(
                command,
                cwd=self._repository.root,
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                preexec_fn=end_with_parent,
                start_new_session=True,
            )
            try:
                process.wait(self._seconds_allowed())
            except subprocess.TimeoutExpired:
                stream.write(b"Error: grading took far longer than the rules allow.\n")
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        grade = json.loads(draft.read_bytes()) if draft.exists() else {"commit": commit}
        draft.unlink(missing_ok=True)
        if grade["commit"] == commit:  # Otherwise the tag was moved just now, and waits again.
            kept = {"format_version": FORMAT_VERSION, "score": None} | grade | {"tag": tag}
            replace_text(file, json.dumps(kept, indent=2) + "\n")

    def _seconds_allowed(self) -> float:
        """Return the time after which a hung grade is killed, so that the queue moves on."""
        pairs = [flag.split("=") for flag in self._flags()]
        names = [pair[0] for pair in pairs]
        runs = (names.count("--games") or len(games())) * max(1, names.count("--seed"))
        limit = next((float(pair[1]) for pair in pairs if pair[0] == "--time-limit"), SECONDS)
        return runs * (limit + _SECONDS_BESIDE_TRAINING)

    def _entries(self) -> list[dict[str, Any]]:
        """Return the submissions, oldest first. A graded one stays even if its tag is deleted."""
        grades = {f.stem: json.loads(f.read_bytes()) for f in self.folder.glob("grades/*.json")}
        tags = {commit: grade["tag"] for commit, grade in grades.items()}
        for tag, commit in self._repository.submissions().items():
            tags.setdefault(commit, tag)
        entries = []
        for commit, tag in tags.items():
            grade = grades.get(commit, {})
            score = grade.get("score")
            author = self._repository.git("log", "-1", "--format=%an", commit).stdout.strip()
            status = "waiting" if not grade else "failed" if score is None else "graded"
            facts = {"tag": tag, "author": author, "commit": commit, "score": score}
            entries.append(facts | {"status": status, "failed_games": grade.get("failed", [])})
        return entries

    def standings(self) -> list[dict[str, Any]]:
        entries = sorted(self._entries(), key=lambda e: (e["score"] is None, -(e["score"] or 0)))
        scores = [entry["score"] for entry in entries]
        return [
            {"rank": None if entry["score"] is None else scores.index(entry["score"]) + 1} | entry
            for entry in entries
        ]

    def publish(self) -> None:
        with (self.folder / ".publishing").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            standings = self.standings()
            board = {"format_version": FORMAT_VERSION, "submissions": standings}
            replace_text(self.folder / "leaderboard.json", json.dumps(board, indent=2) + "\n")
            rows = [HEADINGS, ["---"] * len(HEADINGS), *(map(_markdown, row(e)) for e in standings)]
            lines = ["# Leaderboard", "", *(f"| {' | '.join(cells)} |" for cells in rows)]
            replace_text(self.folder / "leaderboard.md", "\n".join(lines) + "\n")


def row(entry: dict[str, Any]) -> list[Any]:
    failed = entry["failed_games"]
    status = f"failed: {', '.join(failed)}" if failed else entry["status"]
    commit = entry["commit"][:10]
    return [entry["rank"], entry["tag"], entry["author"], commit, entry["score"], status]


def _markdown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    text = "-" if value is None else " ".join(str(value).split())
    return re.sub(r"[\\`*_\[\]<>|&!~$\x00-\x1f]", lambda match: f"&#{ord(match[0])};", text)
