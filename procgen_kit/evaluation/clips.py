"""Short videos of a checkpoint's policy, for MLflow and for reports."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from procgen_kit.errors import InputError, RunError, describe
from procgen_kit.subprocesses import end_with_parent, module_command

CLIP = "clip.mp4"
_SECONDS_OF_PLAY = 15
_SECONDS_TO_START, _SECONDS_EACH = 60, 20


def record_clips(
    workspace: Path, jobs: Sequence[tuple[Path, Path]], cwd: Path | None = None
) -> dict[Path, str]:
    """Record each `(checkpoint, file)`, and return the cause for each file that was not written.

    Recording runs in a subprocess, since rendering may crash or hang.
    """
    failures: dict[Path, str] = {}
    while jobs:
        causes = _record_in_subprocess(workspace, jobs, cwd)
        failures |= {file: cause for (_, file), cause in zip(jobs, causes, strict=False) if cause}
        jobs = jobs[len(causes) :]
    return failures


def _record_in_subprocess(
    workspace: Path, jobs: Sequence[tuple[Path, Path]], cwd: Path | None
) -> list[str]:
    """Return each job's cause of failure, or "", up to the first job that ends the process."""
    command = [*module_command("procgen_kit.evaluation.clips"), str(workspace)]
    with tempfile.NamedTemporaryFile() as log:
        try:
            status = subprocess.run(
                [*command, log.name, *(str(path) for job in jobs for path in job)],
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_SECONDS_TO_START + _SECONDS_EACH * len(jobs),
                check=False,
            ).returncode
            ending = f"the recording process ended with status {status}."
        except subprocess.TimeoutExpired:
            ending = "recording timed out."
        return [*log.read().decode().splitlines(), ending][: len(jobs)]


def _record(checkpoint: Path, file: Path) -> None:
    from procgen_kit.checkpoints.checkpoint import Checkpoint
    from procgen_kit.environments.vector_env import BudgetSpent
    from procgen_kit.evaluation.rollout import Rollout

    rollout = Rollout.of(Checkpoint.open(checkpoint), {}, episodes=1, seed=0)
    rollout.env._meter.limit = _SECONDS_OF_PLAY * min(rollout.env.frames_per_second, 30)
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".") as draft:
        with contextlib.suppress(BudgetSpent):
            list(rollout.play(Path(draft)))
        shutil.move(next(Path(draft).iterdir()), file)


def _main(workspace: str, log: str, *paths: str) -> None:
    from procgen_kit import cpu
    from procgen_kit.plugins.registry import use_workspace

    end_with_parent()
    cpu.configure(1)
    use_workspace(Path(workspace))
    with open(log, "w", encoding="utf-8", errors="replace") as stream:
        for checkpoint, file in zip(paths[::2], paths[1::2], strict=True):
            cause = ""
            try:
                _record(Path(checkpoint), Path(file))
            except (InputError, RunError) as error:
                cause = str(error).removeprefix(f"{checkpoint}: ").removeprefix("--video-dir: ")
            except Exception as error:
                cause = describe(error)
            print(*cause.split(), file=stream, flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
