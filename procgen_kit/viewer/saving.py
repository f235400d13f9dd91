"""The Minari data set to which the page adds episodes."""

import json
from pathlib import Path
from typing import Any

from procgen_kit.datasets.minari_files import (
    FORMAT_VERSION,
    METADATA,
    MinariFolder,
    MinariWriter,
    dataset_id,
)
from procgen_kit.datasets.trajectory import Trajectory, check_spaces
from procgen_kit.errors import InputError, located
from procgen_kit.viewer.players import Player

_AUTHOR = "procgen-kit viewer"
_LEVEL_KEYS = ("num_levels", "start_level")


def save_episode(folder: Path, player: Player, game: str, episode: Trajectory) -> int:
    """Add an episode to the data set in `folder`, and return how many it then holds."""
    spaces = player.observation_space, player.action_space
    try:
        if has_dataset(folder, player, game):
            writer = MinariWriter(folder / "data", *spaces, jpeg_encoding=False)
        else:
            folder.mkdir(parents=True, exist_ok=True)
            ours = {"format_version": FORMAT_VERSION, **_env(player, game)}
            writer = MinariWriter.begin(
                folder, *spaces, {"algorithm_name": _AUTHOR, "procgen_kit": ours}
            )
        writer.add(episode)
        writer.close()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror or error}.") from None
    return int(writer.total_episodes)


def has_dataset(folder: Path, player: Player, game: str) -> bool:
    """Return whether `folder` has a data set of this env. Refuse one that has anything else."""
    dataset_id(folder)
    if not folder.exists() or (folder.is_dir() and not any(folder.glob("[!.]*"))):
        return False
    try:
        metadata = json.loads((folder / "data" / METADATA).read_text())
    except (OSError, ValueError):
        metadata = None
    if not isinstance(metadata, dict) or metadata.get("algorithm_name") != _AUTHOR:
        raise InputError(f"{folder} is not empty, and was not saved by `play` or `watch`.")
    with located(folder):
        spaces = MinariFolder(folder / "data").spaces
        assert spaces, "a Minari data set declares them"
        check_spaces("observations", spaces[0], player.observation_space)
        check_spaces("actions", spaces[1], player.action_space)
    recorded, wanted = metadata["procgen_kit"]["env_config"], _env(player, game)["env_config"]
    for key in sorted(recorded.keys() & wanted.keys()):
        if recorded[key] != wanted[key]:
            raise InputError(
                f"{folder} has episodes with {key} {recorded[key]}, not {wanted[key]}."
            )
    return True


def _env(player: Player, game: str) -> dict[str, Any]:
    options = {key: value for key, value in player.env_config.items() if key not in _LEVEL_KEYS}
    if isinstance(options.get("env_name"), str):
        options["env_name"] = game  # An agent of several games keeps their list.
    return {"env": player.env, "env_config": options}
