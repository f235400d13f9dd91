"""EnvPool's C++ envs as a vector env.

The Gymnasium envs use this file and must not import torch, so modules that do are imported late.
"""

from __future__ import annotations

import functools
import importlib
import platform
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from procgen_kit.environments import audit
from procgen_kit.environments.deferred_import import defer_init
from procgen_kit.environments.qt import load_qt
from procgen_kit.environments.vector_env import Rows, Simulator, Step, StepCount
from procgen_kit.errors import InputError, RunError, suggest

if TYPE_CHECKING:
    from procgen_kit.trees import Tree

_COMMON_FAMILIES = ("procgen", "classic_control", "atari", "box2d")
_TINY_FAMILIES = ("classic_control", "toy_text")
"""Their steps are over before a second thread has woken up to share them."""
_NOT_FOR_ATARI = {
    "reward_clip": "would clip the reported score too. Use config.clip_rewards: true instead.",
    "episodic_life": "would restart the game at each lost life. Episodes are whole games here.",
    "zero_discount_on_life_loss": "has no effect here, where episodes are whole games.",
}


class Watcher:
    """A hook that every pool in this process calls. A grade's start-up check overrides it."""

    def on_made(self, task: str, settings: Mapping[str, Any], seeds: list[int]) -> list[int]:
        """Return the seeds that the new pool is to use."""
        return seeds


watcher = Watcher()
all_steps = StepCount()
"""The steps of every pool in this process, even one that a wrapper keeps to itself."""


def import_envpool(task: str | None = None) -> Any:
    """Return `envpool.registration`, which makes pools. It knows every task, or at least `task`.

    Importing all of EnvPool's families takes over a second and 100 MB, for MuJoCo and matplotlib
    among others. So the common ones are tried first, each by itself.
    """
    try:
        load_qt()  # First, since EnvPool remembers that it was missing.
    except RunError:
        if platform.system() != "Linux":  # There, only Procgen cannot do without it.
            raise
    defer_init("envpool")
    registration = importlib.import_module("envpool.registration")
    for module in (*(f"{name}.registration" for name in _COMMON_FAMILIES), "entry"):
        if task not in registration.registry.specs:
            importlib.import_module(f"envpool.{module}")
    return registration


def family(task: str) -> str:
    """Return the task's family, such as `atari` or `procgen`."""
    tasks = import_envpool(task).registry.specs
    if task not in tasks:
        raise InputError(f"EnvPool has no task '{task}'.{suggest(task, tasks)}")
    return str(tasks[task][0]).removeprefix("envpool.")


def task_spec(task: str, settings: Mapping[str, Any]) -> Any:
    if family(task) == "procgen":
        load_qt()
    envpool = import_envpool(task)
    try:
        return envpool.make_spec(task, **settings)
    except TypeError:
        if unknown := sorted(settings.keys() - envpool.make_spec(task).config._fields):
            raise InputError(f"EnvPool's {task} has no setting {', '.join(unknown)}.") from None
        raise


