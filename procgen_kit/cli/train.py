"""`procgen-kit train`."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from procgen_kit import cpu, interruption
from procgen_kit.cli import output
from procgen_kit.cli.check import show_notices
from procgen_kit.cli.in_process import train_in_process
from procgen_kit.cli.summary import announce, conclude
from procgen_kit.errors import InputError, located
from procgen_kit.experiment.machine import Machine, this_machine
from procgen_kit.experiment.trial import Trial
from procgen_kit.runs.folder import Destination
from procgen_kit.runs.planning import plan_runs
from procgen_kit.runs.preflight import prepare
from procgen_kit.runtime.cluster import joined_cluster
from procgen_kit.runtime.signals import Signals
from procgen_kit.runtime.startup import local_ray, object_store_room
from procgen_kit.tracking.progress import ProgressDisplay
from procgen_kit.tracking.tracker import Tracker, check_tracking_uri, wandb_project
from procgen_kit.training.trainer import require_no_ray

_CPUS_FOR_RAY_DATA = 4


@dataclass(frozen=True)
class RayOptions:
    address: str | None = None
    cpus: int | None = None
    gpus: int | None = None
    object_store_memory: int | None = None
    nodes: int | None = None
    in_process: bool = False
    """Start no Ray at all."""


def train(
    requested: Sequence[Trial],
    source: object,
    destination: Destination,
    ray: RayOptions,
    verbose: int = 0,
    concludes: bool = True,
    wandb: str | None = None,
) -> int:
    """Train the trials, and return the exit status. `source` names their origin in errors."""
    if destination.mlflow:
        check_tracking_uri()
    project = wandb_project(wandb)
    if ray.in_process:
        if ray != RayOptions(cpus=ray.cpus, gpus=ray.gpus, in_process=True):
            raise InputError("--in-process starts no Ray. Of its flags, only CPUs and GPUs apply.")
        for trial in requested:
            require_no_ray(trial)
    with contextlib.ExitStack() as last:
        with contextlib.ExitStack() as stack:
            machine, scratch = _machine(ray, stack)
            with located(source):
                fitted = prepare(requested, machine)
            show_notices(fitted)
            runs = plan_runs(requested, fitted, destination, output.notice, last)
            for run in runs:
                announce(run)

            signals, errors = stack.enter_context(Signals(interruption.request)), {}
            stack.callback(interruption.withdraw)
            tracker = Tracker(runs, output.notice, destination.mlflow, project)
            last.callback(lambda: tracker.close(is_in_a_hurry=bool(signals.received)))
            if unfinished := [run for run in runs if not run.is_finished]:
                # A live display would draw over a debugger's prompt.
                display = ProgressDisplay(output.console, verbose, is_live=not ray.in_process)
                stack.enter_context(display)
                for run in unfinished:
                    display.add(str(run.folder), run.title if runs[1:] else "", run.trial.stop)
                if ray.in_process:
                    cpu.configure(machine.cpus)
                    errors = train_in_process(unfinished, display, tracker)
                else:
                    if scratch is None:
                        reads = any(run.trial.reads_ray_data for run in unfinished)
                        store, spare = ray.object_store_memory, _CPUS_FOR_RAY_DATA * reads
                        scratch = stack.enter_context(local_ray(machine, store, spare))
                    from procgen_kit.rllib.tuning import run_trials

                    shipped = bool(ray.address)
                    errors = run_trials(runs, machine, scratch, shipped, display, tracker, signals)
        if concludes:
            conclude(runs, errors, bool(signals.received))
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
