"""One task of a file: the trials that a Slurm array task or a RayJob trains beside the others."""

from collections.abc import Sequence
from dataclasses import replace

from procgen_kit.errors import InputError
from procgen_kit.experiment.trial import Trial
from procgen_kit.runs.folder import Destination
from procgen_kit.runs.resuming import earlier_runs
from procgen_kit.runtime.slurm import tasks_of


def select_task(
    name: str, trials: Sequence[Trial], source: object, destination: Destination
) -> tuple[list[Trial], Destination]:
    """Return the task's trials, and a destination that resumes them if they have begun."""
    if not (own := tasks_of(trials).get(name)):
        raise InputError(f"{source} has changed since the job was written: it has no '{name}'.")
    # The other tasks' runs are in the same folder, and must not be taken for a changed experiment.
    begun = resumable([trial for trial in trials if trial.name == own[0].name], destination)
    resume = bool(own[0].experiment.search) or any(trial.label in begun for trial in own)
    return own, replace(destination, resume=resume)


def resumable(trials: Sequence[Trial], destination: Destination) -> set[str]:
    """Return the labels of the trials that have begun. Refuse an experiment that has changed."""
    plain = [trial for trial in trials if not trial.experiment.search]
    found = earlier_runs(plain, destination, lambda _: None)
    return {trial.label for trial, run in zip(plain, found, strict=True) if run}
