"""Reading a folder of labelled images that is laid out as ImageNet is."""

import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydantic import Field, PositiveInt

from procgen_kit.api import FilePath, InputError, Options, notify

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
_LOG_OF_WIDEST = math.log(4 / 3)

Box = tuple[float, float, float, float]


class ImageFolderOptions(Options):
    folder: FilePath
    """It holds `train/<class>/<image>` and `val/<class>/<image>`."""
    image_size: PositiveInt = 224
    """Images are cropped square and scaled to this side."""
    grayscale: bool = False
    """One channel instead of three."""
    center_crop: float = Field(1, gt=0, le=1)
    """The share of the shorter side that is kept, unless crops are random. ImageNet's is 0.875."""


class Images:
    """One split's files and labels. Pixels are read when they are wanted."""

    def __init__(self, options: ImageFolderOptions, split: str) -> None:
        self.options, root = options, Path(options.folder)
        self.classes, present = _classes_in(root / "train"), _classes_in(root / split)
        if len(self.classes) < 2:
            raise InputError(f"{root / 'train'} should have a folder for each of several classes.")
        if unknown := sorted(set(present) - set(self.classes)):
            raise InputError(f"{root / split / unknown[0]} is a class that train/ lacks.")
        self.files: list[str] = []
        labels = []
        for label, name in enumerate(self.classes):
            files = _images_in(root / split / name)
            if not files and split == "train":
                raise InputError(f"{root / split / name} has no images.")
            self.files += files
            labels += [label] * len(files)
        if not labels:
            raise InputError(f"{root / split} has no images in folders that are named by class.")
        if any(_is_image(name) for name in os.listdir(root / split)):
            notify(f"The images directly in {root / split} have no class, and are left out.")
        self.labels = np.array(labels)
        self._order: tuple[Any, Any] = None, None
        self.centred([0])

    def __len__(self) -> int:
        return len(self.files)

    def dealt(self, seed: int, first: int, count: int) -> NDArray[np.int64]:
        """Rows from an endless series of shuffled passes over all images."""
        passes, places = np.divmod(np.arange(first, first + count), len(self))
        for number in np.unique(passes).tolist():
            if self._order[0] != (key := [seed, number]):
                self._order = key, np.random.default_rng(key).permutation(len(self))
            places[passes == number] = self._order[1][places[passes == number]]
        return np.asarray(places)

    def centred(self, rows: Iterable[int]) -> NDArray[np.uint8]:
        """`[row, height, width, channel]`."""
        return self._read(rows, lambda at, size: self._centre(size))

    def augmented(
        self, rows: Any, min_area: float, flip: bool, generator: np.random.Generator
    ) -> NDArray[np.uint8]:
        draws = generator.random((len(rows), 4)).tolist()

        def random_box(at: int, size: tuple[int, int]) -> Box:
            area, shape, left, top = draws[at]
            side = math.sqrt((min_area + area * (1 - min_area)) * size[0] * size[1])
            stretch = math.exp((shape - 0.5) * _LOG_OF_WIDEST)
            width, height = min(side * stretch, size[0]), min(side / stretch, size[1])
            left, top = left * (size[0] - width), top * (size[1] - height)
            return left, top, min(left + width, size[0]), min(top + height, size[1])

        pixels = self._read(rows, random_box) if min_area < 1 else self.centred(rows)
        mirrored = flip & (generator.random(len(rows)) < 0.5)
        pixels[mirrored] = pixels[mirrored, :, ::-1]
        return pixels

    def _centre(self, size: tuple[int, int]) -> Box:
        side = min(size) * self.options.center_crop
        left, top = (size[0] - side) / 2, (size[1] - side) / 2
        return left, top, size[0] - left, size[1] - top

    def _read(
        self, rows: Iterable[int], box: Callable[[int, tuple[int, int]], Box]
    ) -> NDArray[np.uint8]:
        files, side = [self.files[row] for row in rows], self.options.image_size
        pixels = np.empty((len(files), side, side, 1 if self.options.grayscale else 3), np.uint8)

        def fill(places: NDArray[np.int64]) -> None:
            for at in places.tolist():
                image = _opened(files[at], "L" if self.options.grayscale else "RGB")
                image = image.resize((side, side), Image.Resampling.BILINEAR, box(at, image.size))
                pixels[at] = np.asarray(image).reshape(side, side, -1)

        with ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:
            list(pool.map(fill, np.array_split(np.arange(len(files)), threads)))
        return pixels


def _opened(file: str, mode: str) -> Image.Image:
    try:
        with Image.open(file) as image:
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):  # Converting would clip it instead of scaling.
                return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert(mode)
            return (image.convert("RGBA") if image.mode == "P" else image).convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} cannot be read as an image: {error}. Remove it.") from None


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not _is_hidden(name)


def _classes_in(split: Path) -> list[str]:
    if not split.is_dir():
        raise InputError(
            f"there is no folder {split}. `folder` should hold train/ and val/, with a folder of"
            " images for each class."
        )
    return sorted(p.name for p in split.iterdir() if p.is_dir() and not _is_hidden(p.name))


def _images_in(folder: Path) -> list[str]:
    files: list[str] = []
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not _is_hidden(name)]
        files += [os.path.join(parent, name) for name in names if _is_image(name)]
        if other := next((n for n in names if not _is_hidden(n) and not _is_image(n)), None):
            suffix = Path(other).suffix.lower() or "no suffix"
            notify(f"Files that are not images, such as those with {suffix}, are left out.")
    return sorted(files)
