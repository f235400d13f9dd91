"""Gym's old interface, in which `reset` returns an observation and `step` returns four values."""

import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from procgen_kit.environments.python_envs import current_slot
from procgen_kit.environments.vector_env import VectorEnv
from procgen_kit.seeding import fresh_seed
from procgen_kit.trees import take

_ONLY = np.arange(1)


class Env:
    metadata: dict[str, Any] = {"render.modes": []}
    reward_range = (-np.inf, np.inf)
    spec = None
    observation_space: Any
    action_space: Any

    @property
    def unwrapped(self) -> Any:
        return self

    def seed(self, seed: int | None = None) -> None:
        """Seeds come from the experiment."""

    def close(self) -> None:
        """Nothing to release."""


class Wrapper:
    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, **kwargs: Any) -> Any:
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        return self.env.step(action)

    def close(self) -> None:
        self.env.close()


class ObservationWrapper(Wrapper):
    def reset(self, **kwargs: Any) -> Any:
        return self.observation(self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(action)
        return self.observation(observation), *rest


class RewardWrapper(Wrapper):
    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.env.step(action)
        return observation, self.reward(reward), *rest


class ActionWrapper(Wrapper):
    def step(self, action: Any) -> Any:
        return self.env.step(self.action(action))


def provide_gym() -> None:
    """Without the `gym` package, whose last release dropped this interface, these stand in."""
    if "gym" in sys.modules or importlib.util.find_spec("gym"):
        return
    gym = ModuleType("gym")
    classes = (Env, Wrapper, ObservationWrapper, RewardWrapper, ActionWrapper)
    vars(gym).update({each.__name__: each for each in classes})
    vars(gym).update(spaces=spaces, Space=spaces.Space, core=gym, __path__=[], __version__="0.17.2")
    gym.__spec__ = importlib.machinery.ModuleSpec("gym", None, is_package=True)
    sys.modules.update({"gym": gym, "gym.core": gym, "gym.spaces": spaces})


class OldGymGame(Env):
    """One env of a `VectorEnv` behind the old interface.

    It reports each of its steps to the runner directly, so that wrappers around it can neither
    overspend the budget nor change the score.
    """

    def __init__(self, make: Any) -> None:
        """`make(seeds)` builds the `VectorEnv`."""
        self._seat = current_slot.get()
        self._game: VectorEnv = make([self._seat.seed if self._seat else fresh_seed()])
        if self._seat:
            self._seat.game = self._game
        self.observation_space = self._game.observation_space
        self.action_space = self._game.action_space
        self._has_ended = True

    def reset(self) -> Any:
        observation, self._has_ended = take(self._game.reset(_ONLY), 0), False
        levels = self._game._meter.level_seeds
        if self._seat and levels is not None:
            self._seat.meter.note_levels(np.array([self._seat.row]), levels)
        return observation

    def step(self, action: Any) -> tuple[Any, float, bool, dict[str, Any]]:
        if self._has_ended:  # OpenAI's games played on without a reset.
            self.reset()
        if self._seat:
            self._seat.meter.charge(np.array([self._seat.row]))
        step = self._game.step(np.asarray(action).reshape(1, *self.action_space.shape), _ONLY)
        reward, info = float(step.rewards[0]), take(dict(step.info), 0)
        if self._seat:
            self._seat.meter.returns[self._seat.row] += reward
        self._has_ended = bool(step.terminated[0] or step.truncated[0])
        if step.truncated[0]:
            info["TimeLimit.truncated"] = True
        return take(step.observations, 0), reward, self._has_ended, info

    def render(self, mode: str = "rgb_array") -> Any:
        return self._game.render(0)

    def close(self) -> None:
        self._game.close()


class FromOldGym(gymnasium.Env[Any, Any]):
    render_mode = "rgb_array"

    def __init__(self, env: Any) -> None:
        self._env = env
        self.observation_space = _current(env.observation_space)
        self.action_space = _current(env.action_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None and hasattr(self._env, "seed"):
            self._env.seed(seed)
        return self._env.reset(), {}

    def step(self, action: Any) -> Any:
        observation, reward, done, info = self._env.step(action)
        truncated = bool(done and info.get("TimeLimit.truncated"))
        return observation, reward, done and not truncated, truncated, info

    def render(self) -> Any:
        return self._env.render(mode="rgb_array")

    def close(self) -> None:
        self._env.close()


def _current(space: Any) -> Any:
    """A space of the real `gym` package as Gymnasium's."""
    kind = type(space).__name__
    if isinstance(space, spaces.Space):
        return space
    if kind == "Box":
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if kind == "Dict":
        return spaces.Dict({key: _current(part) for key, part in space.spaces.items()})
    if kind == "Tuple":
        return spaces.Tuple(map(_current, space.spaces))
    return getattr(spaces, kind)(space.nvec if kind == "MultiDiscrete" else space.n)
