"""What a submission may use, and how much of it a running one is using."""

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import psutil

from procgen_kit.errors import InputError

GB = 10**9
_BLOCK, _LEAST_FILE_BYTES = 512, 4096


@dataclass(frozen=True)
class Limits:
    """Each field is the flag `--<field>-limit`. Training's own limit is one of the rules."""

    startup: float = 300
    """Seconds to load the submission. Also how long it may overrun training, or take for a move."""
    rollout: float = 3600
    """Seconds to play one run's episodes."""
    memory: float = round(0.75 * psutil.virtual_memory().total / GB, 1)
    """In GB, for all its processes together."""
    disk: float = 10
    """In GB, for its checkout, its temporary files and one game's output together."""
    process: int = 4096
    """Processes and threads."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if not 0 < (value := getattr(self, field.name)) < 1e9:
                raise InputError(f"--{field.name}-limit: should be above 0, but is {value:g}.")

    def breach_by(self, processes: Sequence[psutil.Process]) -> str | None:
        """Return the limit on processes or memory that these processes pass, if any."""
        threads = resident = proportional = 0
        for process in processes:
            with contextlib.suppress(psutil.Error):
                threads += process.num_threads()
                resident += process.memory_info().rss
        if threads > self.process:
            return f"it passed the limit of {self.process:,} processes and threads."
        if resident <= self.memory * GB:
            return None
        for process in processes:  # Slower, but counts shared pages once.
            with contextlib.suppress(psutil.NoSuchProcess):
                try:
                    memory = process.memory_full_info()  # Only Linux has `pss`.
                    proportional += getattr(memory, "pss", memory.uss)
                except psutil.AccessDenied:
                    proportional += process.memory_info().rss
        if proportional > self.memory * GB:
            return f"it passed the memory limit of {self.memory:g} GB."
        return None

    def disk_breach(
        self, folders: Sequence[Path], processes: Sequence[psutil.Process]
    ) -> str | None:
        """Return the breach, if these folders and the processes' deleted files are too large."""
        try:
            files = [each for folder in folders for each in _files_below(folder)]
        except OSError as error:
            return f"it made a folder that cannot be measured ({error.strerror})."
        files += _deleted_open_files(processes)
        sizes = {(f.st_dev, f.st_ino): max(f.st_blocks * _BLOCK, _LEAST_FILE_BYTES) for f in files}
        if sum(sizes.values()) > self.disk * GB:
            return f"it passed the disk limit of {self.disk:g} GB."
        return None


def _files_below(folder: Path) -> Iterator[os.stat_result]:
    waiting = [str(folder)]
    while waiting:
        gone = contextlib.suppress(FileNotFoundError, NotADirectoryError)
        with gone, os.scandir(waiting.pop()) as entries:
            for entry in entries:
                with gone:
                    yield (facts := entry.stat(follow_symlinks=False))
                    if stat.S_ISDIR(facts.st_mode):
                        waiting.append(entry.path)


def _deleted_open_files(processes: Sequence[psutil.Process]) -> Iterator[os.stat_result]:
    for process in processes:
        with contextlib.suppress(OSError):
            for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    facts = descriptor.stat()
                    is_deleted = stat.S_ISREG(facts.st_mode) and not facts.st_nlink
                    # Shared memory, such as Ray's object store, is charged as memory.
                    if is_deleted and not os.readlink(descriptor).startswith("/dev/shm/"):
                        yield facts
