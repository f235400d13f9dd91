"""Finding the newest sound checkpoint, and dropping old ones."""

import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from procgen_kit.checkpoints.checkpoint import (
    DESCRIPTION,
    FOLDER_NAME,
    POLICY,
    Checkpoint,
    DamagedError,
)
from procgen_kit.errors import InputError

Warn = Callable[[str], None]


def numbered(run_folder: Path) -> list[Path]:
    """One run's checkpoints, newest first."""
    matches = ((FOLDER_NAME.fullmatch(path.name), path) for path in run_folder.iterdir())
    return [path for _, path in sorted((-int(m[1]), path) for m, path in matches if m)]


def sound_checkpoints(run_folder: Path, warn: Warn, *files: str) -> Iterator[Checkpoint]:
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
    """`path` is a checkpoint, a file in one, or a folder above some."""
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
            newest += itertools.islice(sound_checkpoints(Path(folder), warn, POLICY), 1)
        subfolders[:] = [s for s in subfolders if s[0] != "." and not FOLDER_NAME.fullmatch(s)]
    if not newest:
        raise InputError(f"{path}: there is no sound checkpoint in or below this folder.")
    return max(newest, key=lambda checkpoint: checkpoint.description.created)


def prune(run_folder: Path, keep: int, keep_best: bool) -> None:
    doomed = numbered(run_folder)[keep:]
    if doomed and keep_best:
        scores = {
            checkpoint.folder: score
            for checkpoint in sound_checkpoints(run_folder, lambda _: None, POLICY)
            if (score := checkpoint.description.result.get("episode_reward_mean")) is not None
        }
        best = max(scores, key=scores.__getitem__, default=None)
        doomed = [folder for folder in doomed if folder != best]
    for folder in doomed:
        # Renamed first, so that a kill leaves nothing that looks like a checkpoint.
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.partial")))
