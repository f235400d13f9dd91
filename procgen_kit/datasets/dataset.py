"""What `input` names, whatever its format, checked against an env."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from procgen_kit.datasets import d4rl, minari_files
from procgen_kit.datasets.trajectory import Source, Trajectory, check_spaces
from procgen_kit.errors import InputError, located, notify
from procgen_kit.learning.config import SamplingConfig


class Dataset:
    """Stored episodes, read on demand. Opening validates all of them, so that faults show early."""

    def __init__(
        self, path: Path, config: SamplingConfig, observed: Space[Any], action_space: Space[Any]
    ) -> None:
        self._path, lengths = path, []
        with _reading(path):
            folder = _minari_folder(path)
            self._source: Source = (
                minari_files.MinariFolder(folder) if folder else d4rl.D4rlFile(path, config.horizon)
            )
            source = self._source
            if source.spaces:
                check_spaces("observations", source.spaces[0], observed)
                check_spaces("actions", source.spaces[1], action_space)
            if source.has_jpeg_frames and not getattr(config, "allow_jpeg_input", False):
                raise InputError(
                    "its frames are stored as JPEG, so they differ from those that the env shows."
                    " Record it with `procgen-kit collect` or Minari's `jpeg_encoding=False`, or"
                    " set `config.allow_jpeg_input: true` to train on the changed frames."
                )
            for number, episode in enumerate(source.read(range(source.count))):
                with located(f"episode {number}"):
                    episode.check(observed, action_space, config.clip_actions)
                lengths.append(len(episode.rewards))
            if source.steps not in (None, sum(lengths)):
                raise InputError(
                    f"is cut short: it has {sum(lengths):,} of {source.steps:,} steps."
                )
            if not sum(lengths):
                raise InputError("is empty.")
        self.lengths = np.array(lengths)
        if source.game and source.game != (game := config.env_config.get("env_name", source.game)):
            notify(f"config.input was recorded in {source.game}, but this plays {game}.")

    def read(self, numbers: Sequence[int]) -> Iterator[Trajectory]:
        with _reading(self._path):
            yield from self._source.read(numbers)


def reference_returns(path: Path, env_config: Mapping[str, Any]) -> tuple[float, float] | None:
    """Return the data set's low and high reference returns, if it has any for this game."""
    with _reading(path):
        folder = _minari_folder(path)
        if folder:
            return minari_files.reference_returns(folder, env_config)
        return d4rl.reference_returns(path)


def _minari_folder(path: Path) -> Path | None:
    """Return the folder with Minari's metadata, or None if `path` is some other file."""
    if path.is_file():
        is_part = path.name in (minari_files.METADATA, "main_data.hdf5")
        return path.parent if is_part else None
    if not path.exists():
        raise InputError("there is no such data set. `procgen-kit collect` records one.")
    for folder in (path / "data", path):
        if (folder / minari_files.METADATA).is_file():
            return folder
    raise InputError(f"is no Minari data set: it lacks data/{minari_files.METADATA}.")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    with located(f"config.input: {path}"):
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError, AssertionError) as error:
            raise InputError(
                f"cannot be read. It is cut short, damaged, or neither a Minari data set nor an"
                f" HDF5 file: {error!s:.300}"
            ) from None
