"""The games and their score ranges as this kit ships them, whatever a workspace lays over them."""

import functools
import runpy
from typing import Any

from procgen_kit.plugins import workspace


@functools.cache
def games() -> dict[str, Any]:
    return dict(runpy.run_path(str(workspace.DEFAULT / "envs/procgen_games.py"))["GAMES"])


def normalized(value: float, game: str, mode: str = "easy") -> float | None:
    if game not in games() or mode not in ("easy", "hard"):
        return None
    low, high = getattr(games()[game], mode)
    return float((value - low) / (high - low))
