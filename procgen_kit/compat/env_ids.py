"""Successors of retired env ids."""

import re

import gymnasium

from procgen_kit.environments.pools import import_envpool
from procgen_kit.errors import notify
from procgen_kit.plugins import registry

_ATARI = re.compile(r"ALE/(\w+)-v5|(\w+?)(?:NoFrameskip|Deterministic)?-v[04]")
_VERSIONED = re.compile(r"([\w-]+)-v(\d{1,3})")


def successor(env: str) -> tuple[str, bool]:
    """The id to use, and whether `env` was an Atari id, whose rewards RLlib used to clip."""
    if registry.find("envs", env):
        return env, False
    tasks = import_envpool().registration.registry.specs
    if env in tasks:
        return env, False
    if match := _ATARI.fullmatch(env):
        game = f"{match[1] or match[2]}-v5"
        if game in tasks and tasks[game][0] == "envpool.atari":
            notify(
                f"{env} is played as EnvPool's {game}: 4 stacked grey frames, 4 frames to a step,"
                " and whole games as episodes."
            )
            return game, True
    if (match := _VERSIONED.fullmatch(env)) and not _is_current(env):
        for version in range(int(match[2]) + 1, int(match[2]) + 6):
            if (newer := f"{match[1]}-v{version}") in tasks or _is_current(newer):
                notify(f"{env} is retired, so its successor {newer} is used. Scores may differ.")
                return newer, False
    return env, False


def _is_current(env: str) -> bool:
    """Gymnasium keeps some retired ids, with a function that only raises an error."""
    spec = gymnasium.registry.get(env)
    return spec is not None and "raise" not in getattr(spec.entry_point, "__name__", "")
