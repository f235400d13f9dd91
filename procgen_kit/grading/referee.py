"""Scoring episodes by the games' own rewards, beneath whatever wrappers the experiment adds."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from procgen_kit.environments import pools
from procgen_kit.environments.vector_env import Rows, Step, VectorEnv, VectorWrapper
from procgen_kit.errors import InputError
from procgen_kit.grading.rules import check_pool
from procgen_kit.seeding import derive_seed
from procgen_kit.trees import Tree

_MOST_IDLE_MOVES, _LONGEST_OVERRUN = 1000, 16


class _ScoringDone(BaseException):
    """Every episode that counts has ended. Not an Exception, so that wrappers let it by."""


@dataclass
class _Episode:
    move: int
    """The policy's move during or after which it began."""
    is_overrun: bool
    """It began within a move, as when a wrapper skips frames past an episode's end."""
    first_frame: Any = None
    total_reward: float = 0.0
    length: int = 0
    has_ended: bool = False


class Referee(pools.Watcher):
    """Scores the first so many episodes to begin, by the game's own rewards and ends.

    It does not pay to drop bad episodes: the referee draws the levels, a reset before the first
    step gives the same level again, and an abandoned episode counts with what it had earned.
    """

    def __init__(self, game: str, levels: int, episodes: int = 1, seed: int = 0) -> None:
        self._seeds = (derive_seed(seed, "referee", number) for number in itertools.count())
        self._game, self._levels = game, levels
        self._count = episodes
        self._begun: list[_Episode] = []
        self._playing: dict[tuple[object, int], _Episode] = {}
        self.is_moving = False
        self._move = self._last_step = self._settled = 0
        self.has_seen_the_game = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        pools.watcher = self
        try:
            with contextlib.suppress(_ScoringDone):
                yield
        finally:
            pools.watcher = pools.Watcher()

    @property
    def returns(self) -> list[float]:
        return [episode.total_reward for episode in self._begun[: self._settled]]

    def on_made(self, task: str, settings: Mapping[str, Any], seeds: list[int]) -> list[int]:
        check_pool(task, settings, self._game, self._levels)
        for key, wanted in (("num_levels", self._levels), ("start_level", 0)):
            if settings.get(key, 0) != wanted:
                raise InputError(
                    f"the env sets {key} to {settings[key]}, but the rules ask for {wanted}."
                    " It should pass its env_config on to the game."
                )
        self.has_seen_the_game = True
        return [next(self._seeds) for _ in seeds]

    def on_reset(self, pool: object, rows: Rows, reset: Callable[[Rows], Tree]) -> Tree:
        def is_untouched(row: int) -> bool:
            episode = self._playing.get((pool, row))
            return bool(episode and not episode.length and episode.first_frame is not None)

        if due := [row for row in rows.tolist() if not is_untouched(row)]:
            for row, frame in zip(due, reset(np.array(due)), strict=True):
                self._abandon((pool, row))
                self._begin((pool, row), frame)
        return np.stack([self._playing[pool, row].first_frame for row in rows.tolist()])

    def on_step(self, pool: object, rows: Rows, step: Step) -> None:
        self._last_step = self._move
        for at, row in enumerate(rows.tolist()):
            episode = self._playing.get((pool, row))
            if episode is None:  # It was stepped past its end, so the pool has reset it.
                self._begin((pool, row))
                continue
            episode.total_reward += float(step.rewards[at])
            episode.length, episode.first_frame = episode.length + 1, None
            if step.terminated[at] or step.truncated[at]:
                self._playing.pop((pool, row)).has_ended = True

    def on_close(self, pool: object) -> None:
        for slot in [slot for slot in self._playing if slot[0] is pool]:
            self._abandon(slot)

    def _abandon(self, slot: tuple[object, int]) -> None:
        if left := self._playing.pop(slot, None):
            left.has_ended = True
            was_a_probe = not self._move and not left.length  # While the env was being built.
            is_short = left.move == self._move and left.length < _LONGEST_OVERRUN
            if was_a_probe or (left.is_overrun and is_short and not self.is_moving):
                self._begun = [episode for episode in self._begun if episode is not left]

    def _begin(self, slot: tuple[object, int], frame: Any = None) -> None:
        self._playing[slot] = _Episode(self._move, self.is_moving, frame)
        self._begun.append(self._playing[slot])

    def before_move(self) -> None:
        self._move += 1
        for episode in self._playing.values():
            # A game that a wrapper has set aside without closing it will never end.
            episode.has_ended |= self._move - episode.move - episode.length > _MOST_IDLE_MOVES
        counted = min(self._count, len(self._begun))
        while self._settled < counted and self._begun[self._settled].has_ended:
            self._settled += 1
        if self._settled == self._count:
            raise _ScoringDone
        if self._move - self._last_step > _MOST_IDLE_MOVES:
            raise InputError("the env takes no steps in the kit's Procgen, so cannot be scored.")


class Refereed(VectorWrapper):
    """The outermost wrapper, which tells the referee when the policy moves."""

    def __init__(self, env: VectorEnv, referee: Referee) -> None:
        super().__init__(env)
        self._referee = referee

    def step(self, actions: Tree, rows: Rows) -> Step:
        self._referee.before_move()
        self._referee.is_moving = True
        step = self.env.step(actions, rows)
        self._referee.is_moving = False
        return step
