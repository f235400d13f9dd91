"""Gymnasium envs, stepped one after another as a vector."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from procgen_kit.environments.faults import FaultGuard
from procgen_kit.environments.spaces import examples
from procgen_kit.environments.vector_env import Meter, Rows, Simulator, Step, VectorEnv
from procgen_kit.errors import InputError
from procgen_kit.seeding import derive_seed
from procgen_kit.trees import Tree, put, take


@dataclass
class Seat:
    """One env's place in the vector. A game deep inside its wrappers finds it in `current_seat`."""

    seed: int
    meter: Meter
    row: int
    game: VectorEnv | None = None
    """Set by a game that does its own counting."""
    is_new: bool = True


current_seat: ContextVar[Seat | None] = ContextVar("current_seat", default=None)


_use_subprocesses: ContextVar[bool] = ContextVar("use_subprocesses", default=False)


@contextlib.contextmanager
def in_subprocesses(wanted: bool) -> Iterator[None]:
    """Decides where the Python envs that are made within the block will run."""
    token = _use_subprocesses.set(wanted)
    try:
        yield
    finally:
        _use_subprocesses.reset(token)


class PythonEnvs(Simulator):
    guard: FaultGuard | None = None
    """With a guard, an env that fails is replaced on its own while the others play on."""

    def __init__(self, make: Callable[[], gymnasium.Env[Any, Any]], seeds: Sequence[int]) -> None:
        self._make, meter = make, Meter(len(seeds))
        self._seats = [Seat(seed, meter, row) for row, seed in enumerate(seeds)]
        self._envs = list(map(self._build, self._seats))
        first, game = self._envs[0], self._seats[0].game
        super().__init__(len(seeds), first.observation_space, first.action_space)
        self._meter = meter
        self.frames_per_second = first.metadata.get("render_fps") or self.frames_per_second
        if game:
            self.score_range, self.frames_per_second = game.score_range, game.frames_per_second
        self._observations = examples(self.observation_space, len(seeds))

    def reset(self, rows: Rows) -> Tree:
        for row in rows.tolist():
            outcome = None
            while outcome is None:
                seat = self._seats[row]
                reset = functools.partial(
                    self._envs[row].reset, seed=seat.seed if seat.is_new else None
                )
                outcome = self._attempt(row, reset)
                seat.is_new = False
            put(self._observations, row, outcome[0])
        return take(self._observations, rows)

    def step(self, actions: Tree, rows: Rows) -> Step:
        return self.simulate(actions, rows) if self._seats[0].game else super().step(actions, rows)

    def simulate(self, actions: Tree, rows: Rows) -> Step:
        count = len(rows)
        rewards, terminated, truncated = (
            np.zeros(count),
            np.zeros(count, bool),
            np.zeros(count, bool),
        )
        infos: dict[str, list[Any]] = {}
        for at, row in enumerate(rows.tolist()):
            outcome = self._attempt(row, self._envs[row].step, take(actions, at))
            if outcome is None:
                self._meter.lost.add(row)
                continue
            if len(outcome) != 5:
                raise InputError(
                    "an env's step should return observation, reward, terminated, truncated and"
                    f" info, not {len(outcome)} values."
                )
            observation, rewards[at], terminated[at], truncated[at], info = outcome
            put(self._observations, row, observation)
            for key, value in info.items():
                infos.setdefault(key, [None] * count)[at] = value
        return Step(take(self._observations, rows), rewards, terminated, truncated, infos)

    def render(self, row: int) -> NDArray[np.uint8]:
        if game := self._seats[row].game:
            return game.render(0)
        env = self._envs[row]
        if env.render_mode != "rgb_array":
            # Switched on only now: some envs draw every step once they are made with a render mode.
            env.unwrapped.render_mode = "rgb_array"
        frame: Any = env.render()
        if frame is None:
            raise NotImplementedError("its render method returns no picture")
        return np.asarray(frame)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _build(self, seat: Seat) -> gymnasium.Env[Any, Any]:
        token = current_seat.set(seat)
        try:
            env = self._make()
        finally:
            current_seat.reset(token)
        if not isinstance(env, gymnasium.Env):
            raise InputError(
                f"register_env wants a gymnasium.Env, not a {type(env).__name__}."
                " For a VectorEnv, use register_vector_env."
            )
        return env

    def _attempt(self, row: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """None if the env failed and has been replaced."""
        seat = self._seats[row]
        try:
            if self.guard is None:
                outcome = function(*arguments)
            else:
                outcome = self.guard.call(function, *arguments, is_first=seat.is_new)
        except Exception as error:
            if self.guard is None:
                raise
            self.guard.tolerate(error)
            with contextlib.suppress(Exception):
                self.guard.call(self._envs[row].close)
            self._seats[row] = Seat(derive_seed(seat.seed, "renewed"), self._meter, row)
            self._envs[row] = self._build(self._seats[row])
            return None
        if not isinstance(outcome, tuple | list):
            raise InputError(
                "an env's reset should return (observation, info), and its step five values,"
                f" not a {type(outcome).__name__}."
            )
        return outcome
