"""What one `procgen-kit train` holds while it runs: the machine, Ray, the signals and a tracker."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from procgen_kit import cpu, interruption
from procgen_kit.cli import output
from procgen_kit.cli.in_process import train_in_process
from procgen_kit.cli.summary import announce
from procgen_kit.errors import InputError, located
from procgen_kit.experiment.machine import Machine, gpus_needed, this_machine
from procgen_kit.experiment.trial import Trial
from procgen_kit.runs.folder import Destination
from procgen_kit.runs.planning import Run, plan_runs
from procgen_kit.runtime.cluster import joined_cluster
from procgen_kit.runtime.signals import Signals
from procgen_kit.runtime.startup import local_ray, object_store_room
from procgen_kit.tracking.progress import ProgressDisplay
from procgen_kit.tracking.tracker import Tracker
from procgen_kit.training.preflight import prepare
from procgen_kit.training.trainer import reasons_for_ray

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


@dataclass
class Launch:
    """Plans and trains batches of runs. Ray starts when the first run needs it."""

    source: object
    """Names the trials' origin in errors."""
    destination: Destination
    ray: RayOptions
    verbose: int
    tracker: Tracker
    stack: contextlib.ExitStack
    """Closes when training ends."""
    last: contextlib.ExitStack
    """Closes after the summary."""

    def __post_init__(self) -> None:
        self._machine, self._scratch = _machine(self.ray, self.stack)
        self._shown: set[str] = set()

    @functools.cached_property
    def signals(self) -> Signals:
        """From its first use, a signal asks the runs to save and stop."""
        self.stack.callback(interruption.withdraw)
        return self.stack.enter_context(Signals(interruption.request))

    def prepare(self, requested: Sequence[Trial]) -> list[Trial]:
        """Try the trials out, fit them to the machine, and show each new notice."""
        with located(self.source):
            fitted = prepare(requested, self._machine)
        for text in (text for trial in fitted for text in trial.notices):
            if text not in self._shown:
                self._shown.add(text)
                output.notice(text)
        return fitted

    def plan(
        self,
        requested: Sequence[Trial],
        fitted: Sequence[Trial],
        locks: contextlib.ExitStack,
        resume: bool,
    ) -> list[Run]:
        """Give each trial its run directory, which is locked until `locks` closes."""
        destination = replace(self.destination, resume=resume)
        runs = plan_runs(requested, fitted, destination, output.notice, locks)
        for run in runs:
            announce(run)
        return runs

    def train(self, runs: Sequence[Run], scheduler: object = None) -> dict[Path, str]:
        """Train the unfinished runs, and return the error of each that failed.

        `scheduler` is one of Tune's, for runs that name none themselves.
        """
        ray, signals, tracker = self.ray, self.signals, self.tracker
        tracker.add(runs)
        if not (unfinished := [run for run in runs if not run.is_finished]):
            return {}
        # A live display would draw over a debugger's prompt.
        with ProgressDisplay(output.console, self.verbose, is_live=not ray.in_process) as display:
            for run in unfinished:
                display.add(str(run.folder), run.title if runs[1:] else "", run.trial.stop)
            if ray.in_process:
                cpu.configure(self._machine.cpus)
                return train_in_process(unfinished, display, tracker)
            if self._scratch is None:
                spare = _CPUS_FOR_RAY_DATA * any(run.trial.reads_ray_data for run in unfinished)
                preload = _module_to_preload([run.trial for run in unfinished])
                started = local_ray(self._machine, ray.object_store_memory, spare, preload)
                self._scratch = self.stack.enter_context(started)
            from procgen_kit.rllib.tuning import run_trials

            where = self._machine, self._scratch, bool(ray.address)
            return run_trials(runs, *where, display, tracker, signals, scheduler)


def _module_to_preload(trials: Sequence[Trial]) -> str | None:
    """Return what every worker may import before Ray has told it its GPUs and its thread count."""
    is_one_cpu_process = not any(reasons_for_ray(t) or gpus_needed(t.config) for t in trials)
    return "procgen_kit.rllib.algorithm" if is_one_cpu_process else None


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
