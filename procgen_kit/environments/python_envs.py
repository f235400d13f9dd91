"""Gymnasium envs, stepped as a vector: one after another, or each in a process of its own."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
import torch
from numpy.typing import NDArray

from procgen_kit.environments.env_process import EnvProcess
from procgen_kit.environments.faults import FaultGuard
from procgen_kit.environments.joint_env import as_gymnasium
from procgen_kit.environments.masks import MASK_KEY, action_sizes
from procgen_kit.environments.one_env import draw, reset_env, step_env
from procgen_kit.environments.spaces import examples, reward_shape
from procgen_kit.environments.vector_env import Meter, Rows, Simulator, Step, VectorEnv
from procgen_kit.errors import InputError
from procgen_kit.seeding import derive_seed, preserving_random_state
from procgen_kit.trees import Tree, put, take


@dataclass
class EnvSlot:
    """One env's place in the vector. A game deep inside its wrappers finds it in `current_slot`."""

    seed: int
    meter: Meter
    row: int
    game: VectorEnv | None = None
    """Set by a game that does its own counting."""
    is_new: bool = True

    @property
    def next_seed(self) -> int | None:
        """Only the first reset is seeded."""
        return self.seed if self.is_new else None


current_slot: ContextVar[EnvSlot | None] = ContextVar("current_slot", default=None)


@dataclass
class _Request:
    is_met: bool = False


_use_subprocesses: ContextVar[_Request | None] = ContextVar("use_subprocesses", default=None)


@contextlib.contextmanager
def in_subprocesses(wanted: bool) -> Iterator[None]:
    """Decides where the Python envs that are made within the block will run."""
    request = _Request() if wanted else None
    token = _use_subprocesses.set(request)
    try:
        yield
    finally:
        _use_subprocesses.reset(token)
    if request and not request.is_met:
        raise InputError(
            "config.env_subprocesses is for Python envs, but this is a vector env, which steps all"
            " its envs in one call. Remove the key, and use num_env_runners for more processes."
            " For Gymnasium's own version of an EnvPool task, write gymnasium/<id>."
        )


