"""Registering the games with Gymnasium without importing it, which would slow down every command.

`gymnasium.make("procgen_kit:...")` imports `procgen_kit`, but that runs nothing if it was imported
before. So where `procgen_kit` comes first, the games are registered when Gymnasium is imported.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from procgen_kit.games.facts import GAMES


def register_with_gymnasium() -> None:
    """Register `procgen-<game>-v0` for each game, now or as soon as Gymnasium is imported."""
    if gymnasium := sys.modules.get("gymnasium"):
        _register(gymnasium)
    else:
        sys.meta_path.insert(0, _GymnasiumFinder())


def _register(gymnasium: ModuleType) -> None:
    for game in GAMES:
        gymnasium.register(
            f"procgen-{game}-v0",
            entry_point="procgen_kit.games.gymnasium_env:ProcgenEnv",
            vector_entry_point="procgen_kit.games.gymnasium_vector_env:ProcgenVectorEnv",
            kwargs={"env_name": game},
        )


class _GymnasiumFinder:
    """An import hook that finds Gymnasium as usual, and registers the games once it has loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "gymnasium" else None
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_register(module: ModuleType) -> None:
                load(module)
                _register(module)

            vars(spec.loader)["exec_module"] = load_and_register
        return spec
