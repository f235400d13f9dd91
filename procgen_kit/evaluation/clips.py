"""A few seconds of a run's newest policy at play, for MLflow and for reports."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from procgen_kit.subprocesses import end_with_parent, module_command

CLIP = "clip.mp4"
_SECONDS_OF_PLAY = 15
_SECONDS_TO_START, _SECONDS_EACH = 60, 20


def film_clips(workspace: Path, jobs: Sequence[tuple[Path, Path]], cwd: Path | None = None) -> None:
    """Film each checkpoint into its file. One whose env cannot draw is left without a file.

    This happens in a process of its own, since drawing may crash or hang.
    """
    paths = [str(path) for job in jobs for path in job]
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(
            [*module_command("procgen_kit.evaluation.clips"), str(workspace), *paths],
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS_TO_START + _SECONDS_EACH * len(jobs),
            check=False,
        )


def _film(checkpoint: Path, file: Path) -> None:
    from procgen_kit.checkpoints.checkpoint import Checkpoint
    from procgen_kit.environments.vector_env import BudgetSpent
    from procgen_kit.evaluation.rollout import Rollout

    rollout = Rollout.of(Checkpoint.open(checkpoint), {}, episodes=1, seed=0)
    rollout.env._meter.limit = _SECONDS_OF_PLAY * min(rollout.env.frames_per_second, 30)
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".") as draft:
        with contextlib.suppress(BudgetSpent):
            list(rollout.play(Path(draft)))
        shutil.move(next(Path(draft).iterdir()), file)


def _main(workspace: str, *paths: str) -> None:
    from procgen_kit import cpu
    from procgen_kit.plugins.registry import use_workspace

    end_with_parent()
    cpu.configure(1)
    use_workspace(Path(workspace))
    for checkpoint, file in zip(paths[::2], paths[1::2], strict=True):
        with contextlib.suppress(Exception):
            _film(Path(checkpoint), Path(file))


if __name__ == "__main__":
    _main(*sys.argv[1:])
