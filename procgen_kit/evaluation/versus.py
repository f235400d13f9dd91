"""Two policies in one two-player env."""

from typing import Any

import torch
from torch import Tensor

from procgen_kit.environments.spaces import AgentSpace
from procgen_kit.learning.policy import Policy
from procgen_kit.trees import Tree


class RandomAgents(Policy):
    """Uniform over what the masks allow."""

    def __init__(self, space: AgentSpace) -> None:
        super().__init__()
        self._is_discrete = space.is_discrete

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        masks = observations["action_masks"]
        uniform = torch.rand(masks.shape, device=masks.device)
        return ((1 + uniform) * masks).argmax(-1) if self._is_discrete else 2 * uniform - 1, {}


class Versus(Policy):
    """The first policy is scored, and changes sides with each episode."""

    def __init__(self, first: Policy, second: Policy, second_explores: bool) -> None:
        super().__init__()
        self.first, self.second = first, second
        self._second_explores, self._begun = second_explores, 0

    def initial_state(self, env_indices: Tensor) -> Tree:
        sides = (self._begun + torch.arange(len(env_indices), device=env_indices.device)) % 2
        self._begun += len(env_indices)
        states = {
            name: getattr(self, name).initial_state(env_indices) for name in ("first", "second")
        }
        return {"sides": sides} | {name: each for name, each in states.items() if each is not None}

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        raise NotImplementedError("this policy has a state, so acts by act_with_state")

    def act_with_state(self, observations: Tree, state: Tree, explore: bool) -> tuple[Any, ...]:
        state, choices = dict(state), []
        for name, explores in (("first", explore), ("second", self._second_explores)):
            policy = getattr(self, name)
            if name in state:
                actions, _, state[name] = policy.act_with_state(observations, state[name], explores)
            else:
                actions, _ = policy.act(observations, explores)
            choices.append(actions.reshape(len(actions), 2, -1))
        scored = torch.nn.functional.one_hot(state["sides"], 2).bool()
        return torch.where(scored[..., None], *choices), {"scored": scored}, state
