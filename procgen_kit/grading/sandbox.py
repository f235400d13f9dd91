"""Running one stage of a submission: confined, watched against its limits, and ended whole."""

import codecs
import contextlib
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, sleep

import psutil

from procgen_kit.grading import bubblewrap
from procgen_kit.grading.limits import Limits
from procgen_kit.subprocesses import end_with_parent

_SECONDS_BETWEEN_LOOKS, _LOOKS_PER_DISK_CHECK = 0.25, 8
_SECONDS_TO_SAVE = 30


class LimitError(Exception):
    """A stage was ended because it passed a limit."""


class Cancelled(BaseException):
    """The host cancelled the grade. Not an Exception, so that it fails no game."""


@dataclass(frozen=True)
class Sandbox:
    """Runs commands in a submission's checkout."""

    checkout: Path
    limits: Limits
    log: Callable[[str], None]
    """Receives all that a command prints."""
    is_confined: bool = True
    is_cancelled: Callable[[], bool] = bool

    @contextlib.contextmanager
    def stage(
        self,
        name: str,
        command: Sequence[str],
        seconds: float,
        writable: Sequence[Path] = (),
        readable: Sequence[Path] = (),
        descriptors: Sequence[int] = (),
    ) -> Iterator["Stage"]:
        """Start `command`. After the block, none of its processes is left.

        Raises LimitError if it passed a limit, in place of any error that this caused in the block.
        """
        scratch = Path(tempfile.mkdtemp(prefix="sandbox-", dir=self.checkout.parent))
        folders = [self.checkout, *writable]
        try:
            process, init = self._start(command, scratch, folders, readable, descriptors)
            stage = Stage(self, process, init, [scratch, *folders], name, seconds)
            try:
                yield stage
            except (KeyboardInterrupt, SystemExit):
                stage.ask_to_save()
                raise
            except Exception:
                stage.end()
                stage.raise_any_breach()
                raise
            finally:
                stage.end()
            stage.raise_any_breach()
        finally:
            remove(scratch)

    def _start(
        self,
        command: Sequence[str],
        scratch: Path,
        writable: Sequence[Path],
        readable: Sequence[Path],
        descriptors: Sequence[int],
    ) -> tuple["subprocess.Popen[bytes]", psutil.Process | None]:
        """Return the process, and the init of its PID namespace, whose end ends all the others."""
        variables = bubblewrap.environment() if self.is_confined else dict(os.environ)
        for name in ("EXPERIMENT", "CHECKPOINT"):  # The submission's choice, not this shell's.
            variables.pop(name, None)
        path = os.pathsep.join([str(Path(sys.executable).parent), variables.get("PATH", "")])
        variables |= {"AICROWD_IS_GRADING": "1", "PYTHON": sys.executable, "PATH": path}
        variables |= {"PYTHONPATH": str(bubblewrap.ENGINE.parent), "PYTHONUNBUFFERED": "1"}
        variables |= {"PROCGEN_KIT_NO_MLFLOW": "1"}
        reading, writing = os.pipe()
        with open(reading, "rb") as info:
            with open(writing, "wb"):
                if self.is_confined:
                    confined = bubblewrap.command(scratch, self.limits, writable, readable)
                    confined += ["--chdir", str(self.checkout), "--info-fd", str(writing)]
                    command = [*confined, *bubblewrap.limited(self.limits), *command]
                process = subprocess.Popen(
                    command,
                    cwd=self.checkout,
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=[*descriptors, *[writing] * self.is_confined],
                    start_new_session=True,
                    preexec_fn=end_with_parent,
                )
            with contextlib.suppress(ValueError, psutil.NoSuchProcess):
                return process, psutil.Process(json.load(info)["child-pid"])
        return process, None


