"""One game as a native Gymnasium vector env, which steps all its envs in one call to EnvPool."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from pydantic import NonNegativeInt, PositiveInt

from procgen_kit.environments.vector_env import Rows
from procgen_kit.errors import InputError
from procgen_kit.games.gymnasium_arguments import checked_actions, game_options, reset_options
from procgen_kit.games.gymnasium_env import INFO_KEYS, ProcgenEnv
from procgen_kit.games.vector import Frames, ProcgenEnvs
from procgen_kit.options import Options


class _VectorOptions(Options):
    num_envs: PositiveInt
    num_threads: NonNegativeInt
    autoreset_mode: AutoresetMode


class ProcgenVectorEnv(gymnasium.vector.VectorEnv[Frames, Any, Any]):
    """`gymnasium.make_vec("procgen_kit:procgen-coinrun-v0", num_envs=64)`.

    Args:
        num_envs: The size of each batch.
        autoreset_mode: Any of Gymnasium's three. The default is Gymnasium's too.
        render_mode: `rgb_array` or None.
        rand_seed: Seeds the levels until `reset` is given a seed.
        num_threads: How many threads step the games.
        **options: Those of OpenAI's package, such as `distribution_mode` and `num_levels`.
    """

    metadata = ProcgenEnv.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        rand_seed: int | None = None,
        num_threads: int = 4,
        **options: Any,
    ) -> None:
        given = {"num_envs": num_envs, "num_threads": num_threads, "autoreset_mode": autoreset_mode}
        own = _VectorOptions.parse(given, "")
        self.options, self.render_mode = game_options(options, render_mode), render_mode
        self.num_envs, self.autoreset_mode = own.num_envs, own.autoreset_mode
        self.metadata = self.metadata | {"autoreset_mode": self.autoreset_mode}
        self._threads, self._rows = max(1, own.num_threads), np.arange(self.num_envs)
        self._games = self._make_games(rand_seed)
        self.single_observation_space = self._games.observation_space
        self.single_action_space = self._games.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._frames = np.zeros(self.observation_space.shape or (), np.uint8)
        self._info = {key: np.zeros(self.num_envs, np.int64) for key in INFO_KEYS}
        self._ended = np.zeros(self.num_envs, bool)
        self._has_begun = False

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Frames, dict[str, Any]]:
        """Begin an episode in each env, or in those of `options["reset_mask"]`.

        `options["level_seed"]` is one level for all envs, or one for each. It holds for this reset.
        """
        levels, mask = reset_options(options, "level_seed", "reset_mask")
        is_reset = np.ones(self.num_envs, bool)
        if mask is not None:
            is_reset = np.array(self._for_each_env(mask, "reset_mask"), bool)
        if not is_reset.all() and (seed is not None or not self._has_begun):
            raise InputError("reset_mask: the first reset, and one with a seed, is of every env.")
        games = self._games if seed is None else self._make_games(seed)
        games.unchoose()
        if levels is not None:
            for row, level in enumerate(self._for_each_env(levels, "level_seed")):
                games.choose(row, level)
        if games is not self._games:  # A pool cannot be seeded again.
            self._games.close()
        self._games, self._has_begun = games, True
        self._begin(self._rows[is_reset])
        games.unchoose()
        return self._frames.copy(), self._infos(is_reset)

    def step(self, actions: Any) -> tuple[Frames, Any, Any, Any, dict[str, Any]]:
        count, mode = self.num_envs, self.autoreset_mode
        if not self._has_begun or (mode is AutoresetMode.DISABLED and self._ended.any()):
            raise gymnasium.error.ResetNeeded("An env has no episode in progress. Call reset.")
        actions = checked_actions(actions, count)
        rewards, everyone = np.zeros(count), np.ones(count, bool)
        terminated, truncated = np.zeros(count, bool), np.zeros(count, bool)
        rows = self._rows[~self._ended]
        self._begin(self._rows[self._ended])
        if len(rows):
            step = self._games.simulate(actions[rows], rows)
            self._frames[rows], rewards[rows], terminated[rows], truncated[rows] = step[:4]
            for key, values in self._info.items():
                values[rows] = step.info[key]
        self._ended = terminated | truncated
        final = {}
        if mode is AutoresetMode.SAME_STEP and self._ended.any():
            final = self._final_infos(self._ended)
            self._begin(self._rows[self._ended])
        return self._frames.copy(), rewards, terminated, truncated, self._infos(everyone) | final

    def render(self) -> Any:
        """Return each env's current 64 by 64 frame, if there is a `render_mode`."""
        return tuple(self._frames.copy()) if self.render_mode else None

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "_games"):  # Gymnasium also closes an env whose arguments were refused.
            self._games.close()
        self._has_begun = False

    def _make_games(self, seed: int | Sequence[int] | None) -> ProcgenEnvs:
        if seed is None or np.ndim(seed) == 0:
            super().reset(seed=seed)  # type: ignore[arg-type]
            seeds = self.np_random.integers(2**31, size=self.num_envs).tolist()
        else:
            each = map(np.random.default_rng, self._for_each_env(seed, "seed"))
            seeds = [int(generator.integers(2**31)) for generator in each]
        return ProcgenEnvs(self.options, seeds, self._threads)

    def _for_each_env(self, values: Any, name: str) -> list[Any]:
        if np.shape(values) not in ((), (self.num_envs,)):
            raise InputError(
                f"{name}: should have one value for each of {self.num_envs} envs,"
                f" but has the shape {list(np.shape(values))}."
            )
        return list(np.broadcast_to(values, self.num_envs).tolist())

    def _begin(self, rows: Rows) -> None:
        if len(rows):
            self._frames[rows], self._ended[rows] = self._games.reset(rows), False
            levels = self._games._meter.level_seeds
            assert levels is not None
            self._info["level_seed"][rows] = self._info["prev_level_seed"][rows] = levels[rows]
            self._info["prev_level_complete"][rows] = 0

    def _infos(self, mask: Any) -> dict[str, Any]:
        """Return the infos in Gymnasium's vector layout, where each key has a mask `_key`."""
        masks = {f"_{key}": mask.copy() for key in self._info}
        return {key: values.copy() for key, values in self._info.items()} | masks

    def _final_infos(self, ended: Any) -> dict[str, Any]:
        frames = np.full(self.num_envs, None)
        for row in np.flatnonzero(ended):
            frames[row] = self._frames[row].copy()
        masks = {"_final_obs": ended.copy(), "_final_info": ended.copy()}
        return {"final_obs": frames, "final_info": self._infos(ended), **masks}
