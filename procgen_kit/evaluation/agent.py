"""A trained policy that acts on observations, outside any training loop."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from procgen_kit.checkpoints.search import best_of_run, find_checkpoint
from procgen_kit.environments.masks import MaskedSpace, require_a_legal_action
from procgen_kit.environments.spaces import examples
from procgen_kit.errors import InputError, located, print_notice
from procgen_kit.evaluation.backend import backend_of
from procgen_kit.evaluation.gymnasium_env import GymnasiumVectorEnv
from procgen_kit.evaluation.needed_files import require_plugin_files
from procgen_kit.evaluation.rollout import on_all_levels
from procgen_kit.experiment.trial import Trial
from procgen_kit.experiment.variants import with_value
from procgen_kit.learning.devices import IS_MODEL
from procgen_kit.learning.gpus import find_gpus
from procgen_kit.learning.policy import Policy
from procgen_kit.loading.stored import stored_trial
from procgen_kit.plugins import registry, workspace
from procgen_kit.plugins.objects import Objects, objects_of, with_names
from procgen_kit.sampling.actions import action_converter
from procgen_kit.seeding import derive_seed, fresh_seed, preserving_random_state
from procgen_kit.trees import Tree, leaves, put, to_arrays, tree_map


@dataclass(frozen=True)
class Inspection:
    """What a policy computes from a batch of observations. What it lacks is None."""

    probabilities: NDArray[np.float32] | None = None
    """Of each discrete action, `[batch, action]`."""
    values: NDArray[np.float32] | None = None
    """The state values `[batch]`, in the units of the rewards as the algorithm scales them."""
    features: NDArray[np.float32] | None = None
    """The model's output, `[batch, width]`."""
    action_values: NDArray[np.float32] | None = None
    """The Q-values `[batch, action]`."""
    action_parameters: NDArray[np.float32] | None = None
    """The logits, or the means and then the log deviations of continuous actions."""


