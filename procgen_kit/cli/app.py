"""The commands and their flags. Each imports its work only when it runs, to keep --help quick."""

import atexit
import enum
import gc
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from procgen_kit.cli import competition_commands, flags
from procgen_kit.cli.eject import eject
from procgen_kit.cli.report import report
from procgen_kit.cli.slurm import slurm
from procgen_kit.cli.viewer import play, watch
from procgen_kit.errors import InputError, RunError
from procgen_kit.runtime.settings import allow_cluster, apply_ray_settings

app = typer.Typer(
    help="Train and roll out reinforcement-learning agents on Procgen.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Kind(enum.StrEnum):
    algorithms = "algorithms"
    models = "models"
    envs = "envs"


@app.command()
def train(
    file: flags.OptionalFile = None,
    overrides: flags.Overrides = None,
    seeds: flags.Seeds = None,
    local_dir: flags.LocalDir = None,
    upload_dir: flags.UploadDir = None,
    resume: flags.Resume = False,
    no_mlflow: flags.NoMlflow = False,
    wandb: flags.Wandb = None,
    verbose: flags.Verbose = 0,
    in_process: flags.InProcess = False,
    ray_address: flags.RayAddress = None,
    ray_num_cpus: flags.RayCpus = None,
    ray_num_gpus: flags.RayGpus = None,
    ray_num_nodes: flags.RayNodes = None,
    ray_object_store_memory: flags.RayStore = None,
    experiment_name: flags.Name = None,
    run: flags.Key = None,
    env: flags.Key = None,
    config: flags.Section = None,
    stop: flags.Section = None,
    checkpoint_freq: flags.Key = None,
    checkpoint_at_end: Annotated[bool, typer.Option("--checkpoint-at-end", hidden=True)] = False,
    keep_checkpoints_num: flags.Key = None,
    num_samples: flags.Key = None,
    restore: flags.Key = None,
    torch: flags.RetiredSwitch = False,
    eager: flags.RetiredSwitch = False,
    trace: flags.RetiredSwitch = False,
    queue_trials: flags.RetiredSwitch = False,
    ray_memory: flags.Retired = None,
    ray_redis_max_memory: flags.Retired = None,
) -> None:
    """Train the experiments in a file."""
    if ray_address:
        allow_cluster()
    from procgen_kit.cli import output
    from procgen_kit.cli.launch import RayOptions
    from procgen_kit.cli.shorthand import trials_from_flags
    from procgen_kit.cli.train import train
    from procgen_kit.runs.folder import Destination

    retired = {"--torch": torch, "--eager": eager, "--trace": trace, "--queue-trials": queue_trials}
    retired |= {
        "--ray-memory": bool(ray_memory),
        "--ray-redis-max-memory": bool(ray_redis_max_memory),
    }
    if given := [flag for flag, is_given in retired.items() if is_given]:
        output.notice(f"These flags no longer have any effect: {', '.join(given)}.")
    keys = {"run": run, "env": env, "config": config, "stop": stop, "restore": restore}
    keys |= {"checkpoint_freq": checkpoint_freq, "keep_checkpoints_num": keep_checkpoints_num}
    keys |= {"num_samples": num_samples, "checkpoint_at_end": "true" if checkpoint_at_end else None}
    trials = trials_from_flags(file, experiment_name, keys, overrides or [], seeds or [])
    ray = RayOptions(
        ray_address, ray_num_cpus, ray_num_gpus, ray_object_store_memory, ray_num_nodes, in_process
    )
    destination = Destination(local_dir, upload_dir, resume, not no_mlflow)
    raise typer.Exit(train(trials, file or "the flags", destination, ray, verbose, wandb=wandb))


@app.command()
def check(
    file: flags.File,
    overrides: flags.Overrides = None,
    seeds: flags.Seeds = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the trials as JSON.")] = False,
) -> None:
    """Validate a file and show it resolved, without starting Ray."""
    from procgen_kit.cli.check import check

    check(file, overrides or [], seeds or [], as_json)


@app.command("check-env")
def check_env(
    name: Annotated[str, typer.Argument(help="What an experiment's `env` would be.")],
    config: Annotated[str, typer.Option(metavar="JSON", help="Its env_config.")] = "{}",
    timeout: Annotated[
        float,
        typer.Option(metavar="SECONDS", min=0.1, max=86400, help="A longer call counts as a hang."),
    ] = 60,
) -> None:
    """Play an env at random and say what is wrong with it."""
    from procgen_kit.cli.check_env import check_env

    check_env(name, config, timeout)


@app.command()
def rollout(
    path: flags.CheckpointPath = None,
    file: flags.NewestOf = None,
    local_dir: flags.LocalDir = None,
    best: flags.Best = False,
    episodes: flags.Episodes = None,
    levels: flags.Levels = None,
    steps: flags.Steps = 0,
    seed: flags.RolloutSeed = None,
    config: flags.RolloutConfig = "{}",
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
    rollout(checkpoint, episodes, seed, config, json_file, video_dir, old, opponent, levels)


app.command()(watch)
app.command()(play)


@app.command()
def collect(
    path: Annotated[str, typer.Argument(help="A checkpoint, or a folder above some.")],
    episodes: Annotated[int, typer.Option(min=1, help="How many to record.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the data set.")],
    best: flags.Best = False,
    noise: flags.Noise = None,
    seed: flags.RolloutSeed = None,
    config: flags.RolloutConfig = "{}",
) -> None:
    """Record a trained policy's play as a Minari data set."""
    from procgen_kit.cli.choice import choose_checkpoint
    from procgen_kit.cli.collect import collect

    checkpoint = choose_checkpoint(path, best=best)
    raise typer.Exit(collect(checkpoint, episodes, out.expanduser(), noise or [0], seed, config))


for competition_command in competition_commands.COMMANDS:
    app.command()(competition_command)


app.command()(report)
app.command()(slurm)


@app.command()
def export(
    path: Annotated[str, typer.Argument(help="A checkpoint, or a folder above some.")],
    out: Annotated[Path, typer.Option(help="A file that ends in .onnx, or a SavedModel's folder.")],
    best: flags.Best = False,
) -> None:
    """Write a policy as ONNX, or a Keras one as a TensorFlow SavedModel."""
    from procgen_kit.cli.choice import choose_checkpoint
    from procgen_kit.cli.export import export

    export(choose_checkpoint(path, best=best), out)


@app.command("list")
def list_names(kind: Kind) -> None:
    """List the names that an experiment file can use."""
    from procgen_kit.cli.listing import list_names

    list_names(kind.value)


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Make a workspace of your own to edit."""
    from procgen_kit.cli.init import init

    init(folder)


app.command()(eject)


@app.command()
def kuberay(
    file: flags.File,
    image: Annotated[str, typer.Option(help="An image built from this workspace's Dockerfile.")],
    upload_dir: Annotated[
        str,
        typer.Option(metavar="URI", help="Where results outlive the pods, as in s3://bucket/x."),
    ],
    overrides: flags.Overrides = None,
    seeds: flags.Seeds = None,
) -> None:
    """Print a KubeRay RayJob that trains a file on Kubernetes."""
    from procgen_kit.cli.kuberay import print_ray_job

    print_ray_job(file, overrides or [], seeds or [], image, upload_dir)


def main(command: str | None = None, workspace: Path | None = None) -> None:
    """By default the command comes from `sys.argv`, and the workspace from the current folder."""
    from procgen_kit.plugins.registry import use_workspace
    from procgen_kit.plugins.workspace import around

    # Loading torch and Ray makes a million lasting objects. Searching them for garbage, then and
    # again at exit, takes seconds.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    apply_ray_settings()
    # Idle torch threads would otherwise spin on the cores that the games need in their turn.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # In Ray's workers, malloc then asks for huge pages, which make a convolution's memory cheaper.
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    use_workspace(workspace or around(Path.cwd()))
    run_command([*filter(None, [command]), *sys.argv[1:]])


def run_command(arguments: list[str]) -> None:
    """Run one command and exit, showing the kit's own errors without a traceback."""
    from procgen_kit.cli import output

    try:
        app(arguments, prog_name="procgen-kit")
    except (InputError, RunError) as error:
        output.error(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
