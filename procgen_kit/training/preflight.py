"""Building a trial's env and policy once, so that a mismatch shows before Ray starts."""

import json
from collections.abc import Sequence
from contextlib import closing

import torch

from procgen_kit.checkpoints.warm_start import pinned_sources
from procgen_kit.datasets.scores import with_reference_returns
from procgen_kit.environments.spaces import examples
from procgen_kit.errors import InputError, collecting_notices, located
from procgen_kit.evaluation.backend import backend_of, blaming
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.experiment.machine import Machine, fit
from procgen_kit.experiment.trial import Trial
from procgen_kit.plugins.user_callbacks import load_callbacks
from procgen_kit.replay.config import OffPolicyConfig
from procgen_kit.training.trial_update import try_update
from procgen_kit.trees import leaves, to_tensors

_BYTES_BESIDE_AN_OBSERVATION = 64


def prepare(trials: Sequence[Trial], machine: Machine, with_update: bool = False) -> list[Trial]:
    """Return the trials, tried out and fitted to the machine. `with_update` tries one update."""
    load_callbacks()
    tried: dict[str, tuple[tuple[int, int], list[str]]] = {}
    prepared = []
    for trial in trials:
        kind = _kind(trial)
        with located(trial.name):
            if getattr(trial.config, "temperature", 1) != 1:
                raise InputError(
                    "config.temperature: is for rollout. Put it under evaluation_config."
                )
            if is_new := kind not in tried:
                with collecting_notices() as notices:
                    tried[kind] = _try_out(trial), notices
            sizes, notices = tried[kind]
            sources = pinned_sources(trial.config)
            starts = [f"{key} is {folder}." for key, folder in sources.items()]
            ready = with_reference_returns(trial).with_config(*notices, *starts, **sources)
            prepared.append(fit(ready, machine))
            _check_memory(prepared[-1], *sizes, machine)
            if with_update and is_new and not backend_of(trial.algorithm).trainable:
                with collecting_notices() as notices:
                    try_update(prepared[-1])
                prepared[-1] = prepared[-1].with_config(*notices)
    return prepared


def _kind(trial: Trial) -> str:
    """Return a key that is shared by trials which differ only in seeds and nonzero coefficients."""
    config = trial.config.model_dump(mode="json", exclude={"seed"})
    if trial.config.validates_all_values:
        config = {k: bool(v) if isinstance(v, float) else v for k, v in config.items()}
    return json.dumps([trial.experiment.run, trial.experiment.env, config])


def _check_memory(trial: Trial, observation_bytes: int, frames: int, machine: Machine) -> None:
    config, kept = trial.config, trial.algorithm.observations_kept(trial.config)
    # A remote runner's batch is also in its own memory, in the object store, and then joined.
    batch = (config.round_length(config.num_envs) + 1) * config.num_envs
    batch *= 3 if config.num_env_runners else 1
    frames = frames if isinstance(config, OffPolicyConfig) else 1
    needed = (batch + kept / frames) * observation_bytes
    needed += (batch + kept) * _BYTES_BESIDE_AN_OBSERVATION
    if needed > machine.memory:
        cause = (
            f"a buffer of {kept:,}"
            if kept > batch
            else f"train_batch_size {config.train_batch_size:,}"
        )
        raise InputError(
            f"config: {cause} observations need about {needed / 1e9:,.1f} GB of memory, but this"
            f" machine has {machine.memory / 1e9:,.1f} GB. Make it smaller."
        )


def _try_out(trial: Trial) -> tuple[int, int]:
    """Return the size of an observation in bytes, and how many frames are stacked in it."""
    backend = backend_of(trial.algorithm)
    with (
        blaming(f"the env '{trial.experiment.env}' cannot be made"),
        closing(trial.make_env([0])) as env,
    ):
        observations = to_tensors(examples(env.observation_space, 1))
        backend.try_out(trial, env)
        if trial.config.evaluation_interval and trial.config.is_multi_agent:
            with blaming("config: its evaluation cannot be set up"):
                weights = trial.make_policy(env.observation_space, env.action_space).state_dict()
                Rollout(trial.for_rollout({}), weights, 1, 0, torch.device("cpu")).env.close()
    size = sum(part[0].nbytes for part in leaves(observations))
    return size, getattr(env.observation_space, "frames", 1)
