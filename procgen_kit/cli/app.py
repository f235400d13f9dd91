"""The commands and their flags. Each imports its work only when it runs, to keep --help quick."""

import enum
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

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

File = Annotated[
    Path, typer.Option("-f", "--config-file", metavar="FILE", help="The experiment file.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="PATH=VALUE", help="Change one key, as in config.lr=5e-4."),
]
Seeds = Annotated[
    list[int] | None,
    typer.Option("-s", "--seed", min=0, help="The seed. Repeat it for one trial per seed."),
]
LocalDir = Annotated[
    str | None, typer.Option(metavar="DIR", help="Where results go.  [default: ~/ray_results]")
]
UploadDir = Annotated[
    str | None,
    typer.Option(metavar="URI", help="Keep a copy of the results here, as in s3://bucket/x."),
]


class Kind(enum.StrEnum):
    algorithms = "algorithms"
    models = "models"
    envs = "envs"


@app.command()
def train(
    file: File,
    overrides: Overrides = None,
    seeds: Seeds = None,
    local_dir: LocalDir = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue from the newest sound checkpoint.")
    ] = False,
    upload_dir: UploadDir = None,
    ray_address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Join this Ray cluster, or `auto`.")
    ] = None,
    ray_num_cpus: Annotated[int | None, typer.Option(min=1, help="Use this many CPUs.")] = None,
    ray_num_gpus: Annotated[
        int | None, typer.Option(min=0, help="Use at most this many GPUs.")
    ] = None,
    ray_num_nodes: Annotated[
        int | None, typer.Option(min=1, help="Emulate a cluster on this machine.")
    ] = None,
    ray_object_store_memory: Annotated[
        int | None,
        typer.Option(min=80_000_000, metavar="BYTES", help="The size of Ray's object store."),
    ] = None,
    verbose: Annotated[
        int, typer.Option("-v", count=True, help="A line for each result. -vv prints all of it.")
    ] = 0,
) -> None:
    """Train the experiments in a file."""
    if ray_address:
        allow_cluster()
    from procgen_kit.cli.train import RayOptions, train
    from procgen_kit.experiment.loading import load_trials
    from procgen_kit.runs.folder import Destination

    trials = load_trials(file, overrides or [], seeds or [])
    ray = RayOptions(
        ray_address, ray_num_cpus, ray_num_gpus, ray_object_store_memory, ray_num_nodes
    )
    raise typer.Exit(train(trials, file, Destination(local_dir, upload_dir, resume), ray, verbose))


@app.command()
def check(
    file: File,
    overrides: Overrides = None,
    seeds: Seeds = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the trials as JSON.")] = False,
) -> None:
    """Validate a file and show it resolved, without starting Ray."""
    from procgen_kit.cli.check import check

    check(file, overrides or [], seeds or [], as_json)


@app.command()
def rollout(
    path: Annotated[
        str | None, typer.Argument(help="A checkpoint, or a folder above some for the newest.")
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option(
            "-f", "--config-file", metavar="FILE", help="Instead of PATH: this experiment's newest."
        ),
    ] = None,
    local_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="With -f: where its results went.")
    ] = None,
    episodes: Annotated[int, typer.Option(min=1, help="How many episodes to play.")] = 5,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Decides levels and actions.  [default: fresh]")
    ] = None,
    config: Annotated[
        str, typer.Option(metavar="JSON", help="Changes to explore, env_config or horizon.")
    ] = "{}",
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write the results here.")
    ] = None,
    video_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write an MP4 of each episode here.")
    ] = None,
) -> None:
    """Play whole episodes with a trained policy and report its score."""
    from procgen_kit.cli.rollout import choose_checkpoint, rollout

    rollout(choose_checkpoint(path, file, local_dir), episodes, seed, config, json_file, video_dir)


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


@app.command()
def kuberay(
    file: File,
    image: Annotated[str, typer.Option(help="An image built from this workspace's Dockerfile.")],
    upload_dir: Annotated[
        str,
        typer.Option(metavar="URI", help="Where results outlive the pods, as in s3://bucket/x."),
    ],
    overrides: Overrides = None,
    seeds: Seeds = None,
) -> None:
    """Print a KubeRay RayJob that trains a file on Kubernetes."""
    from procgen_kit.cli.kuberay import print_ray_job

    print_ray_job(file, overrides or [], seeds or [], image, upload_dir)


def main(command: str | None = None, workspace: Path | None = None) -> None:
    """By default the command comes from `sys.argv`, and the workspace from the current folder."""
    from procgen_kit.cli import output
    from procgen_kit.plugins.registry import use_workspace
    from procgen_kit.plugins.workspace import around

    apply_ray_settings()
    # Idle torch threads would otherwise spin on the cores that the games need in their turn.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    use_workspace(workspace or around(Path.cwd()))
    try:
        app([*filter(None, [command]), *sys.argv[1:]], prog_name="procgen-kit")
    except (InputError, RunError) as error:
        output.error(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
