"""One MP4 per episode, without a display."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np

from procgen_kit.environments.vector_env import VectorEnv
from procgen_kit.errors import InputError, describe

_SMALLEST_SIDE = 256


class Filming:
    """Does nothing if `folder` is None."""

    def __init__(self, env: VectorEnv, folder: Path | None, seed: int) -> None:
        self._env, self._folder, self._seed = env, folder, seed
        self._writers: dict[int, Any] = {}

    def add_frames(self, episodes: Mapping[int, int]) -> None:
        """`episodes` gives the number of the episode in each env that has a new frame."""
        if self._folder is None:
            return
        for row, number in episodes.items():
            try:
                frame = np.ascontiguousarray(self._env.render(row))
            except Exception as error:
                raise InputError(f"--video-dir: the env cannot draw: {describe(error)}") from None
            if number not in self._writers:
                file = _unused(self._folder.absolute(), f"seed_{self._seed}_episode_{number}")
                self._writers[number] = self._open(file, *frame.shape[:2])
            self._writers[number].send(frame)

    def finish(self, number: int) -> None:
        if writer := self._writers.pop(number, None):
            writer.close()

    def close(self) -> None:
        for number in list(self._writers):
            self.finish(number)

    def _open(self, file: Path, height: int, width: int) -> Any:
        # Players blur what they enlarge, and H.264 wants even sides.
        zoom = -(-_SMALLEST_SIDE // min(height, width))
        filters = f"scale=iw*{zoom}:ih*{zoom}:flags=neighbor,pad=ceil(iw/2)*2:ceil(ih/2)*2"
        writer = imageio_ffmpeg.write_frames(
            str(file),
            (width, height),
            fps=self._env.frames_per_second,
            quality=6,
            macro_block_size=1,
            ffmpeg_log_level="error",
            output_params=["-vf", filters, "-threads", "1", "-preset", "veryfast"],
        )
        writer.send(None)
        return writer


def _unused(folder: Path, stem: str) -> Path:
    """Return a name that no earlier rollout has taken."""
    files = (folder / f"{stem}{f'_{n}' * (n > 1)}.mp4" for n in itertools.count(1))
    return next(file for file in files if not file.exists())