class Stage:
    """A running command, with a thread that copies its output and one that enforces its limits."""

    def __init__(
        self,
        sandbox: Sandbox,
        process: "subprocess.Popen[bytes]",
        init: psutil.Process | None,
        folders: Sequence[Path],
        name: str,
        seconds: float,
    ) -> None:
        self._sandbox, self._process, self._init, self._folders = sandbox, process, init, folders
        self._root = init or psutil.Process(process.pid)
        self._breach: BaseException | None = None
        self._ended = threading.Event()
        self.allow(name, seconds)
        self._copier = threading.Thread(target=self._copy_output, daemon=True)
        self._watchdog = threading.Thread(target=self._watch, daemon=True)
        self._copier.start()
        self._watchdog.start()

    def allow(self, name: str, seconds: float) -> None:
        """Replace the time limit with `seconds` from now."""
        self._overdue = f"its {name} was still running after {seconds:,.0f} s, so it was ended."
        self._deadline = monotonic() + seconds

    def wait(self) -> int:
        """Return the command's exit status."""
        return self._process.wait()

    def ask_to_save(self) -> None:
        """Send SIGTERM to the command, and give it a while to write a checkpoint."""
        with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired):
            for process in self._init.children() if self._init else [self._root]:
                process.terminate()
            self._process.wait(_SECONDS_TO_SAVE)

    def end(self) -> None:
        if self._ended.is_set():
            return
        self._ended.set()
        self._watchdog.join()
        self._kill()
        self._process.wait()
        with contextlib.suppress(psutil.NoSuchProcess):
            while self._init and self._init.is_running() and self._init.status() != "zombie":
                sleep(0.01)
        self._copier.join(5)  # Without confinement, a daemon may still hold the pipe.
        if not self._breach and (text := self._sandbox.limits.disk_breach(self._folders, [])):
            self._breach = LimitError(text)

    def raise_any_breach(self) -> None:
        if self._breach:
            raise self._breach from None

    def _processes(self) -> list[psutil.Process]:
        try:
            return [self._root, *self._root.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def _kill(self) -> None:
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _watch(self) -> None:
        looks = 0
        while not self._ended.wait(_SECONDS_BETWEEN_LOOKS):
            looks += 1
            try:
                self._look(with_disk=looks % _LOOKS_PER_DISK_CHECK == 1)
            except BaseException as error:  # Whatever stops the watch stops the stage.
                self._breach = error
                self._kill()
                return

    def _look(self, with_disk: bool) -> None:
        if self._sandbox.is_cancelled():
            raise Cancelled
        if monotonic() > self._deadline:
            raise LimitError(self._overdue)
        limits, processes = self._sandbox.limits, self._processes()
        if breach := limits.breach_by(processes):
            raise LimitError(breach)
        if with_disk and (breach := limits.disk_breach(self._folders, processes)):
            raise LimitError(breach)

    def _copy_output(self) -> None:
        assert self._process.stdout
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with self._process.stdout as pipe:
            while data := os.read(pipe.fileno(), 1 << 16):
                self._sandbox.log(printable(decoder.decode(data)))


def printable(text: str) -> str:
    """Replace the characters that could command a terminal. Line breaks and tabs stay."""
    return "".join(c if c.isprintable() or c in "\n\t" else " " for c in text)


def tidy(folder: Path) -> None:
    """Leave only plain files and folders, so that the grader may write there and follow no link."""
    waiting = [folder] if folder.is_dir() else []
    while waiting:
        (current := waiting.pop()).chmod(0o700)
        for path in current.iterdir():
            mode = path.lstat().st_mode
            if stat.S_ISDIR(mode):
                waiting.append(path)
            elif stat.S_ISREG(mode):
                path.chmod(mode & 0o777 | 0o600)  # Without set-user-ID.
            else:
                path.unlink()


def remove(folder: Path) -> None:
    """Delete a folder that a submission wrote, whatever permissions it set."""
    with contextlib.suppress(OSError, RecursionError):
        tidy(folder)
        shutil.rmtree(folder)