class _MasksInInfo(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds what sb3-contrib's `action_masks()` returns to `info`, which can leave a subprocess."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = reset_env(self.env, seed)
        return observation, self._with_mask(info)

    def step(self, action: Any) -> Any:
        *outcome, info = step_env(self.env, action)
        return *outcome, info if outcome[2] else self._with_mask(info)

    def render(self) -> Any:
        return draw(self.env)

    def _with_mask(self, info: Any) -> Any:
        return {**info, MASK_KEY: self.env.get_wrapper_attr("action_masks")()}


def has_mask_method(env: gymnasium.Env[Any, Any]) -> bool:
    return env.has_wrapper_attr("action_masks") and callable(env.get_wrapper_attr("action_masks"))


def _mask_in(info: Any) -> Any:
    return info.get(MASK_KEY) if isinstance(info, Mapping) else None


def _global_random_state() -> Any:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position, torch.get_rng_state().tolist()


class PythonEnvs(Simulator):
    guard: FaultGuard | None = None
    """With a guard, an env that fails is replaced on its own while the others play on."""

    def __init__(self, make: Callable[[], Any], seeds: Sequence[int]) -> None:
        self._make, meter = make, Meter(len(seeds))
        self._slots = [EnvSlot(seed, meter, row) for row, seed in enumerate(seeds)]
        first = self.make_one(self._slots[0])
        game, request = self._slots[0].game, _use_subprocesses.get()
        super().__init__(len(seeds), first.observation_space, first.action_space)
        self._meter = meter
        self.frames_per_second = first.metadata.get("render_fps") or self.frames_per_second
        if game:
            self.score_range, self.frames_per_second = game.score_range, game.frames_per_second
        self._observations = examples(self.observation_space, len(seeds))
        self._in_subprocesses = request is not None
        if request:
            request.is_met = True
            first.close()  # It has shown the spaces, which shared memory needs before the fork.
            if game:
                raise InputError(
                    "config.env_subprocesses cannot be used with ProcgenEnvWrapper or another"
                    " OldGymGame, whose steps and score are counted in the runner's process."
                    " Remove the key, and use num_env_runners for more processes."
                )
        self.masks: list[Any] = [None] * len(seeds)
        """Each env's latest `info["action_mask"]`."""
        self._has_mask_method, self._refuses_masks = isinstance(first, _MasksInInfo), False
        self._first_reset: Any = None
        self._envs = [] if request else [first]
        self._envs += map(self._build, self._slots[len(self._envs) :])

    def find_masks(self, guard: FaultGuard) -> bool:
        """Return whether the envs give action masks in `info`, by resetting the first one early.

        Its outcome, or its error, is kept for `reset`, so the env sees the same calls as ever.
        """
        if self._has_mask_method or self._slots[0].game:
            return self._has_mask_method
        with preserving_random_state():
            before = _global_random_state()
            try:
                outcome = guard.call(reset_env, self._envs[0], self._slots[0].seed, is_first=True)
            except Exception as error:
                outcome = error
            # An env that draws from the global generators resets again, once they are seeded.
            if isinstance(outcome, Exception) or _global_random_state() == before:
                self._first_reset = outcome
        self._refuses_masks = isinstance(outcome, Exception) or _mask_in(outcome[1]) is None
        return not self._refuses_masks

    def reset(self, rows: Rows) -> Tree:
        for row in rows.tolist():
            is_done = row == 0 and self._first_reset is not None
            if isinstance(env := self._envs[row], EnvProcess) and not is_done:
                env.start_reset(self._slots[row].next_seed)
        for row in rows.tolist():
            outcome = None
            while outcome is None:
                slot = self._slots[row]
                outcome = self._attempt(
                    row, reset_env if row else self._reset_first, slot.next_seed
                )
                slot.is_new = False
            put(self._observations, row, outcome[0])
            self.masks[row] = _mask_in(outcome[1])
        return take(self._observations, rows)

    def step(self, actions: Tree, rows: Rows) -> Step:
        return self.simulate(actions, rows) if self._slots[0].game else super().step(actions, rows)

    def simulate(self, actions: Tree, rows: Rows) -> Step:
        count = len(rows)
        rewards, terminated, truncated = (
            np.zeros((count, *reward_shape(self.observation_space))),
            np.zeros(count, bool),
            np.zeros(count, bool),
        )
        infos: dict[str, list[Any]] = {}
        for at, row in enumerate(rows.tolist()):
            if isinstance(env := self._envs[row], EnvProcess):
                env.start_step(take(actions, at))
        for at, row in enumerate(rows.tolist()):
            outcome = self._attempt(row, step_env, take(actions, at))
            if outcome is None:
                self._meter.lost.add(row)
                continue
            observation, rewards[at], terminated[at], truncated[at], info = outcome
            put(self._observations, row, observation)
            self.masks[row] = info.get(MASK_KEY)
            for key, value in info.items():
                infos.setdefault(key, [None] * count)[at] = value
        if self._refuses_masks and any(mask is not None for mask in infos.get(MASK_KEY, ())):
            raise InputError(
                f'the env\'s step gives info["{MASK_KEY}"], but its first reset did not.'
                " Return the mask from reset too."
            )
        return Step(take(self._observations, rows), rewards, terminated, truncated, infos)

    def render(self, row: int) -> NDArray[np.uint8]:
        if game := self._slots[row].game:
            return game.render(0)
        return draw(self._envs[row])

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def make_one(self, slot: EnvSlot) -> gymnasium.Env[Any, Any]:
        """As its author wrote it, in this process."""
        token = current_slot.set(slot)
        try:
            with in_subprocesses(False):
                env = self._make()
        finally:
            current_slot.reset(token)
        single = as_gymnasium(env)
        is_masked = has_mask_method(single) and action_sizes(single.action_space)
        return _MasksInInfo(single) if is_masked else single

    def _reset_first(self, env: gymnasium.Env[Any, Any], seed: int | None) -> Any:
        outcome, self._first_reset = self._first_reset, None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome or reset_env(env, seed)

    def _build(self, slot: EnvSlot) -> gymnasium.Env[Any, Any]:
        if self._in_subprocesses:
            return EnvProcess(lambda: self.make_one(slot), self.observation_space, slot.seed)
        return self.make_one(slot)

    def _attempt(self, row: int, function: Callable[..., Any], argument: Any) -> Any:
        """None if the env failed and has been replaced."""
        slot, env = self._slots[row], self._envs[row]
        try:
            if self.guard is None:
                return function(env, argument)
            return self.guard.call(function, env, argument, is_first=slot.is_new)
        except Exception as error:
            if self.guard is None:
                raise
            self.guard.tolerate(error)
            with contextlib.suppress(Exception):
                self.guard.call(env.close)
            self._slots[row] = EnvSlot(derive_seed(slot.seed, "renewed"), self._meter, row)
            self._envs[row] = self._build(self._slots[row])
            return None
