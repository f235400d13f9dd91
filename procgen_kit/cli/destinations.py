"""Making sure that a command can write its output, before it does the work."""

import os
from pathlib import Path

from procgen_kit.errors import InputError
from procgen_kit.layout import DESCRIPTION, EXPERIMENT, RECORD, RESULTS, SCORE, TABLE

_RUN_FILES = (RECORD, RESULTS, TABLE, EXPERIMENT, SCORE)


def check_file(file: Path, flag: str) -> None:
    """Refuse a folder, a file that a run or a checkpoint stores, and an unwritable place."""
    is_stored = file.name in _RUN_FILES and (file.parent / RECORD).exists()
    if file.exists() and (is_stored or (file.parent / DESCRIPTION).exists()):
        raise InputError(f"{flag}: {file} belongs to a stored run. Choose another name.")
    if file.is_dir():
        raise InputError(f"{flag}: {file} is a folder. Name a file.")
    if not file.exists():
        make_writable(file.parent, flag)
    elif not os.access(file, os.W_OK):
        raise InputError(f"{flag}: cannot write to {file}.")


def make_writable(folder: Path, flag: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{flag}: cannot make the folder {folder}: {error.strerror}.") from None
    if not os.access(folder, os.W_OK):
        raise InputError(f"{flag}: cannot write to {folder}.")
