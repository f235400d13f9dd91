"""A replay buffer: a storage, a sampler, and the reading of transitions and sequences."""

from typing import Any

import numpy as np
import torch

from procgen_kit.learning.batch import Batch
from procgen_kit.learning.schedules import value_at
from procgen_kit.replay.config import HindsightOptions, ReplayOptions
from procgen_kit.replay.samplers import PrioritizedSampler, UniformSampler
from procgen_kit.replay.storage import Slots, Storage
from procgen_kit.trees import Tree, put, take, to_arrays


class Replay:
    """`draw` picks slots, and `transitions`, `sequences` or `episodes` reads them as arrays."""

    def __init__(
        self, options: ReplayOptions, frames: int = 1, stride: int | None = 1, history: int = 0
    ) -> None:
        """Every `stride`th step of an episode can be drawn, or with None only its first.

        It is drawn only while the `history` steps before it are still stored.
        """
        self._options, self._stride, self._history = options, stride or 2**31 - 1, history
        self._frames = frames
        self._empty(options.capacity)
        self._generator = np.random.default_rng(int(torch.randint(2**62, ())))

    def _empty(self, capacity: int) -> None:
        options = self._options
        self._storage = Storage(capacity, self._frames)
        self._sampler = (
            UniformSampler(capacity)
            if options.type == "uniform"
            else PrioritizedSampler(capacity, options.alpha)
        )
        self._uses = np.zeros(capacity if options.max_reuse else 0, np.int32)
        self.added = 0

    def __len__(self) -> int:
        """How many slots can be drawn."""
        return self._sampler.count

    def add(self, batch: Batch, lookahead: int = 1) -> Slots:
        """Store the batch, and return the slots of its steps, `[time, env]`.

        A step can be drawn once `lookahead` steps from it on are stored, or its episode is over.
        """
        storage = self._storage
        before = storage.written
        slots = storage.add(batch)
        waited = self._tails(slots[0][slots[0] < before], lookahead)
        touched = np.concatenate([waited, np.arange(before, storage.written)])
        places = touched % storage.capacity
        is_open = storage.has_step[places] & (storage.position[places] % self._stride == 0)
        if lookahead > 1:
            goes_on = ~to_arrays(batch.ended[-1])
            is_open &= ~np.isin(touched, self._tails(slots[-1][goes_on], lookahead - 1))
        self._sampler.set_open(places, is_open)
        if len(self._uses):
            self._uses[places] = 0
        self.added += batch.size
        return slots

    def draw(self, count: int) -> Slots | None:
        """Sample `count` slots with replacement, or return None if none can be drawn."""
        storage, sampler = self._storage, self._sampler
        while sampler.count:
            places = sampler.sample(count, min(storage.written, storage.capacity), self._generator)
            slots = storage.slots_at(places)
            if not (is_whole := storage.reaches_back(slots, self._history)).all():
                sampler.set_open(np.unique(places[~is_whole]), False)
                continue
            if most := self._options.max_reuse:
                self._uses[places] += 1
                sampler.set_open(np.unique(places[self._uses[places] >= most]), False)
            return slots
        return None

    def latest(self, count: int) -> Slots:
        """Return those of the newest `count` slots that hold a step, oldest first."""
        storage = self._storage
        slots = np.arange(max(storage.oldest, storage.written - count), storage.written)
        return slots[storage.has_step[slots % storage.capacity] & storage.reaches_back(slots, 0)]

    def set_priorities(self, slots: Slots, priorities: Any) -> None:
        if isinstance(self._sampler, PrioritizedSampler):
            self._sampler.set_priorities(slots % self._storage.capacity, priorities)

    def transitions(self, slots: Slots, n_step: int, gamma: float) -> dict[str, Tree]:
        """`rewards` is the discounted sum over up to `n_step` steps, within the episode.

        `discounts` weighs the value of `next_observations`, and is 0 after a true end.
        """
        storage = self._storage
        places = slots % storage.capacity
        data = take(storage.steps, places)
        discounts = np.where(data.pop("terminated"), np.float32(0), np.float32(gamma))
        ahead, goes_on = storage.following[places], discounts > 0
        for _ in range(n_step - 1):
            places = ahead % storage.capacity
            goes_on &= storage.has_step[places]
            data["rewards"] += (goes_on * discounts * storage.steps["rewards"][places].T).T
            is_alive = ~storage.steps["terminated"][places]
            discounts = np.where(goes_on, discounts * np.float32(gamma) * is_alive, discounts)
            ahead = np.where(goes_on, storage.following[places], ahead)
            goes_on &= is_alive
        seen = {"observations": storage.observe(slots), "next_observations": storage.observe(ahead)}
        return {**data, **seen, "discounts": discounts}

    def relabel(self, slots: Slots, data: Tree, options: HindsightOptions, gamma: float) -> None:
        """In place, gives some transitions a goal achieved later (Andrychowicz et al., 2017).

        A true end has no stored observation, so those transitions keep their own goal.
        """
        storage, generator = self._storage, self._generator
        chain, exists = self._walk(slots, storage.following, options.horizon)
        ahead = exists[:, 1:].sum(1)
        rows = np.flatnonzero((generator.random(len(slots)) < options.share) & (ahead > 0))
        later = chain[rows, 1 + generator.integers(ahead[rows])]
        goals = storage.observations["achieved_goal"][later % storage.capacity]
        for key in ("observations", "next_observations"):
            put(data[key]["desired_goal"], rows, goals)
        gaps = data["next_observations"]["achieved_goal"][rows].astype(float) - goals
        distances = np.sqrt(np.square(gaps).sum(tuple(range(1, gaps.ndim))))
        succeeded = distances <= options.tolerance
        data["rewards"][rows] = np.where(succeeded, options.success_reward, options.failure_reward)
        data["discounts"][rows] = gamma * ~(succeeded & options.success_ends_episode)

    def sequences(self, slots: Slots, length: int, history: int = 0) -> dict[str, Tree]:
        """`[sample, time, ...]`: `history` steps before each slot, and `length` from it on.

        A sequence stays within its episode, and is padded at either end. `has_step` is false for
        padding and for a last observation, and `starts` marks an episode's first step. A recorded
        `state` is `[sample, ...]`, that of the earliest step.
        """
        storage = self._storage
        chain, exists = self._walk(slots, storage.following, length - 1)
        if history:
            earlier, existed = self._walk(slots, storage.previous, history)
            chain = np.concatenate([earlier[:, :0:-1], chain], 1)
            exists = np.concatenate([existed[:, :0:-1], exists], 1)
        places = chain % storage.capacity
        data = {
            k: take(v, places[:, 0] if k == "state" else places) for k, v in storage.steps.items()
        }
        return data | {
            "observations": storage.observe(chain),
            "has_step": exists & storage.has_step[places],
            "starts": exists & (storage.position[places] == 0),
        }

    def episodes(self, slots: Slots) -> dict[str, Tree]:
        """Read `sequences` that run from each slot to the end of its episode."""
        length, at = 1, slots
        while ((ahead := self._storage.following[at % self._storage.capacity]) != at).any():
            length, at = length + 1, ahead
        return self.sequences(slots, length)

    def weights(self, slots: Slots, timesteps: int) -> Any:
        """Return the importance weight of each sample of the latest draw."""
        if not isinstance(self._sampler, PrioritizedSampler):
            return np.ones(len(slots), np.float32)
        return self._sampler.weights(value_at(self._options.beta, timesteps))

    def _tails(self, last: Slots, length: int) -> Slots:
        """Return the stored slots among the `length` that end at each of `last`, in its episode."""
        if length == 1:
            return last
        chain, exists = self._walk(last, self._storage.previous, length - 1)
        return chain[np.logical_and.accumulate(exists & (chain >= self._storage.oldest), 1)]

    def _walk(self, slots: Slots, links: Slots, steps: int) -> tuple[Slots, Any]:
        """Follow `links`, and return the slots `[sample, steps + 1]` and which are no padding."""
        chain = np.empty((steps + 1, len(slots)), np.int64)
        chain[0] = slots
        for step in range(steps):
            chain[step + 1] = links[chain[step] % self._storage.capacity]
        return chain.T, np.diff(chain.T, prepend=-1) != 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "type": self._options.type,
            "storage": self._storage.state_dict(),
            "chooser": self._sampler.state_dict(),
            "uses": self._uses,
            "generator": self._generator.bit_generator.state,
            "added": self.added,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._storage.load_state_dict(state["storage"])
        if state["type"] == self._options.type:
            self._sampler.load_state_dict(state["chooser"])
        else:  # A new run has restored this one with other settings.
            self._sampler.set_open(np.flatnonzero(state["chooser"]["is_open"]), True)
        if len(state["uses"]) == len(self._uses):
            self._uses = state["uses"].copy()
        self._generator.bit_generator.state, self.added = state["generator"], state["added"]
