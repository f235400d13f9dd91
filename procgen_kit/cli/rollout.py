"""`procgen-kit rollout`."""

import atexit
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from procgen_kit import cpu
from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.checkpoints.search import find_checkpoint
from procgen_kit.cli import output
from procgen_kit.errors import InputError, located
from procgen_kit.evaluation.rollout import Rollout, summarize
from procgen_kit.experiment.loading import load_trials
from procgen_kit.experiment.yaml_text import parse_yaml
from procgen_kit.options import as_mapping
from procgen_kit.runs.folder import Destination
from procgen_kit.runs.storage import Storage, is_uri
from procgen_kit.seeding import fresh_seed
from procgen_kit.tracking.result_files import plain


def choose_checkpoint(path: str | None, file: Path | None, local_dir: str | None) -> Checkpoint:
    if path and not (file or local_dir):
        if is_uri(path):
            copy = Path(tempfile.mkdtemp())
            atexit.register(shutil.rmtree, copy)
            Storage(path).download(copy)
            return find_checkpoint(copy, output.notice)
        return find_checkpoint(Path(path).expanduser(), output.notice)
    if path or not file:
        raise InputError(
            "give either a checkpoint's PATH, or -f FILE with an optional --local-dir."
        )
    folders = {Destination(local_dir).folder(trial) for trial in load_trials(file)}
    found = [find_checkpoint(folder, output.notice) for folder in folders]
    return max(found, key=lambda checkpoint: checkpoint.description.created)


def rollout(
    checkpoint: Checkpoint,
    episodes: int,
    seed: int | None,
    config: str,
    json_file: Path | None,
    video_dir: Path | None,
) -> None:
    with located("--config"):
        changes = parse_yaml(config)
    seed = fresh_seed() if seed is None else seed
    cpu.configure(cpu.threads())
    game = Rollout.of(checkpoint, as_mapping(changes, "--config"), episodes, seed)
    if json_file and json_file.is_dir():
        raise InputError(f"--json: {json_file} is a folder. Name a file.")
    if json_file and not json_file.exists():
        _make_writable(json_file.parent, "--json")
    if video_dir:
        _make_writable(video_dir, "--video-dir")

    steps = checkpoint.description.result.get("timesteps_total", 0)
    output.console.print(f"Checkpoint: {checkpoint.folder} ({steps:,} steps), seed {seed}")
    outcomes = []
    for number, outcome in enumerate(game.play(video_dir)):
        outcomes.append(outcome)
        reward = round(outcome.total_reward, 4)
        print(f"Episode #{number}: reward: {reward} steps: {outcome.length}", flush=True)

    summary = summarize(outcomes, game.env.score_range) | {"seed": seed}
    count = f"{episodes:,} episodes, ± one standard error" if episodes > 1 else "1 episode"
    output.console.print(f"Mean return: {_figure(summary, 'mean_return', 2)} ({count})")
    if summary["normalized_return"] is not None:
        output.console.print(f"Normalised return: {_figure(summary, 'normalized_return', 3)}")
    if video_dir:
        output.console.print(f"Videos: {video_dir}")
    if json_file:
        json_file.write_text(json.dumps(plain(summary), indent=2) + "\n")


def _figure(summary: dict[str, Any], key: str, decimals: int) -> str:
    error = summary[f"{key}_standard_error"]
    return f"{summary[key]:.{decimals}f}" + ("" if error is None else f" ± {error:.{decimals}f}")


def _make_writable(folder: Path, flag: str) -> None:
    """Before any episode is played, so that none is wasted."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{flag}: cannot make the folder {folder}: {error.strerror}.") from None
    if not os.access(folder, os.W_OK):
        raise InputError(f"{flag}: cannot write to {folder}.")
