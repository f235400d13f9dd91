"""`restore`: the checkpoint from which a new run carries on, and whether it fits that run."""

from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic_core import to_jsonable_python

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.checkpoints.search import Warn, find_checkpoint
from procgen_kit.compat.old_rollouts import todays_path
from procgen_kit.environments.spaces import examples
from procgen_kit.environments.vector_env import VectorEnv
from procgen_kit.errors import InputError, describe, located
from procgen_kit.evaluation.backend import backend_of
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.experiment.model_section import ModelSection
from procgen_kit.experiment.stop import reached
from procgen_kit.experiment.trial import Trial
from procgen_kit.experiment.variants import flattened
from procgen_kit.layout import BUFFERS, STATE
from procgen_kit.learning.policy import Policy
from procgen_kit.loading.stored import (
    Settings,
    listed,
    stored_defaults,
    stored_trial,
    with_settings,
)
from procgen_kit.options import fixed_options
from procgen_kit.plugins import registry
from procgen_kit.plugins.env_lookup import find_env
from procgen_kit.runs.folder import RunFolder
from procgen_kit.trees import to_tensors, tree_map

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Restore:
    source: Checkpoint
    settings: Settings
    """The stored values that replace defaults which have changed since."""


def checkpoint_to_restore(trial: Trial, warn: Warn) -> Checkpoint | None:
    """Find the trial's `restore`, and refuse one that does not fit."""
    restore = plan_restore(trial, warn)
    return restore.source if restore else None


def plan_restore(trial: Trial, warn: Warn, may_be_finished: bool = False) -> Restore | None:
    """Find the trial's `restore` with the settings that it needs. Refuse one that does not fit."""
    if trial.experiment.restore is None:
        return None
    with located(f"{trial.name}: restore"):
        source = find_checkpoint(todays_path(Path(trial.experiment.restore).expanduser()), warn)
        if STATE not in source.description.sha256:
            raise InputError(
                f"{source.folder} has weights but no training state. Start a run from them with"
                " `policy_from`."
            )
        source.verify()
        if (run := source.description.experiment["run"]) != trial.experiment.run:
            raise InputError(f"{source.folder} was trained by {run}, not {trial.experiment.run}.")
        if not may_be_finished and (key := reached(trial.stop, source.description.result)):
            raise InputError(f"{source.folder} has already reached stop.{key}. Raise it.")
        stored = _stored(source, trial)
        fixed = _fixed_keys(stored, trial, source)
        given_then = {}
        with suppress(InputError):  # A checkpoint may have been copied out of its run.
            given_then = RunFolder.open(source.folder.parent).given
        settings = {
            path: value
            for path, value in stored_defaults(trial, stored, given_then).items()
            if path[0] == "config" and _is_fixed(".".join(path[1:]), fixed)
        }
        try:
            trial = with_settings(trial, settings)
        except InputError:  # They clash with a changed key, which is reported below.
            settings = {}
        if changes := _changes(stored, trial, fixed):
            raise _misfit(source, "\n  ".join(["These keys decide what they mean:", *changes]))
        with torch.random.fork_rng(devices=[]):
            _try_loading(source, stored, trial)
    if settings:
        warn(f"The run takes these settings from {source.folder}: {listed(settings)}.")
    return Restore(source, settings)


def _stored(source: Checkpoint, trial: Trial) -> Trial:
    """Resolve the checkpoint's experiment. If it had another env, that need not exist here."""
    experiment = source.description.experiment
    if experiment["env"] != trial.experiment.env:
        own = trial.config.env_config
        theirs = experiment["config"]["env_config"]
        fixed = fixed_options(find_env(trial.experiment.env).options)
        env_config = own | {key: theirs[key] for key in fixed if key in theirs}
        config = experiment["config"] | {"env_config": env_config, "evaluation_config": {}}
        experiment = experiment | {"env": trial.experiment.env, "config": config}
    return stored_trial(source.description.name, experiment)


def _fixed_keys(stored: Trial, trial: Trial, source: Checkpoint) -> list[str]:
    """List the keys that must not change, with those of the parts that both runs have."""
    keys, configs = fixed_options(type(trial.config)), (stored.config, trial.config)
    keys += [f"env_config.{key}" for key in fixed_options(find_env(trial.experiment.env).options)]
    if BUFFERS in source.description.sha256:
        keys.append("replay_buffer_config.capacity")
    if all(getattr(config, "curiosity", None) for config in configs):
        keys.append("curiosity.type")
    if all(getattr(config, "augmentation_choice", None) == "ucb" for config in configs):
        keys.append("augmentations")  # The bandit's arms.
    if all(getattr(config, "level_replay", None) for config in configs):  # Scores are by level.
        keys += ["env_config.env_name", "env_config.distribution_mode", "env_config.start_level"]
    return keys


