"""A record of the pools that a graded run made and the steps that they took, in all its processes.

A run is audited if its parent folder has `MARKER`. The record is `<run>/audit/`, format 1:

- `events.jsonl` has a line for each distinct pool of a process, and one for each start of the
  trainer, which has the creation time of the checkpoint that it resumed.
- `<process>.steps` has `_SPAN` records: the time of a span's last step, and its number of steps.

Both are written before the game is stepped, so a killed process loses nothing.
"""

import functools
import json
import math
import os
import secrets
import struct
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

FORMAT_VERSION = 1
MARKER, FOLDER = "audit.json", "audit"
_EVENTS = "events.jsonl"
_VARIABLE = "PROCGEN_KIT_AUDIT"  # In the environment, so that an env's subprocesses inherit it.
_SPAN, _SPAN_SECONDS = struct.Struct("<dd"), 0.05


def join(run: Path | None) -> None:
    """Audit the pools that this process makes from now on as those of `run`, if it is graded."""
    if run and (run.parent / MARKER).is_file():
        os.environ[_VARIABLE] = str(run.absolute() / FOLDER)
    else:
        os.environ.pop(_VARIABLE, None)


def start(run: Path, checkpoint_created: float | None) -> None:
    """Join `run` as its trainer, which starts from the checkpoint of that time or from nothing."""
    join(run)
    if _VARIABLE in os.environ:
        _append(run / FOLDER, {"start": time.time(), "resumes": checkpoint_created})


def writer() -> "AuditWriter | None":
    """Return this process's writer, or None if it is not audited."""
    folder = os.environ.get(_VARIABLE)
    return _writer(Path(folder), os.getpid()) if folder else None


@functools.cache
def _writer(folder: Path, pid: int) -> "AuditWriter":
    return AuditWriter(folder, f"{pid}-{secrets.token_hex(4)}")


class AuditWriter:
    """Writes one process's part of an audit, at the cost of one system call per vector step."""

    def __init__(self, folder: Path, name: str) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._file = os.open(folder / f"{name}.steps", os.O_WRONLY | os.O_CREAT, 0o666)
        self._pools: set[str] = set()
        self._offset, self._steps, self._span_ends = -_SPAN.size, 0, -math.inf

    def note_pool(self, task: str, settings: Mapping[str, Any]) -> None:
        if (key := f"{task} {settings}") not in self._pools:
            self._pools.add(key)
            _append(self._folder, {"task": task, "settings": dict(settings)})

    def add(self, steps: int) -> None:
        if (now := time.time()) >= self._span_ends:
            self._offset += _SPAN.size
            self._steps, self._span_ends = 0, now + _SPAN_SECONDS
        self._steps += steps
        os.pwrite(self._file, _SPAN.pack(now, self._steps), self._offset)


def _append(folder: Path, event: dict[str, Any]) -> None:
    folder.mkdir(exist_ok=True)
    line = json.dumps(event, default=lambda value: np.asarray(value).tolist())
    with (folder / _EVENTS).open("ab", buffering=0) as stream:
        stream.write(f"\n{line}".encode())  # The newline ends any line that a crash cut short.
        os.fsync(stream.fileno())


@dataclass(frozen=True)
class Audit:
    """What was recorded of one run. Times are in seconds since 1970."""

    pools: list[tuple[str, dict[str, Any]]]
    """Each pool's task and settings."""
    starts: list[tuple[float, float | None]]
    """When the trainer started, and when the checkpoint that it resumed was created."""
    spans: list[NDArray[np.float64]]
    """For each process, `[span, 2]`: the time and the number of steps."""

    @classmethod
    def read(cls, run: Path) -> "Audit":
        file, events = run / FOLDER / _EVENTS, []
        for line in file.read_bytes().splitlines() if file.exists() else ():
            try:
                events.append(json.loads(line))
            except ValueError:
                continue
        contents = (path.read_bytes() for path in (run / FOLDER).glob("*.steps"))
        return cls(
            [(event["task"], event["settings"]) for event in events if "task" in event],
            [(event["start"], event["resumes"]) for event in events if "start" in event],
            [np.array(list(_SPAN.iter_unpack(data))).reshape(-1, 2) for data in contents],
        )

    @property
    def total_steps(self) -> int:
        return int(sum(spans[:, 1].sum() for spans in self.spans))

    def steps_behind(self, checkpoint_created: float) -> list[int]:
        """Return the steps that led to a checkpoint, for each process that took any.

        Those that a resume discarded, by going back to an earlier checkpoint, are left out.
        """
        totals = []
        for times, steps in (spans.T for spans in self.spans):
            counts = times <= checkpoint_created
            for start, resumed in self.starts:
                if start <= checkpoint_created:
                    counts &= (times <= (resumed or 0)) | (times >= start)
            totals.append(int(steps[counts].sum()))
        return [total for total in totals if total]
