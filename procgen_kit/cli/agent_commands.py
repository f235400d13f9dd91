"""The commands that take a trained agent. Each imports its work only when it runs."""

from pathlib import Path
from typing import Annotated

import typer

from procgen_kit.cli import flags


def rollout(
    path: flags.OptionalCheckpointPath = None,
    file: flags.NewestOf = None,
    local_dir: flags.LocalDir = None,
    best: flags.Best = False,
    episodes: flags.Episodes = None,
    levels: flags.Levels = None,
    steps: flags.Steps = 0,
    seed: flags.RolloutSeed = None,
    config: flags.RolloutConfig = "{}",
    device: flags.Device = None,
    json_file: flags.JsonFile = None,
    video_dir: flags.VideoDir = None,
    opponent: flags.Opponent = None,
    monitor: flags.Monitor = False,
    env: flags.OtherEnv = None,
    out: flags.Out = None,
    save_info: flags.SaveInfo = False,
    use_shelve: flags.UseShelve = False,
    track_progress: flags.TrackProgress = False,
    run: Annotated[str | None, typer.Option(hidden=True)] = None,
    no_render: Annotated[bool, typer.Option("--no-render", hidden=True)] = False,  # Always so.
) -> None:
    """Play whole episodes with a trained policy and report its score."""
    from procgen_kit.cli.choice import choose_checkpoint
    from procgen_kit.cli.rollout import OldFlags, rollout

    checkpoint = choose_checkpoint(path, file, local_dir, best)
    old = OldFlags(run, env, steps, out, save_info, use_shelve, track_progress)
    video_dir = video_dir or (Path("videos") if monitor else None)
    rollout(checkpoint, episodes, seed, config, json_file, video_dir, old, opponent, levels, device)


def collect(
    path: flags.CheckpointPath,
    episodes: Annotated[int, typer.Option(min=1, help="How many to record.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the data set.")],
    best: flags.Best = False,
    noise: flags.Noise = None,
    seed: flags.RolloutSeed = None,
    config: flags.RolloutConfig = "{}",
    device: flags.Device = None,
) -> None:
    """Record a trained policy's play as a Minari data set."""
    from procgen_kit.cli.choice import choose_checkpoint
    from procgen_kit.cli.collect import collect

    checkpoint = choose_checkpoint(path, best=best)
    status = collect(checkpoint, episodes, out.expanduser(), noise or [0], seed, config, device)
    raise typer.Exit(status)


def export(
    path: flags.CheckpointPath,
    out: Annotated[Path, typer.Option(help="A file that ends in .onnx, or a SavedModel's folder.")],
    best: flags.Best = False,
) -> None:
    """Write a policy as ONNX, or a Keras one as a TensorFlow SavedModel."""
    from procgen_kit.cli.choice import choose_checkpoint
    from procgen_kit.cli.export import export

    export(choose_checkpoint(path, best=best), out)
