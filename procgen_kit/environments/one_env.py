"""Calls to one Gymnasium env, with messages for the mistakes that are common in them."""

from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from procgen_kit.environments.conformity import conformed, single_number
from procgen_kit.environments.spaces import reward_shape
from procgen_kit.errors import InputError


def reset_env(env: gymnasium.Env[Any, Any], seed: int | None) -> Any:
    """Reset the env, and refuse an observation that does not fit its space."""
    observation, info = raw_reset(env, seed)
    space = getattr(env, "observation_space", None)  # An env in a process checks its own.
    return (observation if space is None else conformed(space, observation)), info


def step_env(env: gymnasium.Env[Any, Any], action: Any) -> Any:
    """Step the env, refuse an observation that does not fit, and make scalars of the rest."""
    outcome = raw_step(env, action)
    if (space := getattr(env, "observation_space", None)) is None:
        return outcome
    observation, reward, terminated, truncated, info = outcome
    return (
        conformed(space, observation),
        reward if reward_shape(space) else single_number(reward, "reward"),
        single_number(terminated, "terminated"),
        single_number(truncated, "truncated"),
        info,
    )


def raw_reset(env: gymnasium.Env[Any, Any], seed: int | None) -> Any:
    outcome = env.reset(seed=seed)
    if not isinstance(outcome, tuple | list) or len(outcome) != 2:
        raise InputError(
            f"an env's reset should return (observation, info), not {_amount(outcome)}."
            " Old Gym returned the observation alone."
        )
    return outcome


def raw_step(env: gymnasium.Env[Any, Any], action: Any) -> Any:
    outcome = env.step(action)
    if not isinstance(outcome, tuple | list) or len(outcome) != 5:
        raise InputError(
            "an env's step should return observation, reward, terminated, truncated and info,"
            f" not {_amount(outcome)}. Old Gym had one `done` for the two flags."
        )
    return outcome


def draw(env: gymnasium.Env[Any, Any]) -> NDArray[np.uint8]:
    if type(env).render is gymnasium.Env.render:
        raise NotImplementedError(f"{type(env).__name__} has no render method")
    if env.render_mode != "rgb_array":
        # Switched on only now: some envs draw every step once they are made with a render mode.
        env.unwrapped.render_mode = "rgb_array"
    frame: Any = env.render()
    if frame is None:
        raise NotImplementedError("its render method returns no picture")
    return np.asarray(frame)


def _amount(outcome: Any) -> str:
    if isinstance(outcome, tuple | list):
        return f"{len(outcome)} values"
    return f"a {type(outcome).__name__}"
