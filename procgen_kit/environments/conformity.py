"""Checks, cheap enough for every step, that nothing an env returns is changed by being stored."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from procgen_kit.environments.verdicts import Leading, judge_observation
from procgen_kit.errors import InputError


def conformed(
    space: Space[Any], value: Any, leading: Leading = (), name: str = "the env's observation"
) -> Any:
    """Return `value` as arrays of the space's shapes, or raise InputError if a cast would alter it.

    Axes of length 1 may differ, and so may the precision of floats. A Box's bounds are left to
    `check-env`, since many envs pass them and learners get such values intact.
    """
    if space.shape is None:
        return _conformed_parts(space, value, leading, name)
    shape, array = (*leading, *space.shape), value
    if not (type(value) is np.ndarray and value.shape == shape and value.dtype == space.dtype):
        array = _without_loss(space, value, shape)
    elif type(space) is not spaces.Discrete and type(space) is not spaces.MultiDiscrete:
        return value
    if array is None or not _are_valid_choices(space, array):
        judge_observation(space, value, leading, name)
        raise InputError(f"{name} does not fit its space, {space}.")
    return array


def single_number(value: Any, name: str) -> Any:
    """Return a reward or a flag as a scalar, also if it comes as an array with one entry."""
    if isinstance(value, int | float | np.generic):
        return value
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise InputError(f"the env's {name} should be one number, not {value!r:.60}.")
    return array.item()


def _conformed_parts(space: Any, value: Any, leading: Leading, name: str) -> Any:
    if isinstance(space, spaces.Dict):
        if isinstance(value, Mapping) and all(key in value for key in space.spaces):
            return {
                key: conformed(part, value[key], leading, f"{name}[{key!r}]")
                for key, part in space.spaces.items()
            }
    elif isinstance(value, tuple | list | np.ndarray) and len(value) == len(space):
        return tuple(
            conformed(part, value[at], leading, f"{name}[{at}]") for at, part in enumerate(space)
        )
    return judge_observation(space, value, leading, name)  # It raises, and says what is wrong.


def _without_loss(space: Any, value: Any, shape: tuple[int, ...]) -> Any:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    if array.dtype.kind not in "biuf":
        return None
    if array.shape != shape:
        if array.squeeze().shape != tuple(size for size in shape if size != 1):
            return None
        array = array.reshape(shape)
    if space.dtype.kind == "f":
        return array if array.dtype.kind == "f" else array.astype(space.dtype)
    with np.errstate(invalid="ignore"):
        cast = array.astype(space.dtype, copy=False)
    return cast if cast is array or (cast == array).all() else None


def _are_valid_choices(space: Any, array: Any) -> bool:
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return True
    count: Any = space.n if isinstance(space, spaces.Discrete) else space.nvec
    last = space.start + (count - 1)
    return bool(((array >= space.start) & (array <= last)).all())
