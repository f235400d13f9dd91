"""The colours and the text handling that all plots share."""

import re
import textwrap
from collections.abc import Mapping
from typing import Any

# Okabe and Ito's palette for colour-blind readers, without its yellow, which is faint on white.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_LINES = ("-", "--", "-.", ":")
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""The properties with which Matplotlib draws text as it is."""


def line_style(number: int) -> dict[str, Any]:
    """Return the colour of the method with this place. Dashes tell apart those after the 7th."""
    lap, place = divmod(number, len(COLORS))
    return {"color": COLORS[place], "linestyle": _LINES[lap % len(_LINES)]}


def natural_order(name: str) -> list[Any]:
    """Return a sort key that compares the numbers in a name by value."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)", name)
    return [float(part) if at % 2 else part for at, part in enumerate(parts)]


def printable(name: object) -> str:
    """Replace control characters, which neither SVG nor LaTeX can hold."""
    return "".join(letter if letter.isprintable() else " " for letter in str(name))


def wrapped(name: object, width: int) -> str:
    return textwrap.fill(printable(name), max(width, 8))


def add_legend(parent: Any, lines: Mapping[str, Any], width: int, **options: Any) -> Any:
    """Add a legend to an axis or a figure, with its labels wrapped and drawn as they are."""
    # Labels are set afterwards, since Matplotlib would drop one that begins with an underscore.
    legend = parent.legend(list(lines.values()), ["-"] * len(lines), frameon=False, **options)
    for text, label in zip(legend.get_texts(), lines, strict=True):
        text.set(text=wrapped(label, width), **LITERAL)
    return legend
