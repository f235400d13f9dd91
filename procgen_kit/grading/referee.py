"""The games that score a policy. The referee owns them, and an env only asks for steps."""

import hashlib
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from procgen_kit.environments.pools import import_envpool
from procgen_kit.errors import InputError
from procgen_kit.grading.rules import TRAINING_LEVELS, check_levels

PUBLIC_SEED = "public"
_FIRST_LEVEL, _LEVELS = max(TRAINING_LEVELS.values()), 2**31 - 1
_ACTIONS, _FRAME = 15, (64, 64, 3)
_CLIP_STEPS = 225
_LONGEST_OVERRUN, _IDLE_STEPS, _MOST_IDLE_CALLS, _MOST_ENVS = 16, 64, 5000, 256

Transition = tuple[NDArray[np.uint8], float, bool, bool, bool]
"""The frame, the reward, whether the episode was terminated or truncated, and if it was won."""


class ScoringDone(BaseException):
    """Every episode that counts has ended. Not an Exception, so that wrappers let it by."""


def draw_levels(seed: str, game: str, count: int) -> list[int]:
    """Return the levels that `seed` gives a game. Knowing some reveals neither seed nor others."""
    digests = (hashlib.sha256(f"{seed}/{game}/{n}".encode()).digest() for n in range(count))
    return [_FIRST_LEVEL + int.from_bytes(d) % (_LEVELS - _FIRST_LEVEL) for d in digests]


@dataclass
class _Episode:
    number: int | None
    """Which level it plays. With None it is idle: a blank frame, while other envs finish."""
    game: Any
    frame: NDArray[np.uint8]
    last_call: int
    total_reward: float = 0.0
    length: int = 0
    ending: Transition | None = None
    overrun: int = 0


