"""The commands and their flags. Each imports its work only when it runs, to keep --help quick."""

import enum
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from procgen_kit.errors import InputError, RunError
from procgen_kit.runtime.settings import apply_ray_settings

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
) -> None:
    """Train the experiments in a file."""
    from procgen_kit.cli.train import train

    raise typer.Exit(train(file, overrides or [], seeds or [], local_dir, resume))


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
        Path | None, typer.Argument(help="A checkpoint, or a folder above some for the newest.")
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
