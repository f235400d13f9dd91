"""A submitted commit as the evaluator would have it: checked out clean, and run by its run.sh."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from procgen_kit.errors import InputError, RunError, suggest
from procgen_kit.plugins.registry import use_workspace
from procgen_kit.submission.checks import FILE_BYTES
from procgen_kit.submission.repository import TAG_PREFIX, Repository
from procgen_kit.subprocesses import end_with_parent

_SECONDS_TO_SOURCE = 60


@dataclass(frozen=True)
class Checkout:
    root: Path
    commit: str
    experiment: Path

    def train(self, arguments: Sequence[str], seconds: float, variables: dict[str, str]) -> int:
        """Run `run.sh --train`, pass signals on so that it saves, and return its exit status."""
        command = ["bash", "./run.sh", "--train", *arguments]
        with subprocess.Popen(
            command,
            cwd=self.root,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            preexec_fn=end_with_parent,
        ) as process:
            received: list[int] = []

            def pass_on(number: int, _: object) -> None:
                received.append(number)
                process.send_signal(number)

            before = {
                each: signal.signal(each, pass_on) for each in (signal.SIGINT, signal.SIGTERM)
            }
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                process.kill()
                raise RunError(f"run.sh was still running after {seconds:,.0f} s.") from None
            finally:
                for number, handler in before.items():
                    signal.signal(number, handler)
        return 128 + received[0] if received else status if 0 <= status <= 2 else 1


@contextlib.contextmanager
def checked_out(repository: Path, tag: str, warn: Callable[[str], None]) -> Iterator[Checkout]:
    """Check a tag out as this process's workspace and working folder, with run.sh's variables."""
    source = Repository(repository)
    if source.git("rev-parse", "--git-dir").returncode:
        raise InputError(f"--tag: {repository} is not in a git repository.")
    tag, tags = TAG_PREFIX + tag.removeprefix(TAG_PREFIX), source.submissions()
    if tag not in tags:
        raise InputError(f"--tag: there is no tag '{tag}' in {repository}.{suggest(tag, tags)}")
    git_folder = source.output("rev-parse", "--path-format=absolute", "--git-common-dir")
    with tempfile.TemporaryDirectory(prefix="submission-") as folder, contextlib.chdir(folder):
        root = Path(folder).resolve()
        Repository(root).output("clone", "--quiet", "--shared", "--no-checkout", git_folder, ".")
        Repository(root).output("checkout", "--quiet", "--detach", tags[tag])
        for link in Repository(root).outward_links():
            warn(f"{link.relative_to(root)} links out of the commit, so it is removed.")
            link.unlink()
        for file in Repository(root).files():
            if file.stat().st_size > FILE_BYTES:
                warn(f"{file.relative_to(root)} is over 30 MB, so the rules remove it.")
                file.unlink()
        experiment = root / _source_run_sh(root, tag)
        use_workspace(root)
        yield Checkout(root, tags[tag], experiment)


def _source_run_sh(root: Path, tag: str) -> str:
    if not (root / "run.sh").is_file():
        raise InputError(f"{tag} has no run.sh.")
    for name in ("EXPERIMENT", "CHECKPOINT"):  # The submission's choice, not this shell's.
        os.environ.pop(name, None)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    os.environ.update(AICROWD_IS_GRADING="1", PYTHON=sys.executable, PATH=path)
    try:
        # The trap still speaks if the script ends by `exit`, as the 2020 kit's does.
        script = "trap 'export EXPERIMENT; env -0 >&3' EXIT; exec 3>&1 >&2; source ./run.sh"
        listing = subprocess.run(
            ["bash", "-c", script],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            timeout=_SECONDS_TO_SOURCE,
            check=False,
        ).stdout
    except subprocess.TimeoutExpired:
        raise InputError(f"{tag}: run.sh should only set variables when it is sourced.") from None
    for name, _, value in (os.fsdecode(pair).partition("=") for pair in listing.split(b"\0")[:-1]):
        os.environ[name] = value
    name = os.environ.get("EXPERIMENT", "")
    if not (root / name).is_file() or not (root / name).resolve().is_relative_to(root):
        raise InputError(f"{tag}: run.sh's EXPERIMENT is '{name}', which is not a committed file.")
    return name