def _free_model_keys(trial: Trial) -> list[str]:
    """List the keys under `model` that may change all the same."""
    keys = [f"model.{key}" for key in fixed_options(ModelSection, False)]
    if "custom_model_config" in (model := getattr(trial.config, "model", {})):
        options = registry.require("models", model["custom_model"] or "default").options
        keys += [f"model.custom_model_config.{key}" for key in fixed_options(options, False)]
    return keys


def _is_fixed(key: str, fixed: list[str]) -> bool:
    return any(f"{key}.".startswith(f"{each}.") for each in fixed)


def _changes(stored: Trial, trial: Trial, fixed: list[str]) -> list[str]:
    old, new = _flat_config(stored), _flat_config(trial)
    return [
        f"config.{key}: was {old.get(key)!r}, is now {new.get(key)!r}"
        for key in sorted((old.keys() | new.keys()) - set(_free_model_keys(trial)))
        if _is_fixed(key, fixed) and (old.get(key) or None) != (new.get(key) or None)
    ]


def _flat_config(trial: Trial) -> dict[str, Any]:
    """Flatten `config`, with the defaults that a model's stored options may leave out."""
    config = trial.to_dict()["config"]
    if "custom_model_config" in (model := config.get("model", {})):
        options = registry.require("models", model["custom_model"] or "default").options
        values = dict(options.model_validate(model["custom_model_config"]))
        model["custom_model_config"] = to_jsonable_python(values)
    return flattened(config, ".")


def _try_loading(source: Checkpoint, stored: Trial, trial: Trial) -> None:
    """Load the checkpoint as training would. This also judges the keys of a plug-in."""
    weights = source.weights()
    rollout = Rollout(trial.for_given_weights(), weights, 1, 0, _CPU)
    with closing(rollout.env) as env:
        if backend_of(trial.algorithm).trainable:  # Its state can be loaded only under Ray.
            return
        snapshot = source.snapshot()
        try:
            then, now = (_policy(each, weights, env) for each in (stored, trial))
            is_same = _are_equal(_activations(then, env), _activations(now, env))
            algorithm = trial.algorithm(trial.config, now, _CPU)
            state = snapshot.state["algorithm"] | snapshot.buffers
            if unused := algorithm._unclaimed(state):
                # Drop only the state of parts that the stored settings had and these turn off.
                lost = stored.algorithm(stored.config, then, _CPU)._unclaimed(state)
                state = {k: v for k, v in state.items() if k in lost or k not in unused}
            algorithm._restore(state)
        except Exception as error:
            raise _misfit(source, f"{' '.join(describe(error).split()):.400}") from None
    if not is_same:
        raise _misfit(source, "With its settings, the policy computes something else from them.")


def _policy(trial: Trial, weights: dict[str, torch.Tensor], env: VectorEnv) -> Policy:
    torch.manual_seed(0)
    policy = trial.for_given_weights().make_policy(env.observation_space, env.action_space)
    policy.load_state_dict(weights)
    return policy


@torch.no_grad()
def _activations(policy: Policy, env: VectorEnv) -> list[torch.Tensor]:
    """Return the output of each layer with weights, as the policy acts on a random observation."""
    found: list[torch.Tensor] = []

    def record(_layer: Any, _inputs: Any, output: Any) -> None:
        if torch.is_tensor(output):
            found.append(output.clone())

    def noisy(leaf: Any) -> Any:
        return torch.rand(leaf.shape).to(leaf.dtype) if leaf.is_floating_point() else leaf

    torch.manual_seed(0)
    observations = tree_map(noisy, to_tensors(examples(env.observation_space, 2)))
    with ExitStack() as hooks:
        for layer in policy.modules():
            if list(layer.parameters(recurse=False)):
                hooks.enter_context(layer.register_forward_hook(record))
        if (state := policy.initial_state(torch.arange(2))) is None:
            policy.act(observations, False)
        else:
            policy.act_with_state(observations, state, False)
    return found


def _are_equal(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    return len(first) == len(second) and all(
        a.shape == b.shape and torch.allclose(a, b, atol=1e-5, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )


def _misfit(source: Checkpoint, cause: str) -> InputError:
    return InputError(
        f"the weights do not fit this experiment. {cause}\nKeep the settings of {source.folder},"
        " or start from its network alone with config.encoder_from or config.policy_from."
    )
