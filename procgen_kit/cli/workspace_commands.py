"""The commands about a workspace and its plug-ins. Each imports its work only when it runs."""

import enum
from pathlib import Path
from typing import Annotated

import typer


class Kind(enum.StrEnum):
    algorithms = "algorithms"
    models = "models"
    envs = "envs"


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


def list_names(kind: Kind) -> None:
    """List the names that an experiment file can use."""
    from procgen_kit.cli.listing import list_names

    list_names(kind.value)


def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Make a workspace of your own to edit."""
    from procgen_kit.cli.init import init

    init(folder)
