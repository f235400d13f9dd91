"""Finding the newest valid checkpoint and the best one, and pruning the others."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from procgen_kit.checkpoints import pretrained
from procgen_kit.checkpoints.checkpoint import Checkpoint, DamagedError
from procgen_kit.errors import InputError
from procgen_kit.layout import DESCRIPTION, FOLDER_NAME, POLICY, PRETRAINED

Warn = Callable[[str], None]
_BEST = "best_checkpoint_"


def numbered(run_folder: Path) -> list[Path]:
    """One run's checkpoints, newest first."""
    matches = ((FOLDER_NAME.fullmatch(path.name), path) for path in run_folder.iterdir())
    return [path for _, path in sorted((-int(m[1]), path) for m, path in matches if m)]


def valid_checkpoints(run_folder: Path, warn: Warn, *files: str) -> Iterator[Checkpoint]:
    """Those of one run in which `files`, or else all files, verify. Newest first."""
    for folder in numbered(run_folder):
        try:
            checkpoint = Checkpoint.open(folder)
            checkpoint.verify(*files)
        except DamagedError as error:
            warn(f"Skipping a checkpoint: {error}")
        else:
            yield checkpoint


def find_checkpoint(path: Path, warn: Warn) -> Checkpoint:
    """`path` is a checkpoint, a file in one, a folder above some, or `pretrained:GAME`."""
    if str(path).startswith(PRETRAINED):
        path = pretrained.folder_of(str(path).removeprefix(PRETRAINED))
    if path.is_file() and (path.parent / DESCRIPTION).exists():
        path = path.parent
    if not path.is_dir():
        raise InputError(f"{path}: there is no such folder. Train first, or name a checkpoint.")
    if (path / DESCRIPTION).exists() or FOLDER_NAME.fullmatch(path.name):
        return Checkpoint.open(path)
    newest: list[Checkpoint] = []
    for folder, subfolders, files in os.walk(path):
        if DESCRIPTION in files and not FOLDER_NAME.fullmatch(Path(folder).name):
            newest.append(Checkpoint.open(Path(folder)))  # One that was copied out and renamed.
        elif any(map(FOLDER_NAME.fullmatch, subfolders)):
            newest += itertools.islice(valid_checkpoints(Path(folder), warn, POLICY), 1)
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith((".", _BEST)) and not FOLDER_NAME.fullmatch(name)
        ]
    if not newest:
        spare = next(path.rglob(f"{_BEST}*"), None)
        hint = f" You could name {spare}." if spare else ""
        raise InputError(f"{path}: there is no valid checkpoint in or below this folder.{hint}")
    return max(newest, key=lambda checkpoint: checkpoint.description.created)


def best_folder(run_folder: Path, iteration: int) -> Path:
    """Return where the best checkpoint goes if it is that of `iteration`."""
    return run_folder / f"{_BEST}{iteration:06d}"


def best_checkpoint(run_folder: Path) -> Checkpoint | None:
    """Return one run's best checkpoint, if it has a valid one."""
    found = []  # A kill between writing a better one and removing the last leaves two.
    for folder in run_folder.glob(f"{_BEST}*"):
        with contextlib.suppress(DamagedError):
            checkpoint = Checkpoint.open(folder)
            checkpoint.verify(POLICY)
            found.append(checkpoint)
    return max(found, key=lambda checkpoint: checkpoint.description.created, default=None)


def best_of_run(checkpoint: Checkpoint) -> Checkpoint:
    """Return the best checkpoint of the run that `checkpoint` belongs to."""
    if "best" in checkpoint.description.result:
        return checkpoint
    if checkpoint.folder.parent == pretrained.FOLDER:
        raise InputError("a pretrained agent is a last checkpoint. Its run's best is not shipped.")
    if best := best_checkpoint(checkpoint.folder.parent):
        return best
    raise InputError(
        f"{checkpoint.folder.parent} has no best checkpoint. A run gets one once its weights have"
        " been evaluated or have played 10 training episodes, unless keep_best_checkpoint is false."
    )


def prune(run_folder: Path, keep: int) -> None:
    """Delete all of a run's numbered checkpoints but the newest `keep`."""
    for folder in numbered(run_folder)[keep:]:
        delete_checkpoint(folder)


def prune_best(run_folder: Path, keep: Path) -> None:
    """Delete the best checkpoints that `keep` has beaten."""
    for folder in set(run_folder.glob(f"{_BEST}*")) - {keep}:
        delete_checkpoint(folder)


def delete_checkpoint(folder: Path) -> None:
    """Rename it first, so that a kill leaves nothing that looks like a checkpoint."""
    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.partial")))
