"""The games and their score ranges as this kit ships them, whatever a workspace lays over them."""

from typing import Any

from procgen_kit.games.facts import GAMES


def games() -> dict[str, Any]:
    return GAMES


def normalized(value: float, game: str, mode: str = "easy") -> float | None:
    if game not in games() or mode not in ("easy", "hard"):
        return None
    low, high = getattr(games()[game], mode)
    return float((value - low) / (high - low))
