"""D4RL's HDF5 layout: one row for each step, with the episodes end to end."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from procgen_kit.datasets.trajectory import Source, Trajectory
from procgen_kit.errors import InputError

_NEEDED = ("observations", "actions", "rewards", "terminals")
_BYTES_AT_ONCE = 32 << 20
_REFERENCE_RETURNS = {  # From infos.py in D4RL 1.1, by the first word of a file's name.
    "ant": (-325.6, 3879.7),
    "halfcheetah": (-280.178953, 12135.0),
    "hopper": (-20.272305, 3234.3),
    "walker2d": (1.629008, 4592.3),
}


def reference_returns(file: Path) -> tuple[float, float] | None:
    name = re.match(r"([a-z0-9]+)[-_](random|medium|expert|mixed|full)", file.name.lower())
    return _REFERENCE_RETURNS.get(name[1]) if name else None


class D4rlFile(Source):
    def __init__(self, file: Path, horizon: int | None) -> None:
        self._file = file
        with h5py.File(file, "r") as data:
            present = [key for key in data if isinstance(data[key], h5py.Dataset)]
            if missing := [key for key in _NEEDED if key not in present]:
                raise InputError(f"is not in D4RL's layout: it lacks {', '.join(missing)}.")
            keys = [key for key in (*_NEEDED, "timeouts", "next_observations") if key in present]
            rows = {key: len(data[key]) for key in keys}
            if len(set(rows.values())) > 1:
                raise InputError(f"is cut short: its arrays differ in length, {rows}.")
            self._has_next, total = "next_observations" in rows, rows["rewards"]
            self._terminals = data["terminals"][()].reshape(total) != 0
            ends = self._terminals.copy()
            if "timeouts" in rows:
                ends |= data["timeouts"][()].reshape(total) != 0
            if self._has_next:
                ends |= _jumps(data["observations"], data["next_observations"])
        ends[-1:] = True
        edges = [0, *(np.flatnonzero(ends) + 1).tolist()]
        if not self._has_next and "timeouts" not in rows:
            edges = _with_time_limit(edges, horizon)
        # Without next_observations, nothing says where the step of a time-out led. It is left out.
        spans = (
            (first, end - (not self._has_next and not self._terminals[end - 1]))
            for first, end in itertools.pairwise(edges)
        )
        self._spans = [(first, end) for first, end in spans if end > first]
        self.count = len(self._spans)

    def read(self, numbers: Sequence[int]) -> Iterator[Trajectory]:
        with h5py.File(self._file, "r", rdcc_nbytes=_BYTES_AT_ONCE) as data:
            seen, actions, rewards = (data[key] for key in _NEEDED[:3])
            for first, end in (self._spans[number] for number in numbers):
                terminated = bool(self._terminals[end - 1])
                if self._has_next:
                    last = data["next_observations"][end - 1]
                else:  # What follows a true end is never looked at.
                    last = seen[end - terminated]
                observations = np.concatenate([seen[first:end], np.asarray(last)[None]])
                earned = rewards[first:end].reshape(end - first)
                yield Trajectory(observations, actions[first:end], earned, terminated)


def _jumps(observations: Any, following: Any) -> NDArray[np.bool_]:
    """Where the next row does not go on from this one, whatever the flags say."""
    jumps = np.zeros(len(observations), bool)
    size = max(1, _BYTES_AT_ONCE // max(1, observations[:1].nbytes))
    for first in range(0, len(jumps) - 1, size):
        after = observations[first + 1 : first + 1 + size]
        rows = slice(first, first + len(after))
        differs = following[rows].astype(np.float32) != after.astype(np.float32)
        jumps[rows] = differs.reshape(len(after), -1).any(1)
    return jumps


def _with_time_limit(edges: list[int], horizon: int | None) -> list[int]:
    if not horizon:
        raise InputError(
            "has neither timeouts nor next_observations, so does not say where episodes were cut"
            " off. Set config.horizon to the time limit under which it was recorded."
        )
    firsts = (range(first, end, horizon) for first, end in itertools.pairwise(edges))
    return [*itertools.chain(*firsts), edges[-1]]
