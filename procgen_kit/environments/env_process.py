"""One Gymnasium env in a process of its own, served by the worker of `AsyncVectorEnv`.

`AsyncVectorEnv` itself can neither step a subset of its envs nor replace one that has failed.
"""

import contextlib
import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode
from gymnasium.vector.async_vector_env import _async_worker
from gymnasium.vector.utils import create_shared_memory, read_from_shared_memory

from procgen_kit.environments.forking import Child
from procgen_kit.environments.one_env import draw, reset_env, step_env
from procgen_kit.environments.spaces import map_space
from procgen_kit.errors import InputError, RunError, describe
from procgen_kit.seeding import seed_process
from procgen_kit.trees import take

Make = Callable[[], gymnasium.Env[Any, Any]]


class EnvProcessError(Exception):
    """The env raised an error, or its process died."""


class EnvProcess(gymnasium.Env[Any, Any]):
    """After `start_reset` or `start_step`, the matching call only waits, so envs work at once.

    An observation lies in shared memory, and is valid until the next call.
    """

    render_mode = "rgb_array"

    def __init__(self, make: Make, observation_space: gymnasium.Space[Any], seed: int) -> None:
        context: Any = multiprocessing.get_context("fork")
        observation_space = map_space(_shareable, observation_space)
        self._memory = memory = create_shared_memory(observation_space, 1, context)
        self._observations = read_from_shared_memory(observation_space, memory, 1)
        self._is_busy = False
        self._child = Child(lambda pipe: _serve(make, seed, memory, pipe))

    def start_reset(self, seed: int | None) -> None:
        self._send("reset", {"seed": seed})

    def start_step(self, action: Any) -> None:
        self._send("step", action)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if not self._is_busy:
            self.start_reset(seed)
        _, info = self._receive()
        return take(self._observations, 0), info

    def step(self, action: Any) -> Any:
        if not self._is_busy:
            self.start_step(action)
        _, *rest = self._receive()
        return take(self._observations, 0), *rest

    def render(self) -> Any:
        self._send("_call", ("picture", (), {}))
        return self._receive()

    def close(self) -> None:
        is_idle = not self._is_busy
        if is_idle:
            self._send("close", None)
        self._child.end(patiently=is_idle)

    def _send(self, command: str, data: Any) -> None:
        if self._is_busy:  # Another env's error has left this answer unread.
            self._receive()
        self._is_busy = True
        with contextlib.suppress(OSError):  # The answer says why.
            self._child.pipe.send((command, data))

    def _receive(self) -> Any:
        try:
            answer, _ = self._child.pipe.recv()
        except (EOFError, OSError):
            ending = self._child.end(patiently=True)
            raise EnvProcessError(f"the env's process has died ({ending})") from None
        self._is_busy = False
        if isinstance(answer, Exception):
            raise answer
        return answer


class _Served(gymnasium.Wrapper[Any, Any, Any, Any]):
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return reset_env(self.env, seed)

    def step(self, action: Any) -> Any:
        return step_env(self.env, action)

    def picture(self) -> Any:
        try:
            return draw(self.env)
        except Exception as error:  # Raising it would end the worker.
            return _portable(error)


def _shareable(space: Any) -> Any:
    """Return the space as float32 if it is float16, which shared memory cannot hold."""
    is_half = space.dtype == "float16"
    return gymnasium.spaces.Box(space.low, space.high, space.shape) if is_half else space


def _serve(make: Make, seed: int, memory: Any, pipe: Connection) -> None:
    def send_error(error: BaseException) -> None:
        pipe.send((_portable(error), False))

    seed_process(seed)  # Or every fork would draw the same global random numbers.
    errors: Any = SimpleNamespace(put=lambda record: send_error(record[2]))
    already_closed: Any = SimpleNamespace(close=lambda: None)
    with contextlib.suppress(OSError):  # The parent has gone.
        try:
            env = _Served(make())
            env.observation_space = map_space(_shareable, env.observation_space)
        except Exception as error:
            send_error(error)
        else:
            _async_worker(
                0, lambda: env, pipe, already_closed, memory, errors, AutoresetMode.DISABLED
            )


def _portable(error: BaseException) -> Exception:
    """Not every exception survives pickling, and no traceback does."""
    for fatal in (InputError, RunError, MemoryError):
        if isinstance(error, fatal):
            return fatal(str(error))
    portable = EnvProcessError(describe(error))
    portable.add_note(f"In the env's process:\n{''.join(traceback.format_exception(error))}")
    return portable
