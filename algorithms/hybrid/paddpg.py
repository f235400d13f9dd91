"""Parameterised-action DDPG (Hausknecht and Stone, 2016), with a Gumbel softmax for the choice."""

from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from algorithms.actor_critic.ddpg import DDPG, DDPGConfig, DeterministicPolicy
from algorithms.hybrid.actions import HybridActions, exploring
from procgen_kit.api import Schedule, Task, Tree, register_algorithm

_LOGIT_PENALTY = 1e-3
"""Keeps the softmax from saturating, after which the choice would get no gradient."""


class HybridConfig(DDPGConfig):
    epsilon: Schedule = [(0, 1.0), (10_000, 0.05)]
    """The chance of a random choice, or a schedule."""


class PADDPGConfig(HybridConfig):
    gumbel_temperature: PositiveFloat = 1
    """Of the softmax through which the choice gets its gradient."""


class HybridPolicy(DeterministicPolicy):
    def __init__(self, config: HybridConfig, task: Task, with_logits: bool) -> None:
        hybrid = HybridActions(task.action_space)
        super().__init__(config, task, hybrid.size + with_logits * hybrid.choices)
        self.hybrid, self.epsilon = hybrid, config.epsilon

    def choose(self, scores: Tensor, explore: bool) -> Tensor:
        choices = scores.argmax(-1)
        if not explore:
            return choices
        is_random = exploring(self, self.epsilon, scores[:, 0])
        return torch.where(is_random, torch.randint_like(choices, self.hybrid.choices), choices)


class GumbelPolicy(HybridPolicy):
    def parts(self, observations: Tree) -> tuple[Tensor, Tensor]:
        """The choice's logits, and all the parameters."""
        logits, raw = self.network(observations).split([self.hybrid.choices, self.hybrid.size], -1)
        return logits, raw.tanh()

    def forward(self, observations: Tree) -> Tensor:
        return torch.cat(self.parts(observations), -1)

    def for_critic(self, one_hot: Tensor, parameters: Tensor) -> Tensor:
        """Without the parameters of the choices not taken, which have no effect."""
        return torch.cat([one_hot, parameters * (one_hot.detach() @ self.hybrid.owned)], -1)

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        logits, parameters = self.parts(observations)
        parameters = self.explored(parameters) if explore else parameters
        return self.hybrid.pack(self.choose(logits, explore), parameters), {}


@register_algorithm("PADDPG")
class PADDPG(DDPG[PADDPGConfig]):
    """DDPG for hybrid actions. The choice gets its gradient through a Gumbel softmax."""

    policy: GumbelPolicy
    config_class = PADDPGConfig

    @classmethod
    def make_policy(cls, config: PADDPGConfig, task: Task) -> GumbelPolicy:
        return GumbelPolicy(config, task, with_logits=True)

    def _for_critic(self, choices: Tensor, parameters: Tensor) -> Tensor:
        one_hot = nn.functional.one_hot(choices, self.policy.hybrid.choices).float()
        return self.policy.for_critic(one_hot, parameters)

    def update(self, data: dict[str, Tree]) -> Tensor | None:
        return super().update(
            data | {"actions": self._for_critic(*self.policy.hybrid.unpack(data["actions"]))}
        )

    def next_actions(self, observations: Tree) -> Tensor:
        logits, parameters = self.target_actor.module.parts(observations)
        return self._for_critic(logits.argmax(-1), parameters)

    def actor_loss(self, policy: Any, observations: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        logits, parameters = policy.parts(observations)
        one_hot = nn.functional.gumbel_softmax(logits, self.config.gumbel_temperature, hard=True)
        q = self.critics(observations, policy.for_critic(one_hot, parameters), first=True)
        return _LOGIT_PENALTY * logits.square().mean() - q.mean(), {}
