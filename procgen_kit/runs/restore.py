"""`restore`: the checkpoint from which a new run carries on."""

from pathlib import Path

import torch

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.checkpoints.search import Warn, find_checkpoint
from procgen_kit.compat.old_rollouts import todays_path
from procgen_kit.errors import InputError, located
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.experiment.stop import reached
from procgen_kit.experiment.trial import Trial


def checkpoint_to_restore(trial: Trial, warn: Warn) -> Checkpoint | None:
    """Refuses one that the trial could not load."""
    if trial.experiment.restore is None:
        return None
    with located(f"{trial.name}: restore"):
        source = find_checkpoint(todays_path(Path(trial.experiment.restore).expanduser()), warn)
        source.verify()
        if (run := source.description.experiment["run"]) != trial.experiment.run:
            raise InputError(f"{source.folder} was trained by {run}, not {trial.experiment.run}.")
        if key := reached(trial.stop, source.description.result):
            raise InputError(f"{source.folder} has already reached stop.{key}. Raise it.")
        Rollout(trial, source.weights(), 1, 0, torch.device("cpu")).env.close()
    return source
