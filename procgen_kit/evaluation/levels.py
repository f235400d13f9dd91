"""Which game and level each episode of a rollout plays."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from procgen_kit.environments.faults import layers
from procgen_kit.environments.python_envs import PythonEnvs
from procgen_kit.environments.vector_env import VectorEnv
from procgen_kit.errors import InputError
from procgen_kit.games.options import checked_level
from procgen_kit.games.vector import ProcgenEnvs

Assigner = Callable[[int, int], None]
"""Takes an env's row and an episode's number, before that env is reset for that episode."""

_MOST_LEVELS = 1_000_000
_RANGE = re.compile(r"\s*([0-9]{1,20})\s*(?:-\s*([0-9]{1,20})\s*)?")


def parse_levels(text: str) -> Iterable[int]:
    """Return the levels of a text such as `0-199,512`. A range includes both of its ends."""
    ranges = []
    for part in text.split(","):
        if not (match := _RANGE.fullmatch(part)):
            raise InputError(f"{part!r:.60} is neither a level nor a range, as in 0-199,512.")
        first, last = checked_level(int(match[1])), checked_level(int(match[2] or match[1]))
        if last < first:
            raise InputError(f"the range {first}-{last} ends before it begins.")
        ranges.append(range(first, last + 1))
    return itertools.chain(*ranges)


def checked_levels(levels: Iterable[int], env_config: Mapping[str, Any]) -> list[int]:
    """Return the levels in their order, each once. `env_config` has the changes made with them."""
    if keys := sorted(env_config.keys() & {"num_levels", "start_level"}):
        raise InputError(f"env_config.{keys[0]} chooses levels too. Keep one of them.")
    if isinstance(levels, str) or not isinstance(levels, Iterable):
        raise InputError(f"should be level numbers, such as range(200), not {levels!r:.60}.")
    given = list(itertools.islice(levels, _MOST_LEVELS + 1))
    if not 0 < len(given) <= _MOST_LEVELS:
        raise InputError(f"should name from 1 to {_MOST_LEVELS:,} levels.")
    return list(dict.fromkeys(map(checked_level, given)))


def assign_nothing(row: int, episode: int) -> None:
    """Leave the game and the level to the env."""


def episode_assigner(
    env: VectorEnv, games: Sequence[str], levels: Sequence[int] | None
) -> Assigner:
    """Return an assigner under which the games take turns, each going through `levels` in order."""
    if not levels and len(games) == 1:
        return assign_nothing

    def assign(row: int, episode: int) -> None:
        turn, game = divmod(episode, len(games))
        procgen, own_row = _procgen_beneath(env, row)
        level = levels[turn % len(levels)] if levels else None
        procgen.choose(own_row, level, games[game] if len(games) > 1 else None)

    assign(0, 0)  # So that an env that cannot comply says so at once.
    return assign


def _procgen_beneath(env: VectorEnv, row: int) -> tuple[ProcgenEnvs, int]:
    """Return the games beneath the wrappers of env `row`, and its row among them."""
    *_, game = layers(env)
    if isinstance(game, PythonEnvs) and (old_style := game._slots[row].game):
        return _procgen_beneath(old_style, 0)
    if not isinstance(game, ProcgenEnvs):
        raise InputError(
            "levels and games can be chosen only in the kit's Procgen or a wrapper around it, but"
            f" this env is a {type(game).__name__}. If the workspace has older copies of"
            " envs/procgen_env_wrapper.py and reduced_actions.py, delete them."
        )
    return game, row
