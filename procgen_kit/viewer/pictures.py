"""Frames as PNG, which is how episodes keep them and the page receives them."""

import base64
import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def to_png(picture: NDArray[np.uint8]) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(picture)).save(stream, "png", compress_level=1)
    return stream.getvalue()


def from_png(png: bytes) -> NDArray[np.uint8]:
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))


def data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
