"""`procgen-kit train`."""

import contextlib
from collections.abc import Sequence

from procgen_kit.cli import output
from procgen_kit.cli.launch import Launch, RayOptions
from procgen_kit.cli.search import SearchLoop
from procgen_kit.cli.summary import conclude
from procgen_kit.errors import InputError
from procgen_kit.experiment.trial import Trial
from procgen_kit.runs.folder import Destination
from procgen_kit.tracking.tracker import Tracker, check_tracking_uri, wandb_project
from procgen_kit.training.trainer import require_no_ray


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
    tracker = Tracker([], output.notice, destination.mlflow, wandb_project(wandb))
    if ray.in_process:
        if ray != RayOptions(cpus=ray.cpus, gpus=ray.gpus, in_process=True):
            raise InputError("--in-process starts no Ray. Of its flags, only CPUs and GPUs apply.")
        for trial in requested:
            require_no_ray(trial)
    search = None
    with contextlib.ExitStack() as last:
        with contextlib.ExitStack() as stack:
            launch = Launch(source, destination, ray, verbose, tracker, stack, last)
            if any(trial.experiment.search for trial in requested):
                search = SearchLoop(requested, launch)
            else:
                runs = launch.plan(requested, launch.prepare(requested), last, destination.resume)
            signals = launch.signals
            last.callback(lambda: tracker.close(is_in_a_hurry=bool(signals.received)))
            if search:
                search.run()
            else:
                errors = launch.train(runs)
        if search:
            search.conclude()
        elif concludes:
            conclude(runs, errors, bool(signals.received))
    if signals.received:
        return 128 + signals.received
    return int(search.has_failures if search else bool(errors))
