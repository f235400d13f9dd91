"""Plain pictures, for games whose own drawing needs a window or is too slow for a video."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

Colour = tuple[int, int, int]
TEAM_COLOURS: tuple[Colour, ...] = (
    *((60, 130, 240), (240, 80, 60), (250, 200, 40)),
    *((170, 90, 220), (60, 200, 200), (240, 140, 190)),
)
_PIXELS_ACROSS = 480


class Canvas:
    """A field in the game's units, with y pointing up."""

    def __init__(
        self, left: float, bottom: float, width: float, height: float, colour: Colour = (15, 20, 25)
    ) -> None:
        self._left, self._top, self._scale = left, bottom + height, _PIXELS_ACROSS / width
        self._image = Image.new("RGB", (_PIXELS_ACROSS, round(height * self._scale)), colour)
        self._pen = ImageDraw.Draw(self._image)

    def box(self, x: float, y: float, width: float, height: float, colour: Colour) -> None:
        self._pen.rectangle(self._around(x, y, width / 2, height / 2), colour)

    def disc(self, x: float, y: float, radius: float, colour: Colour) -> None:
        self._pen.ellipse(self._around(x, y, radius, radius), colour)

    def dome(self, x: float, y: float, radius: float, colour: Colour) -> None:
        self._pen.pieslice(self._around(x, y, radius, radius), 180, 360, colour)

    def pixels(self) -> NDArray[np.uint8]:
        return np.array(self._image)

    def _around(self, x: float, y: float, across: float, up: float) -> list[float]:
        x, y = x - self._left, self._top - y
        return [edge * self._scale for edge in (x - across, y - up, x + across, y + up)]