def _true_bounds(space: Space[Any]) -> Space[Any]:
    """Where a task gives no lower bound, EnvPool declares the smallest positive float."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _true_bounds(part)) for key, part in space.items()])
    if not isinstance(space, spaces.Box) or space.low.dtype.kind != "f":
        return space
    dtype: Any = space.dtype
    is_unbounded = np.all(space.low == np.finfo(dtype).tiny)
    return spaces.Box(-np.inf, np.inf, space.shape, dtype) if is_unbounded else space


def _atari_space(config: Any) -> spaces.Box:
    from procgen_kit.environments.spaces import FrameStackSpace

    for key, why in _NOT_FOR_ATARI.items():
        if getattr(config, key):
            raise InputError(f"env_config.{key}: {why}")
    channels = config.stack_num * (1 if config.gray_scale else 3)
    shape = (config.img_height, config.img_width, channels)
    if config.stack_num == 1:
        return spaces.Box(0, 255, shape, np.uint8)
    return FrameStackSpace(shape, config.stack_num)


def _default_threads() -> int:
    from procgen_kit import cpu

    return cpu.threads()


class EnvPoolEnvs(Simulator):
    """One of EnvPool's tasks. `settings` are the keywords of `envpool.make`.

    The pool is made on the first reset. With `known_spaces`, for observations and actions, EnvPool
    is not even imported before then, which keeps `procgen-kit check` quick. `threads` is by
    default this process's share of the cores.
    """

    reset_info: Mapping[str, Any]
    """The `info` of the latest reset, for the envs that it concerned."""

    def __init__(
        self,
        task: str,
        settings: Mapping[str, Any],
        seeds: Sequence[int],
        known_spaces: tuple[Space[Any], Space[Any]] | None = None,
        threads: int | None = None,
    ) -> None:
        self._task, self._settings, self._threads = task, dict(settings), threads
        self._seeds = watcher.on_made(task, settings, list(seeds))
        self._audit: audit.AuditWriter | None = None
        if not known_spaces and family(task) in _TINY_FAMILIES:
            self._threads = threads or 1
        is_atari = not known_spaces and family(task) == "atari"
        # EnvPool's Procgen games accept this setting, but never cut an episode off.
        is_procgen_id = not known_spaces and family(task) == "procgen"
        self._step_limit = settings.get("max_episode_steps") if is_procgen_id else None
        if known_spaces:
            load_qt()
            observed, actions = known_spaces
        else:
            with warnings.catch_warnings(action="ignore"):  # About float64 bounds of float32 boxes.
                spec = task_spec(task, settings)
                observed, actions = spec.gymnasium_observation_space, spec.gymnasium_action_space
        shape = observed.shape or ()
        self._channels_first = (
            len(shape) == 3 and observed.dtype == np.uint8 and np.argmin(shape) == 0
        )
        if is_atari:
            self._channels_first, observed = True, _atari_space(spec.config)
        elif self._channels_first:
            channels, *size = shape
            observed = spaces.Box(0, 255, (*size, channels), np.uint8)
        super().__init__(len(seeds), _true_bounds(observed), actions)
        if is_atari:
            self.frames_per_second = 60 / spec.config.frame_skip

    @functools.cached_property
    def _pool(self) -> Any:
        self._audit = audit.writer()
        if self._audit:
            self._audit.note_pool(self._task, self._settings)
        with warnings.catch_warnings(action="ignore"):
            pool = import_envpool(self._task).make_gymnasium(
                self._task,
                num_envs=self.num_envs,
                num_threads=min(self.num_envs, self._threads or _default_threads()),
                seed=self._seeds,
                **self._settings,
            )
            _ = pool.observation_space  # Built and cached here, where its warning is silenced.
        return pool

    def reset(self, rows: Rows) -> Tree:
        observations, info = self._pool.reset(rows.astype(np.int32))
        self.reset_info = info
        if "level_seed" in info:
            self._meter.note_levels(rows, info["level_seed"])
        return self._arrange(observations)

    def simulate(self, actions: Tree, rows: Rows) -> Step:
        all_steps.add(len(rows))
        pool = self._pool
        if self._audit:
            self._audit.add(len(rows))
        # A pool would spend the step after an episode's end on a reset. Callers reset first.
        observations, rewards, terminated, truncated, info = pool.step(actions, rows)
        del info["players"]
        if self._step_limit:
            truncated = truncated | ((info["elapsed_step"] >= self._step_limit) & ~terminated)
        return Step(self._arrange(observations), rewards, terminated, truncated, info)

    def render(self, row: int) -> NDArray[np.uint8]:
        self._pool._render_mode = "rgb_array"
        return np.asarray(self._pool.render([row])[0])

    def close(self) -> None:
        if pool := self.__dict__.pop("_pool", None):
            pool.close()

    def _arrange(self, observations: Tree) -> Tree:
        return observations.transpose(0, 2, 3, 1) if self._channels_first else observations
