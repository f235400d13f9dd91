"""Successors of retired env ids."""

import re
from typing import Any

import gymnasium

from procgen_kit.environments.pools import import_envpool
from procgen_kit.errors import InputError, notify
from procgen_kit.plugins import registry

_ATARI = re.compile(r"ALE/(\w+)-v5|(\w+?)(?:NoFrameskip|Deterministic)?-v[04]")
_ATARI_RAM = re.compile(r"(?:ALE/)?(\w+)-ram(?:NoFrameskip|Deterministic)?-v[045]")
_PROCGEN = re.compile(r"procgen:(procgen-\w+-v0)")
_VERSIONED = re.compile(r"([\w-]+)-v(\d{1,3})")


def successor(env: str) -> tuple[str, dict[str, Any] | None]:
    """Return the id to use and, if `env` was one of Gym's Atari ids, the env_config it implies."""
    if registry.find("envs", env):
        return env, None
    if match := _PROCGEN.fullmatch(env):
        return match[1], None
    if env in (tasks := import_envpool(env).registry.specs):
        return env, None
    match = None if env == "Blackjack-v0" else _ATARI.fullmatch(env)  # Gym's own card game.
    if match and is_atari(game := f"{match[1] or match[2]}-v5"):
        notify(f"{env} is played as EnvPool's {game}, with whole games as episodes.")
        settings: dict[str, Any] = {}
        if not env.endswith("-v4"):
            settings["repeat_action_probability"] = 0.25
        if env.startswith("SpaceInvadersDeterministic"):
            settings["frame_skip"] = 3
        return game, settings
    if (match := _ATARI_RAM.fullmatch(env)) and is_atari(game := f"{match[1]}-v5"):
        raise InputError(
            f"{env} is retired. For Atari's RAM, write `env: partly_observed_atari`, and in"
            f" env_config `task: {game}`, `num_frames: 1`, and 0 for noise, blank_probability and"
            " repeat_probability."
        )
    if (match := _VERSIONED.fullmatch(env)) and not _is_current(env):
        for version in range(int(match[2]) + 1, int(match[2]) + 6):
            if (newer := f"{match[1]}-v{version}") in tasks or _is_current(newer):
                notify(f"{env} is retired, so its successor {newer} is used. Scores may differ.")
                return newer, None
    return env, None


def is_atari(env: str) -> bool:
    """Return whether `env` names one of EnvPool's Atari games."""
    if registry.find("envs", env):
        return False
    tasks = import_envpool(env).registry.specs
    return env in tasks and tasks[env][0] == "envpool.atari"


def _is_current(env: str) -> bool:
    """Gymnasium keeps some retired ids, with a function that only raises an error."""
    spec = gymnasium.registry.get(env)
    return spec is not None and "raise" not in getattr(spec.entry_point, "__name__", "")
