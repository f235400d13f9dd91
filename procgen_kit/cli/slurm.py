"""`procgen-kit slurm`. Its work is imported only when it runs, to keep --help quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from procgen_kit.cli import flags
from procgen_kit.credentials import redact
from procgen_kit.errors import InputError


def slurm(
    file: flags.File,
    overrides: flags.Overrides = None,
    seeds: flags.Seeds = None,
    local_dir: flags.LocalDir = None,
    upload_dir: flags.UploadDir = None,
    no_mlflow: flags.NoMlflow = False,
    task: Annotated[str | None, typer.Option(hidden=True)] = None,
    fill_mlflow: Annotated[bool, typer.Option("--fill-mlflow", hidden=True)] = False,
) -> None:
    """Print a Slurm batch script, with an array task for each game, seed and variant."""
    from procgen_kit.cli import slurm_tasks
    from procgen_kit.loading.trials import load_trials
    from procgen_kit.runs.folder import Destination
    from procgen_kit.runtime.slurm import batch_script

    trials = load_trials(file, overrides or [], seeds or [])
    destination = Destination(local_dir, upload_dir, mlflow=not no_mlflow)
    if task is not None:
        raise typer.Exit(slurm_tasks.run_task(task, trials, file, destination))
    if fill_mlflow:
        slurm_tasks.fill_mlflow(trials, destination)
        return

    given = [("--config-file", str(file)), ("--local-dir", local_dir), ("--upload-dir", upload_dir)]
    given += [("--set", text) for text in overrides or []]
    given += [("--seed", str(seed)) for seed in seeds or []]
    if any(text and redact(text) != text for _, text in given):
        raise InputError(
            "a URI holds credentials, which the script would show. Leave them out, and set them in"
            " the environment from which you submit it."
        )
    slurm_tasks.check_tasks(trials, file, destination)
    arguments = [f"{flag}={text}" for flag, text in given if text] + ["--no-mlflow"] * no_mlflow
    command = [sys.executable, "-m", "procgen_kit", "slurm", *arguments]
    print(batch_script(trials, command, Path.cwd()), end="")
