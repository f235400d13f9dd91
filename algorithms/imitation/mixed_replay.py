"""Replay that draws from demonstrations as well as from the agent's own play."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from procgen_kit.api import Demonstrations, Replay, ReplayOptions, Slots, Tree, tree_map


class MixedReplay(Replay):
    """Each sample is a demonstration with the chance `ratio`, and says so in `is_demonstration`.

    Demonstrations have a buffer and priorities of their own, so play never evicts them. Their slots
    come first in a draw, and are negative.
    """

    def __init__(
        self, demonstrations: Demonstrations, ratio: float, options: ReplayOptions, *layout: int
    ) -> None:
        """`layout` is the rest of `Replay`'s arguments."""
        super().__init__(options, *layout)
        self.demonstrations, self.ratio = demonstrations, ratio

    def draw(self, count: int) -> Slots | None:
        demos = int((torch.rand(count) < self.ratio).sum())
        own = super().draw(count - demos) if demos < count else np.zeros(0, np.int64)
        if own is None or not demos:
            return own
        return np.concatenate([self.draw_demonstrations(demos), own])

    def draw_demonstrations(self, count: int) -> Slots:
        return ~self.demonstrations.draw(count)

    def transitions(self, slots: Slots, n_step: int, gamma: float) -> dict[str, Tree]:
        return self.gathered(slots, lambda part, at: part.transitions(at, n_step, gamma))

    def sequences(self, slots: Slots, length: int, history: int = 0) -> dict[str, Tree]:
        return self.gathered(slots, lambda part, at: part.sequences(at, length, history))

    def weights(self, slots: Slots, timesteps: int) -> Any:
        return np.concatenate([part.weights(at, timesteps) for part, at, _ in self.parts(slots)])

    def set_priorities(self, slots: Slots, priorities: Any) -> None:
        for part, at, rows in self.parts(slots):
            part.set_priorities(at, priorities[rows])

    def parts(self, slots: Slots) -> list[tuple[Any, Slots, Any]]:
        """Return each buffer that holds some of `slots`, with its own slots and their mask."""
        is_demo = slots < 0
        both = (self.demonstrations, ~slots[is_demo], is_demo), (super(), slots[~is_demo], ~is_demo)
        return [part for part in both if len(part[1])]

    def gathered(self, slots: Slots, read: Callable[[Any, Slots], Tree]) -> dict[str, Tree]:
        parts = [read(part, at) for part, at, _ in self.parts(slots)]
        data: dict[str, Tree] = parts[-1]
        if len(parts) > 1:
            count = len(parts[0]["rewards"])
            for key, own in data.items():  # What the policy recorded, a demonstration has as zeros.
                blank = tree_map(lambda a: np.zeros((count, *a.shape[1:]), a.dtype), own)
                data[key] = tree_map(_joined, parts[0].get(key, blank), own)
        flags = (slots < 0).reshape(-1, *[1] * (data["rewards"].ndim - 1))
        return data | {"is_demonstration": np.broadcast_to(flags, data["rewards"].shape).copy()}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"demonstrations": self.demonstrations.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.demonstrations.load_state_dict(state["demonstrations"])


def _joined(demos: Any, own: Any) -> Any:
    return np.concatenate([demos.reshape(-1, *own.shape[1:]), own])
