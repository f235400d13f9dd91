"""Procgen's actions under the names of their keys, and the action that pressed keys mean."""

from collections.abc import Sequence

ACTIONS = (
    *("LEFT+DOWN", "LEFT", "LEFT+UP", "DOWN", "NOOP", "UP", "RIGHT+DOWN", "RIGHT", "RIGHT+UP"),
    *("D", "A", "W", "S", "Q", "E"),
)
"""In the order of the games' 15 actions."""
KEYS = ("LEFT", "RIGHT", "UP", "DOWN", "D", "A", "W", "S", "Q", "E")
_ARROWS = KEYS[:4]
_MOVE = dict.fromkeys(_ARROWS, "move")
_WALK = {"LEFT": "move", "RIGHT": "move"}
_JUMP = _WALK | {"UP": "jump", "DOWN": "drop"}
_MEANINGS = {
    "bossfight": _MOVE | {"D": "fire"},
    "caveflyer": {"LEFT": "turn", "RIGHT": "turn", "UP": "thrust", "DOWN": "reverse", "D": "fire"},
    "climber": _WALK | {"UP": "jump"},
    "coinrun": _JUMP,
    "dodgeball": _MOVE | {"D": "throw"},
    "fruitbot": _WALK | {"D": "fire a key"},
    "jumper": _WALK | {"UP": "jump"},
    "ninja": _WALK
    | {"UP": "charge a jump"}
    | {"D": "throw ahead", "A": "throw high", "W": "throw up", "S": "throw low"},
    "plunder": _WALK | {"D": "fire"},
    "starpilot": _MOVE | {"D": "fire right", "A": "fire left"},
}


def key_meanings(game: str) -> dict[str, str]:
    """Return what each key does in a game, leaving out the keys that it does not need."""
    return _MEANINGS.get(game, _MOVE)


class Keyboard:
    """The keys that are down. A tap between two steps still counts for the next one."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self._tapped: list[str] = []

    def hold(self, keys: Sequence[str]) -> bool:
        """Note the keys that are down now, oldest first, and return whether any is new."""
        new = [key for key in keys if key not in self._held]
        self._held, self._tapped = list(keys), [*self._tapped, *new]
        return bool(new)

    def forget_taps(self) -> None:
        self._tapped = []

    def next_action(self, actions: Sequence[str]) -> int:
        """Return the index in `actions` that the keys mean. Where two conflict, the newer wins."""
        keys = [*(key for key in self._held if key not in self._tapped), *self._tapped]
        self.forget_taps()
        horizontal = [key for key in keys if key in ("LEFT", "RIGHT")][-1:]
        vertical = [key for key in keys if key in ("UP", "DOWN")][-1:]
        for key in reversed(keys):
            for name in ("+".join(horizontal + vertical) if key in _ARROWS else key, key):
                if name in actions:
                    return actions.index(name)
        return actions.index("NOOP")
