"""Building a trial's env and policy once, so that a mismatch shows before Ray starts."""

import json
from collections.abc import Sequence
from contextlib import closing

import torch

from procgen_kit.checkpoints.pretrained import pinned_sources
from procgen_kit.datasets.scores import with_reference_returns
from procgen_kit.environments.spaces import examples
from procgen_kit.errors import InputError, RunError, collecting_notices, describe, located, notify
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.experiment.machine import Machine, fit
from procgen_kit.experiment.trial import Trial
from procgen_kit.learning.actor_critic import ActorCritic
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
            if with_update and is_new and not trial.config.is_stock:
                with collecting_notices() as notices:
                    try_update(prepared[-1])
                prepared[-1] = prepared[-1].with_config(*notices)
    return prepared


def _kind(trial: Trial) -> str:
    """Return a key that is shared by trials which differ only in seeds and nonzero coefficients."""
    config = trial.config.model_dump(mode="json", exclude={"seed"})
    if not trial.config.is_stock:  # RLlib checks its values only when it is built.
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
    part = f"the env '{trial.experiment.env}' cannot be made"
    try:
        with closing(trial.make_env([0])) as env, torch.no_grad():
            observations = to_tensors(examples(env.observation_space, 2))
            part = f"config.model: the network fails on observations {env.observation_space}"
            if trial.config.is_stock:
                part = "config: RLlib refuses it"
                trial.algorithm.try_out(trial)  # type: ignore[attr-defined]
                notify("RLlib's own algorithms can pass timesteps_total by up to one iteration.")
            else:
                policy = trial.make_policy(env.observation_space, env.action_space)
                if (state := policy.initial_state(torch.arange(2))) is None:
                    policy.act(observations, trial.config.explore)
                else:
                    policy.act_with_state(observations, state, trial.config.explore)
                is_pure = state is None and isinstance(policy, ActorCritic)
                is_pure &= env.action_space.shape is not None
                if getattr(trial.config, "cuda_graphs", False) and not is_pure:
                    raise InputError(
                        "config.cuda_graphs: is for PPO and its kin, without memory or hybrid"
                        " actions."
                    )
                if trial.config.evaluation_interval and trial.config.is_multi_agent:
                    part = "config: its evaluation cannot be set up"
                    weights = policy.state_dict()
                    Rollout(trial.for_rollout({}), weights, 1, 0, torch.device("cpu")).env.close()
                part = f"{trial.experiment.run} cannot be set up"
                with torch.enable_grad():
                    algorithm = trial.algorithm(trial.config, policy, torch.device("cpu"))
                if message := algorithm.message_for_envs():
                    env.receive(message)
            size = sum(part[0].nbytes for part in leaves(observations))
            return size, getattr(env.observation_space, "frames", 1)
    except (InputError, RunError):
        raise
    except Exception as error:
        raise InputError(f"{part}: {describe(error)}") from None
