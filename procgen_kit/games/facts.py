"""Facts about the 16 games (Cobbe et al., 2020). Score ranges are openai/train-procgen's."""

from typing import Literal, NamedTuple

Mode = Literal["easy", "hard", "extreme", "memory", "exploration"]


class Game(NamedTuple):
    easy: tuple[float, float]
    """The returns that normalise to 0 and to 1."""
    hard: tuple[float, float]
    other_modes: tuple[Mode, ...] = ()


GAMES = {
    "bigfish": Game((1, 40), (0, 40)),
    "bossfight": Game((0.5, 13), (0.5, 13)),
    "caveflyer": Game((3.5, 12), (2, 13.4), ("memory", "exploration")),
    "chaser": Game((0.5, 13), (0.5, 14.2), ("extreme",)),
    "climber": Game((2, 12.6), (1, 12.6), ("exploration",)),
    "coinrun": Game((5, 10), (5, 10), ("exploration",)),
    "dodgeball": Game((1.5, 19), (1.5, 19), ("extreme", "memory")),
    "fruitbot": Game((-1.5, 32.4), (-0.5, 27.2)),
    "heist": Game((3.5, 10), (2, 10), ("memory", "exploration")),
    "jumper": Game((1, 10), (1, 10), ("memory", "exploration")),
    "leaper": Game((1.5, 10), (1.5, 10), ("extreme", "exploration")),
    "maze": Game((5, 10), (4, 10), ("memory", "exploration")),
    "miner": Game((1.5, 13), (1.5, 20), ("memory",)),
    "ninja": Game((3.5, 10), (2, 10), ("exploration",)),
    "plunder": Game((4.5, 30), (3, 30)),
    "starpilot": Game((2.5, 64), (1.5, 35), ("extreme",)),
}
GAME_NAMES = tuple(GAMES)
"""A game's id is its index here. Checkpoints store ids, so the order is fixed."""

LEVELS = 2**31 - 1
"""Level seeds are below this."""
FRAMES_PER_SECOND = 15
NUM_ACTIONS = 15


def normalized(value: float, game: str, mode: str = "easy") -> float | None:
    """Return a return as a share of the game's range, or None where there is no agreed range."""
    if game not in GAMES or mode not in ("easy", "hard"):
        return None
    low, high = getattr(GAMES[game], mode)
    return float((value - low) / (high - low))
