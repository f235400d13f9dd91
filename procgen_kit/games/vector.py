"""Procgen as one of the kit's vector envs, on EnvPool's build of OpenAI's games."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from procgen_kit.environments.pools import EnvPoolEnvs
from procgen_kit.environments.vector_env import Rows, Simulator, Step
from procgen_kit.errors import InputError
from procgen_kit.games.facts import FRAMES_PER_SECOND, GAME_NAMES, LEVELS, NUM_ACTIONS
from procgen_kit.games.options import GameOptions, checked_level, envpool_task, score_range

Frames = NDArray[np.uint8]
_FRAME_SHAPE = (64, 64, 3)
_SEQUENTIAL_STRIDE = 997
"""In OpenAI's games a win leads to the level whose seed is this much higher."""
_ONLY = np.arange(1)


class ProcgenEnvs(Simulator):
    """One or several games, with one env for each seed.

    The envs of a game share a pool, in which each has a slot. A pool cannot be told which level to
    play, so an episode on a chosen level gets a private pool.
    """

    frames_per_second = FRAMES_PER_SECOND

    def __init__(
        self, options: GameOptions, seeds: Sequence[int], threads: int | None = None
    ) -> None:
        """`threads` is for each shared pool. By default it is this process's share of the cores."""
        count, games = len(seeds), options.games
        super().__init__(
            count, spaces.Box(0, 255, _FRAME_SHAPE, np.uint8), spaces.Discrete(NUM_ACTIONS)
        )
        self._options, self._games, self._threads = options, games, threads
        self._generator = np.random.default_rng(list(seeds))
        self._choices: dict[int, tuple[int, int | None]] = {}
        self._level_probabilities: Any = None

        self._game = np.zeros(count, np.intp)
        """Each env's index in `_games`."""
        self._pool_key, self._slot = np.zeros(count, np.intp), np.arange(count)
        """A shared pool's key is its game's index. A private one's is `len(games) + row`."""
        if len(games) == 1:
            self.score_range = score_range(options, games[0])
            self._pools = {0: self._make_pool(0, None, seeds)}
        else:
            self._meter.score_ranges = {game: score_range(options, game) for game in games}
            self._meter.game_ids = np.zeros(count, np.int64)
            self._pool_key[:] = -1
            self._steps_of_game = np.zeros(len(games), np.int64)
            self._ids = np.array([GAME_NAMES.index(game) for game in games])
            slots = -(-count // len(games))
            self._pools = {
                game: self._make_pool(game, None, self._draw_seeds(slots))
                for game in range(len(games))
            }

    def choose(self, row: int, level: int | None, game: str | None = None) -> None:
        """Make env `row` play this level of this game at each reset, until `unchoose`.

        A level of None is drawn as usual. The game is the first by default.
        """
        if level is not None:
            level = checked_level(level)
            if self._options.distribution_mode == "exploration":
                raise InputError("exploration mode is one fixed level, so none can be chosen.")
        self._choices[row] = (self._games.index(game) if game else 0, level)

    def unchoose(self) -> None:
        self._choices.clear()

    def receive(self, message: Mapping[str, Any]) -> None:
        """Take `level_probabilities`, the chance of each level from `start_level` on."""
        if message.keys() != {"level_probabilities"}:
            super().receive(message)
        if len(self._games) > 1:
            raise InputError("level replay scores the levels of one game, but env_name has more.")
        self._level_probabilities = message["level_probabilities"]

    def reset(self, rows: Rows) -> Frames:
        choices = self._choices
        if (chances := self._level_probabilities) is not None:
            drawn = self._generator.choice(len(chances), len(rows), p=chances)
            levels = (self._options.start_level + drawn).tolist()
            choices = {row: (0, level) for row, level in zip(rows.tolist(), levels, strict=True)}
        self._pool_key[rows] = -1
        for row in rows.tolist():
            if row in choices:
                self._use_private_pool(row, *choices[row])
            else:
                self._use_shared_pool(row)

        frames = np.empty((len(rows), *_FRAME_SHAPE), np.uint8)
        for pool, at, slots in self._by_pool(rows):
            frames[at] = pool.reset(slots)
            assert pool._meter.level_seeds is not None
            self._meter.note_levels(rows[at], pool._meter.level_seeds[slots])
        if self._meter.game_ids is not None:
            self._meter.game_ids[rows] = self._ids[self._game[rows]]
        return frames

    def simulate(self, actions: Any, rows: Rows) -> Step:
        step = self._step_pools(actions, rows)
        if step.truncated.any():
            # EnvPool calls any end on the last permitted step a time-out, even a win.
            won = step.info["prev_level_complete"].astype(bool)
            step = step._replace(terminated=step.terminated | won, truncated=step.truncated & ~won)
        if self._options.use_sequential_levels:  # EnvPool accepts it, but does not act on it.
            step = self._go_on_after_wins(step, rows)
        if len(self._games) > 1:
            games = self._game[rows]
            self._steps_of_game += np.bincount(games, minlength=len(self._games))
            step = step._replace(info={**step.info, "game": np.array(self._games)[games]})
        return step

    def render(self, row: int) -> Frames:
        return self._pools[int(self._pool_key[row])].render(int(self._slot[row]))

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _make_pool(self, game: int, level: int | None, seeds: Sequence[int]) -> EnvPoolEnvs:
        task, settings = envpool_task(self._options, self._games[game], level)
        known_spaces = self.observation_space, self.action_space
        return EnvPoolEnvs(task, settings, seeds, known_spaces, self._threads)

    def _draw_seeds(self, count: int) -> list[int]:
        return list(map(int, self._generator.integers(2**31, size=count)))

    def _use_private_pool(self, row: int, game: int, level: int | None) -> None:
        self._close_private_pool(row)
        key = len(self._games) + row
        self._pools[key] = self._make_pool(
            game, level, self._draw_seeds(1) if level is None else [0]
        )
        self._game[row], self._pool_key[row], self._slot[row] = game, key, 0

    def _close_private_pool(self, row: int) -> None:
        if pool := self._pools.pop(len(self._games) + row, None):
            pool.close()

    def _use_shared_pool(self, row: int) -> None:
        """Among several games, take the one with the fewest envs, and then the fewest steps.

        So all get the same share of the steps, even where their number does not divide the envs.
        """
        self._close_private_pool(row)
        game, slot, count = 0, row, len(self._games)
        if count > 1:
            envs = np.bincount(self._pool_key + 1, minlength=count + 1)[1 : count + 1]
            game = int(np.lexsort((self._generator.random(count), self._steps_of_game, envs))[0])
            taken = self._slot[self._pool_key == game]
            slot = min(set(range(len(taken) + 1)).difference(taken.tolist()))
        self._game[row], self._pool_key[row], self._slot[row] = game, game, slot

    def _by_pool(self, rows: Rows) -> list[tuple[EnvPoolEnvs, Rows, Rows]]:
        """Return each pool of these envs, with their positions in `rows` and their slots in it."""
        keys, slots = self._pool_key[rows], self._slot[rows]
        if len(self._pools) == 1 and len(rows):
            return [(self._pools[0], np.arange(len(rows)), slots)]
        order = np.lexsort((slots, keys))
        groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
        return [(self._pools[int(keys[at[0]])], at, slots[at]) for at in groups if len(at)]

    def _step_pools(self, actions: Any, rows: Rows) -> Step:
        if len(self._pools) == 1:
            return self._pools[0].simulate(actions, rows)
        if len(rows) == 1:
            return self._pools[int(self._pool_key[rows[0]])].simulate(actions, self._slot[rows])
        groups = self._by_pool(rows)
        steps = [pool.simulate(actions[at], slots) for pool, at, slots in groups]
        order = np.concatenate([at for _, at, _ in groups]).argsort()
        *columns, infos = zip(*steps, strict=True)
        observations, rewards, terminated, truncated = (np.concatenate(c)[order] for c in columns)
        info = {key: np.concatenate([each[key] for each in infos])[order] for key in infos[0]}
        return Step(observations, rewards, terminated, truncated, info)

    def _go_on_after_wins(self, step: Step, rows: Rows) -> Step:
        won = np.flatnonzero(step.info["prev_level_complete"])
        if len(won):
            step = step._replace(**{k: getattr(step, k).copy() for k in Step._fields[:4]})
        for at in won:
            row = int(rows[at])
            level = (int(step.info["level_seed"][at]) + _SEQUENTIAL_STRIDE) % LEVELS
            self._use_private_pool(row, int(self._game[row]), level)
            step.observations[at] = self._pools[int(self._pool_key[row])].reset(_ONLY)[0]
            step.terminated[at] = step.truncated[at] = False
        return step
