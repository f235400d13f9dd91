"""`procgen-kit train`."""

import contextlib
import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from procgen_kit.checkpoints.search import numbered
from procgen_kit.cli import output
from procgen_kit.cli.check import show_notices
from procgen_kit.cli.ranking import print_ranking
from procgen_kit.errors import InputError, located
from procgen_kit.experiment.machine import Machine
from procgen_kit.experiment.trial import Trial
from procgen_kit.plugins import workspace
from procgen_kit.runs.folder import Destination
from procgen_kit.runs.planning import Run, plan_runs
from procgen_kit.runs.preflight import prepare
from procgen_kit.runtime.cluster import joined_cluster
from procgen_kit.runtime.signals import Signals
from procgen_kit.runtime.startup import local_ray, object_store_room, this_machine
from procgen_kit.tracking.progress import ProgressDisplay
from procgen_kit.tracking.tracker import Tracker

_CPUS_FOR_RAY_DATA = 4


@dataclass(frozen=True)
class RayOptions:
    address: str | None = None
    cpus: int | None = None
    gpus: int | None = None
    object_store_memory: int | None = None
    nodes: int | None = None


def train(
    requested: Sequence[Trial],
    source: object,
    destination: Destination,
    ray: RayOptions,
    verbose: int = 0,
    concludes: bool = True,
) -> int:
    """Returns the exit status. `source` names where the trials came from, for errors."""
    with contextlib.ExitStack() as last:
        with contextlib.ExitStack() as stack:
            machine, scratch = _machine(ray, stack)
            with located(source):
                fitted = prepare(requested, machine)
            show_notices(fitted)
            runs = plan_runs(requested, fitted, destination, output.notice, last)
            for run in runs:
                _announce(run)

            signals, errors = stack.enter_context(Signals()), {}
            tracker = Tracker(runs if destination.mlflow else [], output.notice)
            last.callback(lambda: tracker.close(is_in_a_hurry=bool(signals.received)))
            if unfinished := [run for run in runs if not run.is_finished]:
                display = stack.enter_context(ProgressDisplay(output.console, verbose))
                for run in unfinished:
                    display.add(str(run.folder), run.title if runs[1:] else "", run.trial.stop)
                if scratch is None:
                    spare = _CPUS_FOR_RAY_DATA * any(r.trial.reads_ray_data for r in unfinished)
                    store = ray.object_store_memory
                    scratch = stack.enter_context(local_ray(machine, store, spare))
                from procgen_kit.rllib.tuning import run_trials

                is_shipped = bool(ray.address)
                errors = run_trials(runs, machine, scratch, is_shipped, display, tracker, signals)
        if concludes:
            _conclude(runs, errors, bool(signals.received))
    return 128 + signals.received if signals.received else int(bool(errors))


def _machine(ray: RayOptions, stack: contextlib.ExitStack) -> tuple[Machine, Path | None]:
    """What the trials may use, and the scratch folder of a cluster that has been joined."""
    if ray.address:
        if ray != RayOptions(ray.address):
            raise InputError("--ray-address joins a cluster as it is. Drop the other --ray flags.")
        return stack.enter_context(joined_cluster(ray.address))
    machine = this_machine()
    gpus = machine.gpus if ray.gpus is None else min(ray.gpus, machine.gpus)
    machine = replace(machine, cpus=ray.cpus or machine.cpus, gpus=gpus)
    if (ray.object_store_memory or 0) * (ray.nodes or 1) > (room := object_store_room()):
        raise InputError(f"--ray-object-store-memory: this machine has room for {room:,} bytes.")
    if ray.nodes:
        machine = replace(machine, cpus=machine.cpus * ray.nodes, cpus_per_node=machine.cpus)
    return machine, None


def _conclude(runs: Sequence[Run], errors: Mapping[Path, str], was_interrupted: bool) -> None:
    for run in runs:
        _conclude_one(run, errors.get(run.folder), len(runs))
    if len(runs) > 1:
        print_ranking(runs, errors)
    if was_interrupted:
        output.console.print("Interrupted. To continue, run the same command with --resume.")
    elif errors and len(runs) > 1:
        output.error(f"{len(errors)} of {len(runs)} trials failed.")


def _announce(run: Run) -> None:
    experiment = run.trial.experiment
    if run.is_finished:
        output.console.print(f"{run.title} has already finished. Raise its `stop` to train more.")
        return
    what = f"{experiment.run} on {experiment.env}, seed {run.trial.config.seed}"
    output.console.print(f"{run.title}: {what}\nResults: {run.folder}")
    if run.resumes:
        steps = run.resumes.description.result["timesteps_total"]
        output.console.print(f"Resuming from {run.resumes.folder.name}, at {steps:,} steps.")


def _conclude_one(run: Run, error: str | None, runs: int) -> None:
    if error:
        output.error(f"{run.title} failed: {error}")
    elif runs > 1:
        output.console.print(run.title)
    if checkpoints := numbered(run.folder) if run.folder.is_dir() else []:
        output.console.print(f"Checkpoint: {checkpoints[0]}")
        if note := os.environ.get("PROCGEN_KIT_CHECKPOINT_NOTE"):  # For run.sh --train --rollout.
            Path(note).write_bytes(bytes(checkpoints[0]))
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
