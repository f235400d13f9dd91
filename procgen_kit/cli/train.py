"""`procgen-kit train`."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from procgen_kit.checkpoints.search import numbered
from procgen_kit.cli import output
from procgen_kit.cli.check import show_notices
from procgen_kit.errors import located
from procgen_kit.experiment.loading import load_trials
from procgen_kit.experiment.machine import Machine
from procgen_kit.experiment.preflight import prepare
from procgen_kit.plugins import workspace
from procgen_kit.runs.planning import Run, plan_runs
from procgen_kit.runtime.signals import Signals
from procgen_kit.runtime.startup import local_ray, this_machine
from procgen_kit.tracking.progress import ProgressDisplay


def train(
    file: Path, overrides: Sequence[str], seeds: Sequence[int], local_dir: str | None, resume: bool
) -> int:
    """Returns the exit status."""
    requested, machine = load_trials(file, overrides, seeds), this_machine()
    with located(file):
        fitted = prepare(requested, machine)
    show_notices(fitted)
    runs = plan_runs(requested, fitted, local_dir, resume, output.notice)
    for run in runs:
        _announce(run)

    with Signals() as signals:
        errors = _run([run for run in runs if not run.is_finished], machine, signals)
    for run in runs:
        _conclude(run, errors.get(run.folder), len(runs))
    if signals.received:
        output.console.print("Interrupted. To continue, run the same command with --resume.")
        return 128 + signals.received
    if errors and len(runs) > 1:
        output.error(f"{len(errors)} of {len(runs)} trials failed.")
    return 1 if errors else 0


def _run(runs: Sequence[Run], machine: Machine, signals: Signals) -> dict[Path, str]:
    if not runs:
        return {}
    with ProgressDisplay(output.console) as display:
        for run in runs:
            display.add(str(run.folder), _title(run) if len(runs) > 1 else "", run.trial.stop)
        with local_ray(machine) as scratch:
            from procgen_kit.runtime.tuning import run_trials

            return run_trials(runs, machine, scratch, display, signals)


def _title(run: Run) -> str:
    return f"{run.trial.name} {run.trial.label}".strip()


def _announce(run: Run) -> None:
    experiment = run.trial.experiment
    if run.is_finished:
        output.console.print(f"{_title(run)} has already finished. Raise its `stop` to train more.")
        return
    what = f"{experiment.run} on {experiment.env}, seed {run.trial.config.seed}"
    output.console.print(f"{_title(run)}: {what}\nResults: {run.folder}")
    if run.resumes:
        steps = run.resumes.description.result["timesteps_total"]
        output.console.print(f"Resuming from {run.resumes.folder.name}, at {steps:,} steps.")


def _conclude(run: Run, error: str | None, runs: int) -> None:
    if error:
        output.error(f"{_title(run)} failed: {error}")
    elif runs > 1:
        output.console.print(_title(run))
    if checkpoints := numbered(run.folder) if run.folder.is_dir() else []:
        output.console.print(f"Checkpoint: {checkpoints[0]}")
        command = shlex.join([*_rollout_command(), str(checkpoints[0]), "--episodes", "100"])
        output.console.print(f"Next: {command}")


def _rollout_command() -> list[str]:
    """One that works as typed, in the shell that this was started from."""
    script = workspace.root() / "run.sh"
    if Path(sys.prefix) == workspace.root() / ".venv" and script.exists():
        return ["./run.sh" if script.parent == Path.cwd() else str(script), "--rollout"]
    if workspace.root() != workspace.around(Path.cwd()):
        return [sys.executable, str(workspace.root() / "rollout.py")]
    installed = Path(sys.executable).with_name("procgen-kit")
    if shutil.which("procgen-kit") == str(installed):
        return ["procgen-kit", "rollout"]
    return [sys.executable, "-m", "procgen_kit", "rollout"]
