"""Minari data sets, through Minari's own storage classes."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import minari
import numpy as np
import pyarrow.dataset
from gymnasium import Space
from minari.data_collector import EpisodeBuffer
from minari.dataset._storages.arrow_storage import ArrowStorage
from minari.dataset.minari_storage import MinariStorage, is_image_space
from minari.serialization import deserialize_space, serialize_space

from procgen_kit.checkpoints.files import replace_text
from procgen_kit.datasets.config import minari_root
from procgen_kit.datasets.trajectory import Source, Trajectory
from procgen_kit.environments.spaces import space_tree
from procgen_kit.errors import InputError
from procgen_kit.trees import leaves

FORMAT_VERSION = 1
"""Of what the kit adds to Minari's metadata, under `procgen_kit`."""
METADATA = "metadata.json"
LONGEST_EPISODE = 2**15 - 1
"""Minari reads back only one Arrow batch of an episode, and Arrow cuts longer ones in two."""
_GAME_KEYS = {"env_name", "distribution_mode"}


class MinariFolder(Source):
    def __init__(self, folder: Path) -> None:
        """Open the data set whose metadata.json is in `folder`."""
        metadata = MinariStorage.read_raw_metadata(folder)
        ours = metadata.get("procgen_kit", {})
        if (version := ours.get("format_version", 1)) > FORMAT_VERSION:
            raise InputError(f"has format {version}. Upgrade procgen-kit to read it.")
        if not {"observation_space", "action_space"} <= metadata.keys():
            # Minari would run whatever code the data set names as its env.
            raise InputError(f"its {METADATA} declares no spaces. Save it with a newer Minari.")
        self._storage = MinariStorage.read(folder)
        self.count, self.steps = metadata["total_episodes"], metadata["total_steps"]
        self.spaces = self._storage.observation_space, self._storage.action_space
        self.game = ours.get("env_config", {}).get("env_name")
        has_images = any(map(is_image_space, leaves(tuple(map(space_tree, self.spaces)))))
        self.has_jpeg_frames = has_images and self._storage.jpeg_encoding
        if self.has_jpeg_frames and "jpeg_encoding" not in metadata:
            # Minari assumes JPEG where the key is missing, but its older versions stored arrays.
            assumed, self._storage = self._storage, type(self._storage)(folder, *self.spaces, False)
            try:
                for episode in self.read(range(self.count)[:1]):
                    episode.check(*self.spaces, is_bounded=False)
                self.has_jpeg_frames = False
            except (InputError, ValueError):
                self._storage = assumed

    def read(self, numbers: Sequence[int]) -> Iterator[Trajectory]:
        for number in numbers:  # One by one, since Arrow would read far ahead.
            self._refuse_extension_types(number)
            (episode,) = self._storage.get_episodes([number])
            rewards, ends = episode["rewards"], episode["terminations"]
            yield Trajectory(episode["observations"], episode["actions"], rewards, any(ends[-1:]))

    def _refuse_extension_types(self, number: int) -> None:
        """Ray registers an Arrow extension type whose values are unpickled as they are read."""
        if isinstance(self._storage, ArrowStorage):
            schema = pyarrow.dataset.dataset(
                self._storage.data_path / str(number),
                format=self._storage.FORMAT,
                ignore_prefixes=["_", ".", METADATA],
            ).schema
            if any("extension<" in str(column.type) for column in schema):
                raise InputError(f"episode {number} holds Python objects, which are not loaded.")


def dataset_id(out: Path) -> str:
    """Return the id of a data set in `out`: its path below Minari's root, or else its name."""
    out, root = Path(os.path.abspath(out)), minari_root()
    if not out.is_relative_to(root):
        out, root = out.resolve(), root.resolve()
    is_listed = root in out.parents
    path = out.relative_to(root).as_posix() if is_listed else out.name
    # Minari fails on an id with other characters or without a version.
    valid = re.sub(r"[^\w/-]+", "-", path)
    valid += "" if re.search(r"[^/]-v\d+$", valid) else "-v0"
    if is_listed and valid != path:
        raise InputError(
            f"below {root}, Minari needs a folder that is named as an id. Use {root / valid}."
        )
    return valid


def reference_returns(folder: Path, env_config: Mapping[str, Any]) -> tuple[float, float] | None:
    """Return Minari's reference scores, unless they are those of another Procgen game or mode."""
    metadata = MinariStorage.read_raw_metadata(folder)
    recorded = metadata.get("procgen_kit", {}).get("env_config", {})
    if any(recorded[key] != env_config.get(key) for key in _GAME_KEYS & recorded.keys()):
        return None
    low, high = metadata.get("ref_min_score"), metadata.get("ref_max_score")
    return None if low is None or high is None or low >= high else (float(low), float(high))


class MinariWriter(ArrowStorage):
    """A data set that is whole at every moment, so that even a kill keeps what was added.

    Each episode has a file of its own, and counts once the metadata is replaced.
    """

    @classmethod
    def begin(
        cls, out: Path, observed: Space[Any], actions: Space[Any], notes: dict[str, Any]
    ) -> "MinariWriter":
        """Create an empty data set in the folder `out`."""
        name = dataset_id(out)
        # Arrays take their dtypes from the spaces that Minari declares: Discrete is always int64.
        observed, actions = (deserialize_space(serialize_space(s)) for s in (observed, actions))
        out = out.resolve()  # Minari cannot measure a folder by a relative path.
        MinariStorage.new(out / "data", observed, actions, None, cls.FORMAT, jpeg_encoding=False)
        writer = cls(out / "data", observed, actions, jpeg_encoding=False)
        writer.update_metadata({"dataset_id": name, "minari_version": minari.__version__, **notes})
        return writer

    def add(self, episode: Trajectory) -> None:
        is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        columns: dict[str, Any] = {
            "observations": episode.observations,
            "actions": episode.actions,
            "rewards": episode.rewards,
            "terminations": is_last & episode.terminated,
            "truncations": is_last & (not episode.terminated),
        }
        self.update_episodes([EpisodeBuffer(**columns)])

    def close(self) -> None:
        self.update_metadata({"dataset_size": float(super().get_size())})

    def get_size(self) -> float:
        """Minari would visit every file after each episode. `close` does so once."""
        return 0

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        saved = self.read_raw_metadata(self.data_path)
        if (changed := saved | metadata) != saved:
            replace_text(self.data_path / METADATA, json.dumps(changed))
