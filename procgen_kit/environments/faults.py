"""Renewing an env that crashes or hangs now and then, and giving up on one that always does."""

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


class EnvTimeoutError(Exception):
    pass


class FaultGuard:
    """One for each runner, made in its main thread."""

    def __init__(self, seconds: float | None) -> None:
        self.faults = 0
        self.parts = 1
        """How many envs can fail on their own. A vector that fails whole is one."""
        self._seconds = seconds
        self._has_seen_an_episode = False
        self._in_a_row = self._hangs_in_a_row = 0
        self._overdue_at = math.inf
        if seconds:
            signal.signal(signal.SIGALRM, self._time_out)
            threading.Thread(target=self._watch, name="env watchdog", daemon=True).start()

    def call(self, function: Callable[..., T], *arguments: Any, is_first: bool = False) -> T:
        if not self._seconds:
            return function(*arguments)
        seconds = max(self._seconds, _SECONDS_TO_LOAD) if is_first else self._seconds
        self._overdue_at = time.monotonic() + seconds + 5
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            return function(*arguments)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            self._overdue_at = math.inf

    def tolerate(self, error: Exception) -> None:
        """Raises `error` if faults keep coming without any episode finishing between them."""
        self.faults += 1
        self._in_a_row += 1
        self._hangs_in_a_row += isinstance(error, EnvTimeoutError)
        most = self.parts * (3 if self._has_seen_an_episode else 1) + 2
        is_a_bug = self._in_a_row >= most or self._hangs_in_a_row >= _MOST_HANGS_IN_A_ROW
        if is_a_bug or isinstance(error, InputError | RunError | MemoryError):
            raise error
        if self.faults in (1, 10, 100) or self.faults % 1000 == 0:
            print(f"Renewing an env after fault {self.faults}: {describe(error)}", file=sys.stderr)

    def note_finished_episode(self) -> None:
        self._has_seen_an_episode = True
        self._in_a_row = self._hangs_in_a_row = 0

    def _time_out(self, *_: object) -> None:
        raise EnvTimeoutError(f"the env did not answer within env_timeout_s ({self._seconds:g})")

    def _watch(self) -> None:
        """Compiled code that hangs never lets the alarm's handler run. Ray restarts the process."""
        while time.monotonic() < self._overdue_at:
            time.sleep(1)
        print(
            "An env is stuck in compiled code, so its process restarts.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)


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
