"""Judging the values that an env returns. Each function raises InputError for the first fault."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from procgen_kit.errors import InputError

Leading = tuple[int, ...]
"""`()` for one env's values, and `(len(rows),)` for a vector's."""


def judge_observation(
    space: Space[Any], value: Any, leading: Leading, name: str = "the observation"
) -> None:
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or value.keys() != space.keys():
            found = f"one with {list(value)}" if isinstance(value, Mapping) else _kind(value)
            raise InputError(f"{name} should be a dict with the keys {list(space)}, not {found}.")
        for key, part in space.items():
            judge_observation(part, value[key], leading, f"{name}[{key!r}]")
    elif isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list) or len(value) != len(space):
            raise InputError(f"{name} should be a tuple of {len(space)}, not {_kind(value)}.")
        for at, part in enumerate(space):
            judge_observation(part, value[at], leading, f"{name}[{at}]")
    else:
        _judge_array(space, _numbers(name, value, leading, space.shape or ()), name)


def judge_outcome(
    reward: Any,
    terminated: Any,
    truncated: Any,
    info: Any,
    leading: Leading,
    agents: tuple[int, ...] = (),
) -> None:
    if not np.isfinite(_numbers("the reward", reward, leading, agents)).all():
        raise InputError(f"the reward should be finite, but is {reward}.")
    for name, flag in (("terminated", terminated), ("truncated", truncated)):
        if _numbers(name, flag, leading).dtype != bool:
            raise InputError(f"{name} should be True or False, not {flag!r:.60}.")
    judge_info(info)
    if leading:
        _judge_columns(info, leading[0], "info")


def judge_info(info: Any) -> None:
    if not isinstance(info, Mapping):
        raise InputError(f"info should be a dict, even an empty one, not {_kind(info)}.")


def _judge_columns(value: Any, count: int, name: str) -> None:
    if isinstance(value, Mapping | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            _judge_columns(part, count, f"{name}[{key!r}]")
    elif not (isinstance(value, list) or np.ndim(value)) or len(value) != count:
        raise InputError(f"{name} should have one entry for each of the {count} envs in `rows`.")


def _numbers(name: str, value: Any, leading: Leading, shape: tuple[int, ...] = ()) -> Any:
    if leading and not isinstance(value, np.ndarray):
        raise InputError(f"{name} of a vector env should be a NumPy array, not {_kind(value)}.")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} should be numeric, not {value!r:.60}.")
    if array.shape != (wanted := (*leading, *shape)):
        should = f"have the shape {wanted}" if wanted else "be a single value"
        hint = " The first axis has one entry for each env in `rows`." if leading else ""
        raise InputError(f"{name} should {should}, but has the shape {array.shape}.{hint}")
    return array


def _judge_array(space: Any, array: Any, name: str) -> None:
    is_box = isinstance(space, spaces.Box)
    if not (np.can_cast(array.dtype, space.dtype) if is_box else array.dtype.kind in "biu"):
        raise InputError(
            f"{name} has the dtype {array.dtype}, but its space says {space.dtype}."
            " Convert it, or change the space."
        )
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinity.")
    if is_box:
        low, high = space.low, space.high
        if array.dtype.kind == "f":  # Doubles travel as float32, so bounds are rounded alike.
            with np.errstate(over="ignore"):
                low, high = low.astype(array.dtype), high.astype(array.dtype)
    else:
        sizes = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", 2)
        low = getattr(space, "start", 0)
        high = low + sizes - 1
    values, low, high = np.broadcast_arrays(array, low, high)
    if (outside := (values < low) | (values > high)).any():
        value, least, most = (each[outside][0] for each in (values, low, high))
        raise InputError(
            f"{name} holds {value:g}, outside its space, which allows {least:g} to {most:g} there."
        )


def _kind(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"
