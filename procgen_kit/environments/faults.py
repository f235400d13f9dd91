"""Renewing an env that crashes or hangs now and then, and giving up on one that always does."""

import bdb
import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from procgen_kit.environments.spaces import examples, reward_shape
from procgen_kit.environments.vector_env import Rows, Step, VectorEnv, VectorWrapper
from procgen_kit.errors import InputError, RunError, describe
from procgen_kit.trees import Tree, take

T = TypeVar("T")
_SECONDS_TO_LOAD = 60
"""An env's first reset may load assets, so it gets at least this long."""
_MOST_HANGS_IN_A_ROW = 3
_MOST_FAULTS_PER_EPISODE = 0.01
_FAULTS_BY_CHANCE = 2
"""So many are allowed beyond that share, or a rare fault that came early would end the run."""
_overdue_at = math.inf


class EnvTimeoutError(Exception):
    pass


class FaultGuard:
    """Times out one runner's env calls, and decides which faults are rare enough to survive."""

    def __init__(self, seconds: float | None) -> None:
        self.faults = 0
        self.parts = 1
        """How many envs can fail on their own. A vector that fails whole is one."""
        self._seconds = seconds
        self._episodes = self._in_a_row = self._hangs_in_a_row = 0
        self._is_armed = False

    @contextlib.contextmanager
    def armed(self) -> Iterator[None]:
        """Take over SIGALRM once for many calls. Only the main thread can time out."""
        if not self._seconds or threading.current_thread() is not threading.main_thread():
            yield
            return
        previous, was_armed = signal.signal(signal.SIGALRM, self._time_out), self._is_armed
        self._is_armed = True
        try:
            yield
        finally:
            self._is_armed = was_armed
            signal.signal(signal.SIGALRM, previous)

    def call(self, function: Callable[..., T], *arguments: Any, is_first: bool = False) -> T:
        """Call `function`, and raise `EnvTimeoutError` within it if it takes too long."""
        if self._is_armed:
            return self._timed(function, arguments, is_first)
        with self.armed():
            return self._timed(function, arguments, is_first)

    def tolerate(self, error: Exception) -> None:
        """Count a fault, and raise `error` if faults are too frequent for the returns to hold."""
        self.faults += 1
        self._in_a_row += 1
        self._hangs_in_a_row += isinstance(error, EnvTimeoutError)
        if isinstance(error, InputError | RunError | MemoryError):
            raise error
        begun = self._episodes + self.faults + self.parts - 1
        if (
            self.faults > _FAULTS_BY_CHANCE + _MOST_FAULTS_PER_EPISODE * begun
            or self._in_a_row >= 3 * self.parts + 2
            or self._hangs_in_a_row >= _MOST_HANGS_IN_A_ROW
        ):
            error.add_note(
                f"The env failed in {self.faults:,} of {begun:,} episodes. Returns that leave out"
                " so many would mislead, so the run ends here."
            )
            raise error
        if self.faults in (1, 10, 100) or self.faults % 1000 == 0:
            print(f"Renewing an env after fault {self.faults}: {describe(error)}", file=sys.stderr)

    def note_finished_episodes(self, count: int) -> None:
        self._episodes += count
        self._in_a_row = self._hangs_in_a_row = 0

    def _timed(self, function: Callable[..., T], arguments: Any, is_first: bool) -> T:
        global _overdue_at
        if not (self._is_armed and self._seconds):
            return function(*arguments)
        seconds = max(self._seconds, _SECONDS_TO_LOAD) if is_first else self._seconds
        _overdue_at = time.monotonic() + seconds + 5
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            return function(*arguments)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            _overdue_at = math.inf

    def _time_out(self, *_: object) -> None:
        if not isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb):  # Not in pdb.
            limit = f"env_timeout_s ({self._seconds:g})"
            raise EnvTimeoutError(f"the env did not answer within {limit}")


def exit_when_an_env_is_stuck() -> None:
    """Start a watchdog, in a process that Ray will restart.

    Compiled code that hangs never lets the alarm's handler run.
    """

    def watch() -> None:
        while time.monotonic() < _overdue_at:
            time.sleep(1)
        message = "An env is stuck in compiled code, so its process restarts."
        print(message, file=sys.stderr, flush=True)
        os._exit(1)

    threading.Thread(target=watch, name="env watchdog", daemon=True).start()


def layers(env: VectorEnv) -> Iterator[VectorEnv]:
    """From the outermost wrapper to the game."""
    yield env
    if isinstance(env, VectorWrapper):
        yield from layers(env.env)


class Renewing(VectorWrapper):
    """For envs that live and fail together. `make(faults)` builds the replacement."""

    def __init__(self, env: VectorEnv, make: Callable[[int], VectorEnv], guard: FaultGuard) -> None:
        super().__init__(env)
        self._make, self._guard = make, guard
        self._is_new = True
        self._is_broken = False

    def reset(self, rows: Rows) -> Tree:
        if not self._is_broken:
            try:
                is_first, self._is_new = self._is_new, False
                return self._guard.call(self.env.reset, rows, is_first=is_first)
            except Exception as error:
                self._guard.tolerate(error)
        self.env, self._is_new, self._is_broken = self._make(self._guard.faults), True, False
        for layer in layers(self.env):
            layer._meter = self._meter
        everyone = np.arange(self.num_envs)
        observations = self.reset(everyone)
        self._meter.lost.update(np.setdiff1d(everyone, rows).tolist())
        return take(observations, rows)

    def step(self, actions: Tree, rows: Rows) -> Step:
        try:
            return self._guard.call(self.env.step, actions, rows)
        except Exception as error:
            self._guard.tolerate(error)
            self._is_broken = True
            self._meter.lost.update(rows.tolist())
            space, never = self.observation_space, np.zeros(len(rows), bool)
            nothing = np.zeros((len(rows), *reward_shape(space)))
            return Step(examples(space, len(rows)), nothing, never, never, {})
