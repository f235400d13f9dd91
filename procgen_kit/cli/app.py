"""The `procgen-kit` command: its list of subcommands, and the set-up of its process."""

import atexit
import gc
import os
import sys
from pathlib import Path

import typer

from procgen_kit.cli import competition_commands
from procgen_kit.cli.agent_commands import collect, export, rollout
from procgen_kit.cli.eject import eject
from procgen_kit.cli.report import report
from procgen_kit.cli.slurm import slurm
from procgen_kit.cli.training_commands import check, kuberay, train
from procgen_kit.cli.viewer import play, watch
from procgen_kit.cli.workspace_commands import check_env, init, list_names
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
for each in (train, check, rollout, collect, export, init, check_env, kuberay):
    app.command()(each)
app.command("list")(list_names)
app.command()(watch)
app.command()(play)
for competition_command in competition_commands.COMMANDS:
    app.command()(competition_command)
app.command()(report)
app.command()(slurm)
app.command()(eject)


def main(command: str | None = None, workspace: Path | None = None) -> None:
    """By default the command comes from `sys.argv`, and the workspace from the current folder."""
    if sys.platform == "win32":  # The kit forks, locks files with flock and handles SIGHUP.
        sys.exit("Error: on Windows, run procgen-kit in WSL 2. `wsl --install` sets that up.")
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
