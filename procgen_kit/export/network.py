"""A policy as one traceable module, from an env's observations to that env's actions."""

import itertools
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from procgen_kit.environments.faults import layers
from procgen_kit.environments.spaces import examples
from procgen_kit.environments.vector_env import VectorEnv
from procgen_kit.errors import InputError
from procgen_kit.evaluation.backend import backend_of
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.learning.actor_critic import ActorCritic
from procgen_kit.learning.config import SamplingConfig
from procgen_kit.learning.policy import Policy
from procgen_kit.plugins.tensorflow_models import TensorFlowModel
from procgen_kit.sampling.actions import action_converter
from procgen_kit.trees import Tree, leaves, to_tensors, tree_map


def leaf_paths(tree: Tree, path: tuple[str | int, ...] = ()) -> list[tuple[str | int, ...]]:
    """Return the keys and indices that lead to each array of `tree`, in the order of `leaves`."""
    if not isinstance(tree, dict | tuple):
        return [path]
    parts = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return [found for key, part in parts for found in leaf_paths(part, (*path, key))]


def action_table(env: VectorEnv) -> list[int] | None:
    """Return the env's own action for each logit of a Discrete action, and otherwise None."""
    if not isinstance(env.action_space, spaces.Discrete):
        return None
    table = np.arange(int(env.action_space.n)) + int(env.action_space.start)
    for layer in layers(env):
        if type(layer).__name__ == "ReducedActions":  # A workspace file, which may be the user's.
            table = layer.kept[table]  # type: ignore[attr-defined]
    return list(table.tolist())


class EnvActions(nn.Module):
    """Does in torch what `action_converter` does, and then looks up the `action_table`."""

    def __init__(self, env: VectorEnv, config: SamplingConfig) -> None:
        super().__init__()
        self.space: Any = env.action_space
        self.table, self.clips = action_table(env), config.clip_actions
        self.dtype = torch.from_numpy(np.zeros(0, self.space.dtype)).dtype
        self.offset, self.scale = np.asarray(getattr(self.space, "start", 0)), np.ones(())
        if isinstance(self.space, spaces.Box):
            low, high = self.space.low.astype(float), self.space.high.astype(float)
            unrounded = spaces.Box(low, high, dtype=np.float64)
            unrounded.bounded_below = self.space.bounded_below  # A nominal bound gives no scale.
            unrounded.bounded_above = self.space.bounded_above
            convert = action_converter(unrounded, config.model_copy(update={"clip_actions": False}))
            self.offset, one = convert(np.arange(2.0).repeat(self.space.low.size).reshape(2, -1))
            self.scale = one - self.offset

    def forward(self, actions: Tensor) -> Tensor:
        space, actions = self.space, actions.reshape(-1, *self.space.shape)
        if self.table:
            return torch.tensor(self.table)[actions].to(self.dtype)
        if not isinstance(space, spaces.Box):
            return (actions + torch.tensor(self.offset).long()).to(self.dtype)
        actions = torch.tensor(self.offset) + torch.tensor(self.scale) * actions.double()
        if self.clips:
            low, high = (torch.tensor(bound.astype(float)) for bound in (space.low, space.high))
            actions = actions.maximum(low).minimum(high)
        return (actions if self.dtype.is_floating_point else actions.round()).to(self.dtype)


class ExportedPolicy(nn.Module):
    """Maps the arrays of `input_names` to those of `output_names`.

    The inputs are the observation's arrays and then the memory's. The outputs are the logits, the
    greedy actions and the next memory.
    """

    def __init__(self, rollout: Rollout) -> None:
        super().__init__()
        _check_exportable(rollout)
        self.policy: Any = rollout.policy.cpu()
        self.space = rollout.env.observation_space
        self._algorithm: Any = rollout.trial.algorithm
        self.env_actions = EnvActions(rollout.env, rollout.trial.config)
        self.example = to_tensors(examples(self.space, 1))
        for module in self.policy.modules():
            if isinstance(module, ActorCritic):
                module.temperature = 1  # The logits are the network's own.

        policy: Any = self.policy
        self.state = policy.initial_state(torch.arange(1)) if isinstance(policy, Policy) else None
        self.is_memory: list[bool] = []
        """For each array of the state: false if steps leave it alone, as with an env's ε."""
        if self.state is not None:
            with torch.no_grad():
                after = policy.act_with_state(self.example, self.state, False)[2]
            pairs = zip(leaves(self.state), leaves(after), strict=True)
            self.is_memory = [old is not new for old, new in pairs]
        self.initial_memory = self._memory_of(self.state)
        count = len(self.initial_memory)
        self.memory_names = ["memory"] if count == 1 else [f"memory_{i}" for i in range(count)]
        self.output_names = ["logits", "actions", *(f"next_{name}" for name in self.memory_names)]
        self.observation_names = list(map(self._input_name, leaf_paths(self.example)))
        self.input_names = self.observation_names + self.memory_names

    def forward(self, *arrays: Tensor) -> tuple[Tensor, ...]:
        logits, actions, memory = self.choose(*arrays)
        return logits, self.env_actions(actions), *memory

    def choose(self, *arrays: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the logits, the greedy actions as the policy numbers them, and the next memory."""
        given, policy = iter(arrays), self.policy
        observations = tree_map(lambda _: next(given), self.example)
        if not isinstance(policy, Policy):
            logits, actions = self._algorithm.choose(self.policy, self.space, observations)
            return logits, actions, []
        state = after = None
        if self.state is None:
            actions, extras = policy.act(observations, False)
        else:
            is_memory, rows = iter(self.is_memory), arrays[0].shape[0]
            state = tree_map(
                lambda part: next(given) if next(is_memory) else part.expand(rows, *part.shape[1:]),
                self.state,
            )
            actions, extras, after = policy.act_with_state(observations, state, False)
        if (logits := extras.get("action_parameters")) is None:
            if self.memory_names:
                logits = policy.inspect(observations, state).get("action_values")
            else:
                logits = leaves(policy(observations))[0]
        if logits is None:
            raise InputError("this policy's inspect method gives no action_values to export.")
        return logits, actions, self._memory_of(after)

    def _memory_of(self, state: Tree) -> list[Tensor]:
        return list(itertools.compress(leaves(state), self.is_memory))

    def _input_name(self, path: tuple[str | int, ...]) -> str:
        name = ".".join(map(str, path))
        if not path or isinstance(path[0], int):
            return f"observations_{name}" if path else "observations"
        return f"observations.{name}" if name in self.output_names + self.memory_names else name


def _check_exportable(rollout: Rollout) -> None:
    if rollout.trial.config.is_multi_agent:
        raise InputError("a multi-agent policy cannot be exported.")
    if rollout.env.action_space.shape is None:
        raise InputError("a policy with hybrid actions cannot be exported.")
    if any(isinstance(layer, TensorFlowModel) for layer in rollout.policy.modules()):
        raise InputError("a TFModelV2 exports only as a SavedModel. Give --out a folder's name.")
    backend_of(rollout.trial.algorithm).check_exportable(rollout.trial, rollout.policy)
