"""Building a trial's env and policy once, so that a mismatch shows before Ray starts."""

import json
from collections.abc import Sequence
from contextlib import closing

import torch

from procgen_kit.environments.spaces import examples
from procgen_kit.errors import InputError, RunError, collecting_notices, describe, located
from procgen_kit.experiment.machine import Machine, fit
from procgen_kit.experiment.trial import Trial
from procgen_kit.plugins.user_callbacks import load_callbacks
from procgen_kit.trees import to_tensors


def prepare(trials: Sequence[Trial], machine: Machine) -> list[Trial]:
    """The trials, tried out and fitted to the machine."""
    load_callbacks()
    notices: dict[str, list[str]] = {}
    prepared = []
    for trial in trials:
        parts = trial.config.model_dump(include={"env_config", "model", "observation_filter"})
        kind = json.dumps([trial.experiment.run, trial.experiment.env, parts])
        with located(trial.name):
            if kind not in notices:
                with collecting_notices() as notices[kind]:
                    _try_out(trial)
            prepared.append(fit(trial.with_config(*notices[kind]), machine))
    return prepared


def _try_out(trial: Trial) -> None:
    part = f"the env '{trial.experiment.env}' cannot be made"
    try:
        with closing(trial.make_env([0])) as env, torch.no_grad():
            observations = to_tensors(examples(env.observation_space, 2))
            part = f"config.model: the network fails on observations {env.observation_space}"
            policy = trial.make_policy(env.observation_space, env.action_space)
            policy.act(observations, trial.config.explore)
    except (InputError, RunError):
        raise
    except Exception as error:
        raise InputError(f"{part}: {describe(error)}") from None
