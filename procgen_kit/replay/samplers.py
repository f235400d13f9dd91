"""Uniform and prioritised sampling of the indices of a replay buffer."""

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from procgen_kit.replay.storage import Slots

_FANOUT = 32
"""A wide tree has few levels, and each level costs the same few array operations."""


class UniformSampler:
    """Samples uniformly among the open indices. Its attributes are keys in checkpoints."""

    def __init__(self, capacity: int) -> None:
        self.is_open = np.zeros(capacity, bool)
        self.count = 0
        """The number of open indices."""

    def set_open(self, indices: Slots, is_open: NDArray[np.bool_] | bool) -> None:
        """Set whether these distinct indices can be sampled."""
        self.count -= int(np.count_nonzero(self.is_open[indices]))
        self.is_open[indices] = is_open
        self.count += int(np.count_nonzero(self.is_open[indices]))

    def sample(self, count: int, filled: int, generator: np.random.Generator) -> Slots:
        """Sample `count` open indices below `filled`, with replacement."""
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


class PrioritizedSampler(UniformSampler):
    """Stratified sampling by priority to the power `alpha` (Schaul et al., 2016), on a sum tree."""

    def __init__(self, capacity: int, alpha: float) -> None:
        super().__init__(capacity)
        self._alpha, self._largest = alpha, 1.0
        self._chosen = np.ones(0)
        self._levels = [np.zeros(-(-capacity // _FANOUT) * _FANOUT)]
        while len(self._levels[-1]) > _FANOUT:
            self._levels.append(np.zeros(-(-len(self._levels[-1]) // _FANOUT**2) * _FANOUT))

    def set_open(self, indices: Slots, is_open: NDArray[np.bool_] | bool) -> None:
        """Give an index that opens the largest priority so far, so that it is soon replayed."""
        super().set_open(indices, is_open)
        self._set(indices, self._largest)

    def set_priorities(self, indices: Slots, priorities: Any) -> None:
        masses = (np.abs(priorities).astype(float) + 1e-6) ** self._alpha
        if np.isfinite(masses).all():  # Otherwise the loss is not either, which ends the run.
            self._largest = max(self._largest, float(masses.max()))
            self._set(indices, masses)

    def sample(self, count: int, filled: int, generator: np.random.Generator) -> Slots:
        rows, nodes = np.arange(count), np.zeros(count, np.int64)
        left = (rows + generator.random(count)) * (self._levels[-1].sum() / count)
        for level in reversed(self._levels):
            masses = level.reshape(-1, _FANOUT)[nodes]
            sums = masses.cumsum(1)
            left = np.minimum(left, sums[:, -1] * (1 - 1e-12))  # Rounding must not overshoot.
            child = (sums > left[:, None]).argmax(1)
            left = np.maximum(left - (sums[rows, child] - masses[rows, child]), 0)
            nodes = nodes * _FANOUT + child
        self._chosen = self._levels[0][nodes]
        return nodes

    def weights(self, beta: float) -> Any:
        """Return the importance weights of the latest sample, scaled so that the largest is 1."""
        return ((self._chosen.min() / self._chosen) ** beta).astype(np.float32)

    def _set(self, indices: Slots, masses: Any) -> None:
        self._levels[0][indices] = masses * self.is_open[indices]
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            indices = indices // _FANOUT
            above[indices] = below.reshape(-1, _FANOUT)[indices].sum(1)  # Summed anew, so no drift.
