"""Choosing places in a replay buffer. A chooser knows nothing of what they hold."""

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from procgen_kit.replay.storage import Slots

_FAN = 32
"""A wide tree has few levels, and each level costs the same few array operations."""


class Uniform:
    def __init__(self, capacity: int) -> None:
        self.is_open = np.zeros(capacity, bool)
        self.count = 0
        """Of the places that can be chosen."""

    def set_open(self, places: Slots, is_open: NDArray[np.bool_] | bool) -> None:
        """`places` holds none twice."""
        self.count -= int(np.count_nonzero(self.is_open[places]))
        self.is_open[places] = is_open
        self.count += int(np.count_nonzero(self.is_open[places]))

    def choose(self, count: int, filled: int, generator: np.random.Generator) -> Slots:
        """Among the first `filled` places, with replacement."""
        if self.count * 256 < filled:
            return np.asarray(generator.choice(np.flatnonzero(self.is_open[:filled]), count))
        while True:
            tried = generator.integers(filled, size=(count + 8) * 3 * filled // (2 * self.count))
            if len(found := tried[self.is_open[tried]]) >= count:
                return found[:count]

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_alpha"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(copy.deepcopy(state))  # Arrays that came through Ray are read-only.


class Prioritized(Uniform):
    """In proportion to priority to the power `alpha` (Schaul et al., 2016), by a tree of sums."""

    def __init__(self, capacity: int, alpha: float) -> None:
        super().__init__(capacity)
        self._alpha, self._largest = alpha, 1.0
        self._chosen = np.ones(0)
        self._levels = [np.zeros(-(-capacity // _FAN) * _FAN)]
        while len(self._levels[-1]) > _FAN:
            self._levels.append(np.zeros(-(-len(self._levels[-1]) // _FAN**2) * _FAN))

    def set_open(self, places: Slots, is_open: NDArray[np.bool_] | bool) -> None:
        """A new place gets the largest priority so far, so that it is soon tried."""
        super().set_open(places, is_open)
        self._set(places, self._largest)

    def set_priorities(self, places: Slots, priorities: Any) -> None:
        masses = (np.abs(priorities).astype(float) + 1e-6) ** self._alpha
        if np.isfinite(masses).all():  # Otherwise the loss is not either, which ends the run.
            self._largest = max(self._largest, float(masses.max()))
            self._set(places, masses)

    def choose(self, count: int, filled: int, generator: np.random.Generator) -> Slots:
        rows, nodes = np.arange(count), np.zeros(count, np.int64)
        left = (rows + generator.random(count)) * (self._levels[-1].sum() / count)
        for level in reversed(self._levels):
            masses = level.reshape(-1, _FAN)[nodes]
            sums = masses.cumsum(1)
            left = np.minimum(left, sums[:, -1] * (1 - 1e-12))  # Rounding must not overshoot.
            child = (sums > left[:, None]).argmax(1)
            left = np.maximum(left - (sums[rows, child] - masses[rows, child]), 0)
            nodes = nodes * _FAN + child
        self._chosen = self._levels[0][nodes]
        return nodes

    def weights(self, beta: float) -> Any:
        """Importance weights for the latest choice, of which the largest is 1."""
        return ((self._chosen.min() / self._chosen) ** beta).astype(np.float32)

    def _set(self, places: Slots, masses: Any) -> None:
        self._levels[0][places] = masses * self.is_open[places]
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            places = places // _FAN
            above[places] = below.reshape(-1, _FAN)[places].sum(1)  # Summed anew, so no drift.