class Agent:
    """A policy with its weights, and the env that it was trained in.

    Get one from `load_agent` or `Trainer.agent`. The experiment's `evaluation_config` applies.
    """

    def __init__(
        self,
        trial: Trial,
        weights: Mapping[str, torch.Tensor],
        device: str | torch.device = "cpu",
        objects: Objects | None = None,
    ) -> None:
        self.trained_as, self.device, self._objects = trial, usable_device(device), objects or {}
        self._weights = dict(weights)
        self._config = trial.for_rollout({}).config
        with preserving_random_state():
            env = self.trial().make_env([0])
            env.close()
            policy = backend_of(trial.algorithm).load_policy(self.trial(), self._weights, env)
        self._policy = None if policy is None else policy.to(self.device)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._convert = action_converter(self.action_space, self._config)
        self._example = examples(self.observation_space, 1)
        self._state: Tree = None

    @property
    def acts_step_by_step(self) -> bool:
        """Whether it has `act` and `inspect`. RLlib's own agents play only whole episodes."""
        return self._policy is not None

    @property
    def policy(self) -> Policy:
        """The `torch.nn.Module` that chooses the actions."""
        if self._policy is None:
            raise InputError(
                f"{self.trained_as.experiment.run} is RLlib's own algorithm, whose policy acts only"
                " through RLlib's connectors. Play it with `evaluate` or `procgen-kit rollout`."
            )
        return self._policy

    def trial(self, **changes: Any) -> Trial:
        """Return the experiment as rollout plays it, with these keys of `config` changed."""
        registry.define(self._objects)
        return self.trained_as.for_rollout(on_all_levels(self.trained_as, changes))

    def weights(self) -> dict[str, torch.Tensor]:
        """Return the policy's state dict, with any changes that were made to `policy`."""
        return self._weights if self._policy is None else self._policy.state_dict()

    def make_env(
        self, num_envs: int = 1, seed: int | None = None, **env_config: Any
    ) -> GymnasiumVectorEnv:
        """Return the env with its wrappers, as a Gymnasium vector env. Procgen has all levels.

        Args:
            num_envs: The size of each batch of observations.
            seed: Decides the levels. `reset(seed=...)` does too.
            **env_config: Changes to the env's options.
        """

        def make(seed: int) -> Any:
            seeds = [derive_seed(seed, "rollout env", row) for row in range(num_envs)]
            return self.trial(env_config=env_config).make_env(seeds)

        return GymnasiumVectorEnv(make, fresh_seed() if seed is None else seed, self._config)

    @torch.no_grad()
    def act(
        self, observations: Tree, deterministic: bool = False, episode_start: Any = None
    ) -> Tree:
        """Return an action for each observation, in the env's action space: `[batch, ...]`.

        Args:
            observations: A batch, as the env of `make_env` gives them.
            deterministic: Take the most likely action. Otherwise actions are sampled, unless the
                experiment's rollout has `explore: false`, as a Q-learner's does.
            episode_start: `[batch]` booleans. An agent with memory clears it for these rows.
        """
        seen, explore = self._as_tensors(observations), self._config.explore and not deterministic
        if (state := self._state_for(seen, episode_start)) is None:
            actions, _ = self.policy.act(seen, explore)
        else:
            actions, _, self._state = self.policy.act_with_state(seen, state, explore)
        return self._convert(to_arrays(actions))

    @torch.no_grad()
    def inspect(self, observations: Tree, episode_start: Any = None) -> Inspection:
        """Return what the policy makes of a batch of observations. Its memory does not move on."""
        seen, features = self._as_tensors(observations), []
        model = next((each for each in self.policy.modules() if IS_MODEL in vars(each)), None)
        hook = model and model.register_forward_hook(lambda *call: features.append(call[2]))
        try:
            with preserving_random_state():
                found = self.policy.inspect(seen, self._state_for(seen, episode_start))
        finally:
            if hook:
                hook.remove()
        return Inspection(**to_arrays(found | ({"features": features[0]} if features else {})))

    def fork(self, repeats: int = 1) -> "Agent":
        """Return an agent that shares this policy and has its own copy of the memory.

        Args:
            repeats: How many consecutive rows of its batches continue each of this agent's rows.
        """
        other = copy.copy(self)  # A memory is replaced and never changed in place, so is shared.
        if self._state is not None and repeats > 1:
            other._state = tree_map(lambda part: part.repeat_interleave(repeats, 0), self._state)
        return other

    def _as_tensors(self, observations: Tree) -> Tree:
        def convert(example: NDArray[Any], given: Any) -> torch.Tensor:
            array = given.cpu().numpy() if torch.is_tensor(given) else np.asarray(given)
            if array.ndim != example.ndim or array.shape[1:] != example.shape[1:]:
                raise InputError(
                    f"observations: should be a batch, {['batch', *example.shape[1:]]}, but have"
                    f" the shape {list(array.shape)}. For a single one, add an axis with [None]."
                )
            if array.dtype.kind == "f" and example.dtype.kind != "f":
                raise InputError(f"observations: should be {example.dtype}, not {array.dtype}.")
            return torch.from_numpy(array.astype(example.dtype, order="C")).to(self.device)

        is_tuple = isinstance(observations, tuple) and not isinstance(self._example, tuple)
        if is_tuple and observations and isinstance(observations[-1], dict):
            raise InputError(
                "observations: this is all that `reset` or `step` returned. Pass its first item."
            )
        if not isinstance(space := self.observation_space, MaskedSpace):
            return tree_map(convert, self._example, observations)
        if not isinstance(observations, Mapping) or observations.keys() != space.keys():
            raise InputError(f"observations: should be a dict with the keys {list(space)}.")
        tensors = tree_map(convert, self._example, observations)
        require_a_legal_action(to_arrays(space.legal(tensors)), self.action_space)
        return tensors

    def _state_for(self, seen: Tree, episode_start: Any) -> Tree:
        """Return a copy of the memory, cleared where an episode starts. None if there is none."""
        rows = torch.arange(len(leaves(seen)[0]), device=self.device)
        if (fresh := self.policy.initial_state(rows)) is None:
            return None
        fresh = tree_map(torch.clone, fresh)
        starts = np.broadcast_to(np.asarray(episode_start, bool), len(rows))
        if self._state is None or starts.all():
            return fresh
        if (before := len(leaves(self._state)[0])) != len(rows):
            raise InputError(
                f"this agent remembers {before} episodes, but the batch has {len(rows)}. Pass"
                " episode_start=True to begin new ones."
            )
        going_on = rows[torch.from_numpy(~starts).to(self.device)]
        put(fresh, going_on, tree_map(lambda part: part[going_on], self._state))
        return fresh


def usable_device(name: str | torch.device) -> torch.device:
    """Return this torch device, or raise InputError if the machine has no such device."""
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()  # A device such as `meta` holds no data.
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        problem = find_gpus().problem if str(name).startswith("cuda") else None
        cause = problem or str(error).partition("\n")[0]
        raise InputError(f"cannot use the device '{name}': {cause}") from None


def load_agent(
    path: str | os.PathLike[str],
    device: str | torch.device = "cpu",
    *,
    best: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> Agent:
    """Load the policy of a checkpoint.

    Args:
        path: A checkpoint, a folder above some for the newest, or `pretrained:GAME`.
        device: Where the policy runs.
        best: Take that run's best checkpoint instead.
        overrides: Dotted keys of the experiment, such as the objects that it was trained with:
            `{"env": make_my_env, "config.model.custom_model": MyNet}`.
    """
    workspace.ensure_active()
    device = usable_device(device)
    checkpoint, objects = find_checkpoint(Path(path).expanduser(), print_notice), Objects()
    checkpoint = best_of_run(checkpoint) if best else checkpoint
    experiment = checkpoint.description.experiment
    for key, value in with_names(overrides or {}, objects).items():
        experiment = with_value(experiment, tuple(key.split(".")), value)
    objects = objects_of(checkpoint.folder, experiment, objects)
    registry.define(objects)
    if not overrides:
        require_plugin_files(checkpoint)
    with located(checkpoint.folder):
        trial = stored_trial(checkpoint.description.name, experiment)
        return Agent(trial, checkpoint.weights(), device, objects)
