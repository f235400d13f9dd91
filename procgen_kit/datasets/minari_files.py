"""Minari data sets, through Minari's own storage classes."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import minari
import numpy as np
from gymnasium import Space
from minari.data_collector import EpisodeBuffer
from minari.dataset._storages.arrow_storage import ArrowStorage
from minari.dataset.minari_storage import MinariStorage

from procgen_kit.checkpoints.files import replace_text
from procgen_kit.datasets.trajectory import Source, Trajectory
from procgen_kit.errors import InputError

FORMAT_VERSION = 1
"""Of what the kit adds to Minari's metadata, under `procgen_kit`."""
METADATA = "metadata.json"
LONGEST_EPISODE = 2**15 - 1
"""Minari reads back only one Arrow batch of an episode, and Arrow cuts longer ones in two."""


class MinariFolder(Source):
    def __init__(self, folder: Path) -> None:
        """`folder` holds the metadata."""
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

    def read(self, numbers: Sequence[int]) -> Iterator[Trajectory]:
        for number in numbers:  # One by one, since Arrow would read far ahead.
            (episode,) = self._storage.get_episodes([number])
            rewards, ends = episode["rewards"], episode["terminations"]
            yield Trajectory(episode["observations"], episode["actions"], rewards, any(ends[-1:]))


def reference_returns(folder: Path) -> tuple[float, float] | None:
    metadata = MinariStorage.read_raw_metadata(folder)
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
        out = out.resolve()  # Minari cannot measure a folder by a relative path.
        MinariStorage.new(out / "data", observed, actions, None, cls.FORMAT, jpeg_encoding=False)
        writer = cls(out / "data", observed, actions, jpeg_encoding=False)
        name = re.sub(r"[^\w-]+", "-", out.name)
        name += "" if re.search(r"-v\d+$", name) else "-v0"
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
