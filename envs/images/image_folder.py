"""Naming an image's class, as an env, so that a classifier is scored like any other policy."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from envs.images.folders import ImageFolderOptions, Images
from procgen_kit.api import Rows, Simulator, Step, Tree, register_vector_env


@register_vector_env("image_folder", ImageFolderOptions)
class ImageFolder(Simulator):
    """Each episode shows one image from val/, and pays 1 for its class. The return is top-1.

    The envs share out shuffled passes, so that as many episodes as images show each once.
    """

    def __init__(self, options: ImageFolderOptions, seeds: Sequence[int]) -> None:
        self.images, self.seed, self.dealt = Images(options, "val"), seeds[0], 0
        self.pixels = self.images.centred([0]).repeat(len(seeds), 0)
        self.labels = np.zeros(len(seeds), np.int64)
        observed = spaces.Box(0, 255, self.pixels.shape[1:], np.uint8)
        super().__init__(len(seeds), observed, spaces.Discrete(len(self.images.classes)))

    def reset(self, rows: Rows) -> Tree:
        chosen = self.images.dealt(self.seed, self.dealt, len(rows))
        self.dealt += len(rows)
        self.pixels[rows], self.labels[rows] = (
            self.images.centred(chosen),
            self.images.labels[chosen],
        )
        return self.pixels[rows]

    def simulate(self, actions: Tree, rows: Rows) -> Step:
        rewards, ends = (actions == self.labels[rows]).astype(np.float32), np.ones(len(rows), bool)
        return Step(self.pixels[rows], rewards, ends, ~ends, {})

    def render(self, row: int) -> NDArray[np.uint8]:
        return np.broadcast_to(self.pixels[row], (*self.pixels.shape[1:3], 3)).copy()
