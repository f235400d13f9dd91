"""Atomic writes, and locks on folders."""

import fcntl
import os
from contextlib import ExitStack
from pathlib import Path


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_text(file: Path, text: str) -> None:
    """Write `file` so that a crash leaves either the old text or the new."""
    draft = file.with_name(f".{file.name}.partial")
    try:
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def try_lock(folder: Path, stack: ExitStack, *, shared: bool = False) -> bool:
    """Lock `folder` until `stack` closes or the process ends. Return False if it is taken."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:  # Some network file systems have no locks.
        os.close(descriptor)
        return not isinstance(error, BlockingIOError)
    stack.callback(os.close, descriptor)
    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A forked child shares the descriptor.
    return True
