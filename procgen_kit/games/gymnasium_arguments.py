"""Checks of the arguments that the Gymnasium env and the Gymnasium vector env share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from procgen_kit.errors import InputError, suggest
from procgen_kit.games.facts import NUM_ACTIONS
from procgen_kit.games.options import GameOptions


def game_options(keywords: Mapping[str, Any], render_mode: str | None) -> GameOptions:
    """Validate the keywords of `gymnasium.make`. As in OpenAI's package, `hard` is the default."""
    if render_mode not in (None, "rgb_array"):
        raise InputError(f"render_mode: should be 'rgb_array' or None, but is {render_mode!r}.")
    values = {"distribution_mode": "hard", **keywords}
    for key in ("debug", "debug_mode"):
        if values.pop(key, None):
            raise InputError(f"{key}: needs a debug build of the games, which EnvPool lacks.")
    options = GameOptions.parse(values, "")
    if len(options.games) > 1:
        raise InputError("env_name: a Gymnasium env plays one game. Make one env for each.")
    return options


def reset_options(options: Mapping[str, Any] | None, *known: str) -> list[Any]:
    """Return the value of each known option of `reset`, or None. Any other is an error."""
    for key in options or ():
        if key not in known:
            raise InputError(f"reset: unknown option {key!r}.{suggest(str(key), known)}")
    return [(options or {}).get(key) for key in known]


def checked_actions(actions: Any, count: int) -> NDArray[np.int32]:
    """Return `[count]` actions. EnvPool would take any number, and end the episode at -1."""
    array = np.asarray(actions).reshape(-1)
    is_whole = len(array) == count and array.dtype.kind in "iu"
    if not is_whole or array.min() < 0 or array.max() >= NUM_ACTIONS:
        raise InputError(
            f"step: takes {count} action{'s' * (count > 1)} from 0 to {NUM_ACTIONS - 1},"
            f" not {array.tolist()!r:.60}."
        )
    return array.astype(np.int32)
