"""Watching the games themselves, beneath whatever the experiment has wrapped around them."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from procgen_kit.environments import pools
from procgen_kit.environments.vector_env import Rows, Step, VectorEnv, VectorWrapper
from procgen_kit.errors import InputError
from procgen_kit.grading.rules import STANDARD_GAME
from procgen_kit.trees import Tree

_MOST_IDLE_MOVES = 1000


class FullTime(BaseException):
    """Every episode that counts has ended. Not an Exception, so that wrappers let it by."""


@dataclass
class _Episode:
    move: int
    """The policy's move during or after which it began."""
    total_reward: float = 0.0
    length: int = 0
    has_ended: bool = False


class Referee(pools.Watcher):
    """Scores the first so many episodes to begin, by the game's own rewards and ends.

    An episode that a wrapper abandons counts with what it had earned, so it does not pay to drop
    bad ones. One that is reset again before the policy has seen it is forgiven, once.
    """

    def __init__(self, game: str, levels: int, episodes: int = 1) -> None:
        self._task = f"{game.capitalize()}Easy-v0"
        self._settings = STANDARD_GAME | {"num_levels": levels}
        self._count = episodes
        self._begun: list[_Episode] = []
        self._playing: dict[tuple[object, int], _Episode] = {}
        self._forgiven: set[tuple[object, int]] = set()
        self._move = self._last_step = self._settled = 0
        self.has_seen_the_game = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        pools.watcher = self
        try:
            with contextlib.suppress(FullTime):
                yield
        finally:
            pools.watcher = pools.Watcher()

    @property
    def returns(self) -> list[float]:
        return [episode.total_reward for episode in self._begun[: self._settled]]

    def on_made(self, task: str, settings: Mapping[str, Any]) -> None:
        if task != self._task:
            raise InputError(f"the env plays {task}, but the rules ask for {self._task}.")
        for key, wanted in self._settings.items():
            if settings.get(key, wanted) != wanted:
                raise InputError(
                    f"the env sets {key} to {settings[key]}, but the rules ask for {wanted}."
                    " It should pass its env_config on to the game."
                )
        self.has_seen_the_game = True

    def on_reset(self, pool: object, rows: Rows) -> None:
        for seat in ((pool, row) for row in rows.tolist()):
            if left := self._playing.get(seat):
                left.has_ended = True
                if left.move == self._move and seat not in self._forgiven:
                    self._forgiven.add(seat)
                    self._begun = [episode for episode in self._begun if episode is not left]
            self._begin(seat)

    def on_step(self, pool: object, rows: Rows, step: Step) -> None:
        self._last_step = self._move
        for at, row in enumerate(rows.tolist()):
            episode = self._playing.get((pool, row))
            if episode is None:  # It was stepped past its end, so the pool has reset it.
                self._begin((pool, row))
                continue
            episode.total_reward += float(step.rewards[at])
            episode.length += 1
            if step.terminated[at] or step.truncated[at]:
                self._playing.pop((pool, row)).has_ended = True

    def on_close(self, pool: object) -> None:
        for seat in [seat for seat in self._playing if seat[0] is pool]:
            self._playing.pop(seat).has_ended = True

    def _begin(self, seat: tuple[object, int]) -> None:
        self._playing[seat] = _Episode(self._move)
        self._begun.append(self._playing[seat])

    def before_move(self) -> None:
        self._move += 1
        self._forgiven.clear()
        for episode in self._playing.values():
            # A game that a wrapper has set aside without closing it will never end.
            episode.has_ended |= self._move - episode.move - episode.length > _MOST_IDLE_MOVES
        counted = min(self._count, len(self._begun))
        while self._settled < counted and self._begun[self._settled].has_ended:
            self._settled += 1
        if self._settled == self._count:
            raise FullTime
        if self._move - self._last_step > _MOST_IDLE_MOVES:
            raise InputError("the env takes no steps in the kit's Procgen, so cannot be scored.")


class Refereed(VectorWrapper):
    """The outermost wrapper, which tells the referee when the policy moves."""

    def __init__(self, env: VectorEnv, referee: Referee) -> None:
        super().__init__(env)
        self._referee = referee

    def step(self, actions: Tree, rows: Rows) -> Step:
        self._referee.before_move()
        return self.env.step(actions, rows)
