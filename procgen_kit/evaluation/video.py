"""Recording episodes as videos, without a display."""

import itertools
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np
from numpy.typing import NDArray

from procgen_kit.environments.vector_env import VectorEnv
from procgen_kit.errors import InputError, describe

_SMALLEST_SIDE = 256


class VideoRecorder:
    """Writes one MP4 for each episode of a rollout, unless `folder` is None."""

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
                self._writers[number] = _open(file, frame, self._env.frames_per_second)
            self._writers[number].send(frame)

    def finish(self, number: int) -> None:
        if writer := self._writers.pop(number, None):
            writer.close()

    def close(self) -> None:
        for number in list(self._writers):
            self.finish(number)


def write_video(file: Path, frames: Iterable[NDArray[np.uint8]], fps: float) -> None:
    """Write RGB frames `[height, width, 3]` as an MP4 or a GIF, by the suffix of `file`."""
    first = next(frames := iter(frames))
    with closing(_open(file, first, fps)) as writer:
        for frame in itertools.chain([first], frames):
            writer.send(np.ascontiguousarray(frame))


def _open(file: Path, example: NDArray[np.uint8], fps: float) -> Any:
    """Start ffmpeg, and return the generator to which frames like `example` are sent."""
    height, width = example.shape[:2]
    # Video players blur what they enlarge, and H.264 wants even sides.
    zoom = -(-_SMALLEST_SIDE // min(height, width))
    enlarge = f"scale=iw*{zoom}:ih*{zoom}:flags=neighbor"
    settings: dict[str, Any]
    if file.suffix == ".gif":
        palette = "split[a][b];[a]palettegen[colors];[b][colors]paletteuse=dither=none"
        filters = ["-vf", f"{enlarge},{palette}"]
        settings = {"codec": "gif", "pix_fmt_out": "pal8", "quality": None}
    else:
        filters = ["-vf", f"{enlarge},pad=ceil(iw/2)*2:ceil(ih/2)*2", "-preset", "veryfast"]
        settings = {"quality": 6}
    writer = imageio_ffmpeg.write_frames(
        str(file),
        (width, height),
        fps=fps,
        macro_block_size=1,
        ffmpeg_log_level="error",
        output_params=[*filters, "-threads", "1"],
        **settings,
    )
    writer.send(None)
    return writer


def _unused(folder: Path, stem: str) -> Path:
    """Return a name that no earlier rollout has taken."""
    files = (folder / f"{stem}{f'_{n}' * (n > 1)}.mp4" for n in itertools.count(1))
    return next(file for file in files if not file.exists())
