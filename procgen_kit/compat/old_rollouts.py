"""The files of the 2020 kit's rollout.py: `--out`, `--use-shelve` and `--track-progress`."""

import pickle
import re
import shelve
from pathlib import Path
from typing import Any

from procgen_kit.checkpoints.search import numbered
from procgen_kit.errors import InputError
from procgen_kit.sampling.callbacks import Callbacks, Episode


def todays_path(path: Path) -> Path:
    """`checkpoint_N/checkpoint-N` was a file. It now means the folder with that number."""
    match = re.fullmatch(r"checkpoint-(\d+)", path.name)
    if path.is_file() and match:
        raise InputError(f"{path} is a pickle from Ray 0.8, which cannot be read. Train it again.")
    if not match or not path.parent.parent.is_dir():
        return path
    same = (f for f in numbered(path.parent.parent) if int(f.name.split("_")[1]) == int(match[1]))
    return next(same, path)


class TransitionRecorder(Callbacks):
    """Each episode is a list of `[observation, action, next observation, reward, done]`."""

    def __init__(self, out: Path, with_info: bool, use_shelve: bool, track_progress: bool) -> None:
        self._out, self._with_info = out, with_info
        self._shelf = shelve.open(str(out), "n") if use_shelve else None  # noqa: SIM115 - see close
        self._progress = out.with_name(f"__progress_{out.name}") if track_progress else None
        self._episodes: list[Any] = []
        self._saved = 0

    def on_episode_start(self, *, episode: Episode, **kwargs: Any) -> None:
        episode.user_data.update(steps=[], seen=episode.last_observation)
        self._episodes.append(episode.user_data["steps"])

    def on_episode_step(self, *, episode: Episode, **kwargs: Any) -> None:
        data, following = episode.user_data, episode.last_observation
        step = [data["seen"], episode.last_action, following, episode.last_reward, False]
        data["steps"].append(step + [episode.last_info] * self._with_info)
        data["seen"] = following

    def on_episode_end(self, *, episode: Episode, **kwargs: Any) -> None:
        episode.user_data["steps"][-1][4] = True

    def keep_next(self) -> None:
        """The next episode, in the order of beginning, has been reported."""
        if self._shelf is not None:
            self._shelf[str(self._saved)], self._episodes[self._saved] = (
                self._episodes[self._saved],
                None,
            )
        self._saved += 1
        if self._progress:
            self._progress.write_text(f"{self._saved} episodes completed\n")

    def close(self) -> None:
        if self._shelf is None:
            self._out.write_bytes(pickle.dumps(self._episodes[: self._saved]))
        else:
            self._shelf["num_episodes"] = self._saved
            self._shelf.close()
        if self._progress:
            self._progress.unlink(missing_ok=True)
