"""Building a trial's env and policy once, so that a mismatch shows before Ray starts."""

import json
from collections.abc import Sequence
from contextlib import closing

import torch

from procgen_kit.environments.spaces import zeros
from procgen_kit.errors import InputError, RunError, describe, located
from procgen_kit.experiment.machine import Machine, fit
from procgen_kit.experiment.trial import Trial
from procgen_kit.plugins.user_callbacks import load_callbacks
from procgen_kit.trees import to_tensors


def prepare(trials: Sequence[Trial], machine: Machine) -> list[Trial]:
    """The trials, tried out and fitted to the machine."""
    load_callbacks()
    tried = set()
    for trial in trials:
        parts = trial.config.model_dump(include={"env_config", "model", "observation_filter"})
        kind = json.dumps([trial.experiment.run, trial.experiment.env, parts])
        if kind not in tried:
            tried.add(kind)
            with located(trial.name):
                _try_out(trial)
    return [fit(trial, machine) for trial in trials]


def _try_out(trial: Trial) -> None:
    part = f"the env '{trial.experiment.env}' cannot be made"
    try:
        with closing(trial.make_env([0])) as env, torch.no_grad():
            observations = to_tensors(zeros(env.observation_space, 2))
            part = f"config.model: the network fails on observations {env.observation_space}"
            policy = trial.make_policy(env.observation_space, env.action_space)
            policy.act(observations, trial.config.explore)
    except (InputError, RunError):
        raise
    except Exception as error:
        raise InputError(f"{part}: {describe(error)}") from None