class Referee:
    """Plays each level once, in whichever env is reset next, and scores the game's own rewards.

    It does not pay to drop a bad episode: a reset before the first step keeps the level, and an
    abandoned episode counts with what it had earned. `reset` and `step` answer as EnvPool does.
    """

    def __init__(self, game: str, episodes: int, seed: str, with_clip: bool = False) -> None:
        self.game, self._count = game, episodes
        # A clip is published, so it shows a level that is neither secret nor scored.
        self._levels = draw_levels(seed, game, episodes) + draw_levels("clip", game, with_clip)
        self._unplayed = deque(range(len(self._levels)))
        self._returns: dict[int, float] = {}
        self._envs: dict[tuple[int, int], _Episode] = {}
        self._pools = self._calls = 0
        self.has_begun = False
        """Whether a step has been taken."""
        self.clip: list[NDArray[np.uint8]] = []

    @property
    def is_done(self) -> bool:
        return len(self._returns) == len(self._levels)

    @property
    def returns(self) -> list[float]:
        """Each level's return, in the order that the seed gives the levels."""
        return [self._returns[number] for number in range(self._count)]

    def make(self, task: str, settings: Mapping[str, Any]) -> int:
        """Return the number of a new pool, or raise InputError if its settings break a rule."""
        check_levels(task, settings, self.game, 0)
        self._pools += 1
        return self._pools

    def reset(self, pool: int, rows: Sequence[int]) -> tuple[Any, ...]:
        self._count_call(rows)
        for key in ((pool, row) for row in rows):
            episode = self._envs.get(key)
            if episode is None or episode.length or episode.game is None:
                self._begin(key)
        frames = np.stack([self._envs[pool, row].frame for row in rows])
        return frames, self._info(pool, rows, [False] * len(rows))

    def step(self, pool: int, rows: Sequence[int], actions: Sequence[int]) -> tuple[Any, ...]:
        self._count_call(rows)
        if len(actions) != len(rows) or not all(0 <= action < _ACTIONS for action in actions):
            raise InputError(f"the env should take one action from 0 to {_ACTIONS - 1} per game.")
        self.has_begun = True
        steps = [self._step((pool, row), action) for row, action in zip(rows, actions, strict=True)]
        frames, rewards, terminated, truncated, won = map(np.array, zip(*steps, strict=True))
        info = self._info(pool, rows, won.tolist())
        return frames, rewards.astype(np.float32), terminated, truncated, info

    def close(self, pool: int | None = None) -> None:
        """Abandon the episodes of one pool, or of all."""
        for key in [key for key in self._envs if pool in (None, key[0])]:
            self._settle(self._envs.pop(key))

    def _count_call(self, rows: Sequence[int]) -> None:
        if self.is_done:
            raise ScoringDone
        if not 0 < len(set(rows)) == len(rows) <= _MOST_ENVS:
            raise InputError(f"the env should step from 1 to {_MOST_ENVS} different games at once.")
        self._calls += 1
        if not self._calls % _IDLE_STEPS:  # A game that a wrapper set aside would never end.
            for key, episode in list(self._envs.items()):
                if self._calls - episode.last_call > _MOST_IDLE_CALLS:
                    self._settle(self._envs.pop(key))

    def _begin(self, key: tuple[int, int]) -> _Episode:
        if left := self._envs.pop(key, None):
            self._settle(left)
        if len(self._envs) >= _MOST_ENVS:
            raise InputError(f"the env keeps more than {_MOST_ENVS} games open.")
        episode = self._envs[key] = _Episode(None, None, np.zeros(_FRAME, np.uint8), self._calls)
        if self._unplayed:
            episode.number = self._unplayed.popleft()
            # A pool of its own, since a pool cannot be sent to a level.
            task = f"{self.game.capitalize()}Easy-v0"
            episode.game = import_envpool(task).make_gymnasium(
                task,
                num_envs=1,
                num_threads=1,
                num_levels=1,
                start_level=self._levels[episode.number],
                channel_first=False,
            )
            episode.frame = episode.game.reset()[0][0]
        return episode

    def _step(self, key: tuple[int, int], action: int) -> Transition:
        episode = self._envs.get(key)
        if episode is None or episode.overrun == _LONGEST_OVERRUN:
            return self._begin(key).frame, 0.0, False, False, False
        episode.last_call = self._calls
        if episode.ending:  # A wrapper that skips frames may step past the end.
            episode.overrun += 1
            return episode.ending
        episode.length += 1
        if episode.game is None:
            reward, terminated, truncated, won = 0.0, False, episode.length >= _IDLE_STEPS, False
        else:
            frames, rewards, ends, cuts, info = episode.game.step(np.array([action]))
            episode.frame, reward = frames[0], float(rewards[0])
            terminated, truncated = bool(ends[0]), bool(cuts[0])
            won = bool(info["prev_level_complete"][0])
        episode.total_reward += reward
        if episode.number == self._count:
            self.clip.append(episode.frame)
            truncated |= episode.length >= _CLIP_STEPS
        if terminated or truncated:
            episode.ending = (episode.frame, 0.0, terminated, truncated, won)
            self._settle(episode)
        return episode.frame, reward, terminated, truncated, won

    def _settle(self, episode: _Episode) -> None:
        """Count an episode, or offer its level again if no step was taken."""
        if episode.game is None or episode.number is None:
            return
        episode.game.close()
        episode.game = None
        if episode.length:
            self._returns[episode.number] = episode.total_reward
        else:
            self._unplayed.appendleft(episode.number)

    def _info(self, pool: int, rows: Sequence[int], won: Sequence[bool]) -> dict[str, Any]:
        """Return EnvPool's `info`, with every level given as 0."""
        lengths = [each.length if (each := self._envs.get((pool, row))) else 0 for row in rows]
        values = {"env_id": rows, "elapsed_step": lengths, "prev_level_complete": won}
        values |= dict.fromkeys(("level_seed", "prev_level_seed"), [0] * len(rows))
        return {name: np.array(value, np.int32) for name, value in values.items()} | {"players": {}}
