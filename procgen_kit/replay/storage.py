"""A ring of slots, each holding one observation and the step that was taken from it.

Slots are numbered for ever, and slot `n` lives at `n % capacity`. Each links to its neighbours in
its episode, so the next observation and the older frames of a stack are stored only once, and any
number of runners can write in any order. The last observation of a time-out, and the newest of each
env, have a slot but no step.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from procgen_kit.errors import RunError
from procgen_kit.kernels.stacking import gather_stacks
from procgen_kit.learning.batch import Batch
from procgen_kit.trees import Tree, leaves, put, take, to_arrays, tree_map

Slots: TypeAlias = NDArray[np.int64]


class Storage:
    def __init__(self, capacity: int, frames: int = 1) -> None:
        """`frames` is how many are stacked in an observation's channels."""
        self.capacity, self.frames = capacity, frames
        self.written = 0
        self.observations: Tree = None
        self.steps: Tree = None
        """`actions`, `rewards`, `terminated`, and what the policy recorded."""
        self.has_step = np.zeros(capacity, bool)
        self.previous = np.zeros(capacity, np.int64)
        """A slot with nothing before it links to itself."""
        self.following = np.zeros(capacity, np.int64)
        """So does one with nothing after it."""
        self.position = np.zeros(capacity, np.int32)
        """Within its episode."""
        self._newest: dict[int, Slots] = {}

    @property
    def oldest(self) -> int:
        return max(0, self.written - self.capacity)

    def add(self, batch: Batch) -> Slots:
        """Returns the slots that gained a step, `[time, env]`."""
        (time, envs), capacity = batch.terminated.shape, self.capacity
        seen, ended = to_arrays(batch.observations), to_arrays(batch.ended)
        steps = {"actions": batch.actions, "rewards": batch.rewards, **batch.extras}
        steps = to_arrays(steps | {"terminated": batch.terminated})
        cut_off = np.nonzero(to_arrays(batch.truncated))
        if (needed := (time + 1) * envs + len(cut_off[0])) > capacity:
            raise RunError(f"a replay capacity of {capacity:,} cannot hold {needed:,} new steps.")
        if self.frames > 1:
            self._check_stacked(seen, ended)
        seen = self._newest_frame(seen)
        if self.steps is None:
            self.observations, self.steps = self._allocate(seen), self._allocate(steps)

        slots = np.empty((time + 1, envs), np.int64)
        goes_on = self._continued(batch.source, take(seen, 0), needed)
        if goes_on.any():
            slots[0] = self._newest[batch.source]
        if len(fresh := np.flatnonzero(~goes_on)):
            slots[0, fresh] = self._claim(take(seen, (0, fresh)), len(fresh))
        slots[1:] = self._claim(take(seen, slice(1, None)), time, envs)
        at, places = slots[:-1], slots % capacity
        put(self.steps, places[:-1], steps)
        self.has_step[places[:-1]] = True
        self.following[places[:-1]] = np.where(ended, at, slots[1:])
        self.previous[places[1:]] = np.where(ended, slots[1:], at)
        times = np.arange(1, time + 1)[:, None]
        began = np.maximum.accumulate(np.where(ended, times, -self.position[places[0]]))
        self.position[places[1:]] = times - began

        self._newest[batch.source] = slots[-1]
        if len(cut_off[0]):
            last_seen = self._newest_frame(to_arrays(batch.timeout_observations))
            last, before = self._claim(last_seen, len(cut_off[0])), at[cut_off]
            self.following[before % capacity], self.previous[last % capacity] = last, before
            self.position[last % capacity] = self.position[before % capacity] + 1
        return at

    def observe(self, slots: Slots) -> Tree:
        if self.frames == 1:
            return take(self.observations, slots % self.capacity)
        places = np.empty((*slots.shape, self.frames), np.int64)
        for frame in reversed(range(self.frames)):
            places[..., frame] = slots % self.capacity
            slots = self.previous[places[..., frame]]
        return gather_stacks(self.observations, places)

    def reaches_back(self, slots: Slots, steps: int) -> NDArray[np.bool_]:
        """Whether each slot still has its `steps` predecessors, and their older frames."""
        is_whole = slots >= self.oldest
        for _ in range(steps + self.frames - 1 if self.oldest else 0):
            slots = self.previous[slots % self.capacity]
            is_whole &= slots >= self.oldest
        return is_whole

    def slots_at(self, places: Slots) -> Slots:
        return self.written - 1 - (self.written - 1 - places) % self.capacity

    def _allocate(self, columns: Tree) -> Tree:
        # Zeroed pages take no memory until they are written.
        return tree_map(lambda a: np.zeros((self.capacity, *a.shape[2:]), a.dtype), columns)

    def _claim(self, observations: Tree, *shape: int) -> Slots:
        slots = np.arange(self.written, self.written + np.prod(shape)).reshape(shape)
        self.written += slots.size
        places = slots % self.capacity
        put(self.observations, places, observations)
        self.previous[places] = self.following[places] = slots
        self.has_step[places] = self.position[places] = 0
        return slots

    def _continued(self, source: int, first: Tree, needed: int) -> NDArray[np.bool_]:
        """Which envs go on from their newest slot. Those of a replaced runner do not."""
        newest, envs = self._newest.get(source), len(leaves(first)[0])
        if newest is None or len(newest) != envs:
            return np.zeros(envs, bool)
        goes_on = newest >= self.written + needed - self.capacity
        for kept, seen in zip(leaves(self.observations), leaves(first), strict=True):
            goes_on &= (kept[newest % self.capacity] == seen).reshape(envs, -1).all(1)
        return goes_on

    def _newest_frame(self, observations: Tree) -> Tree:
        if self.frames == 1:
            return observations
        # A pixel is copied as one value, which is twice as fast as by its channels.
        pixel = np.dtype((np.void, observations.shape[-1] // self.frames * observations.itemsize))
        newest = np.ascontiguousarray(observations).view(pixel)[..., -1:]
        return np.ascontiguousarray(newest).view(observations.dtype)

    def _check_stacked(self, seen: Any, ended: Any) -> None:
        channels = seen.shape[-1] // self.frames
        earlier = seen[1, 0, ..., channels:] if ended[0, 0] else seen[0, 0, ..., channels:]
        if not np.array_equal(earlier, seen[1, 0, ..., :-channels]):
            raise RunError(
                "the env's space is a FrameStackSpace, but its observations are not the latest"
                " frames. A wrapper that alters them should set a plain Box as its space."
            )

    def state_dict(self) -> dict[str, Any]:
        """Only the part that is in use."""
        names = ("observations", "steps", "has_step", "previous", "following", "position")
        arrays = {name: getattr(self, name) for name in names} if self.written else {}
        used = take(arrays, slice(min(self.written, self.capacity)))
        return {"capacity": self.capacity, "written": self.written, **used}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def whole(used: Any) -> Any:
            if len(used) == self.capacity:
                return np.require(used, requirements="W")
            array = np.zeros((self.capacity, *used.shape[1:]), used.dtype)
            array[: len(used)] = used
            return array

        state = dict(state)
        if (capacity := state.pop("capacity")) != self.capacity:
            raise RunError(f"the checkpoint's replay has a capacity of {capacity:,}. Keep that.")
        self.written, self._newest = state.pop("written"), {}  # Every env starts anew.
        vars(self).update(tree_map(whole, state))
