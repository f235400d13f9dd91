"""What the script of `procgen-kit slurm` runs."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from procgen_kit.cli import output
from procgen_kit.cli.check import show_notices
from procgen_kit.cli.launch import RayOptions
from procgen_kit.cli.tasks import resumable, select_task
from procgen_kit.cli.train import train
from procgen_kit.errors import located
from procgen_kit.experiment.machine import this_machine
from procgen_kit.experiment.stop import INTERRUPTED
from procgen_kit.experiment.trial import Trial
from procgen_kit.loading.stored import stored_trial
from procgen_kit.runs.folder import Destination, runs_in
from procgen_kit.runs.planning import Run
from procgen_kit.runs.result_files import read_results
from procgen_kit.runtime.slurm import allocation
from procgen_kit.runtime.startup import object_store_room
from procgen_kit.tracking.tracker import Tracker
from procgen_kit.training.preflight import prepare
from procgen_kit.training.trainer import reasons_for_ray

_OBJECT_STORE_SHARE = 0.3
"""Ray's own default, which it would take of the whole node's memory."""


def check_tasks(trials: Sequence[Trial], file: Path, destination: Destination) -> None:
    """Raise the errors that the tasks would meet only after their wait in the queue."""
    with located(file):
        prepare(trials, replace(this_machine(), memory=float("inf")))
    show_notices(trials)
    resumable(trials, destination)


def run_task(name: str, trials: Sequence[Trial], file: Path, destination: Destination) -> int:
    """Train or resume one task's trials within the allocation, and return the exit status."""
    own, destination = select_task(name, trials, file, destination)
    given = allocation()
    ray = RayOptions(cpus=given.cpus, gpus=given.gpus, in_process=True)
    if any(map(reasons_for_ray, own)):
        store = int(_OBJECT_STORE_SHARE * min(given.memory, object_store_room()))
        ray = replace(ray, in_process=False, object_store_memory=max(store, 80_000_000))
    # SQLite's locks do not hold between the nodes of a network file system.
    has_server = not (os.environ.get("MLFLOW_TRACKING_URI") or "sqlite").startswith("sqlite")
    destination = replace(destination, mlflow=destination.mlflow and has_server)
    return train(own, file, destination, ray)


def fill_mlflow(trials: Sequence[Trial], destination: Destination) -> None:
    """Copy the finished runs of these trials' experiments into MLflow."""
    runs = []
    for parent in dict.fromkeys(map(destination.folder, trials)):
        for folder in runs_in(parent, output.notice):
            last = (read_results(folder.path) or [{}])[-1]
            if last.get("stop_reason") not in (None, INTERRUPTED):
                trial = stored_trial(parent.name, folder.record["requested"])
                runs.append(Run(trial, folder.path, None, is_finished=True))
    output.console.print(f"Copying {len(runs)} finished runs into MLflow.")
    Tracker(runs, output.notice).close(is_in_a_hurry=False)
