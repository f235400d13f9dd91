"""Parameterised-action DDPG (Hausknecht and Stone, 2016)."""

from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from algorithms.actor_critic.ddpg import DDPG, DDPGConfig, DeterministicPolicy
from algorithms.hybrid.actions import HybridActions, exploring
from procgen_kit.api import Schedule, Task, Tree, independent_samples, register_algorithm

_LOGIT_PENALTY = 1e-3
"""Keeps the softmax from saturating, after which the choice would get no gradient."""


class HybridConfig(DDPGConfig):
    epsilon: Schedule = [(0, 1.0), (10_000, 0.05)]
    """The chance of a random choice, or a schedule."""


class PADDPGConfig(HybridConfig):
    gumbel_temperature: PositiveFloat | None = None
    """If set, the critic sees a one-hot choice from a Gumbel softmax, and parameters from tanh.
    Null is the paper's form: it sees the actor's raw outputs, bounded by inverting gradients."""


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


class ScoringPolicy(HybridPolicy):
    """Outputs a score for each choice and then all the parameters, and records the `scores`."""

    def forward(self, observations: Tree) -> Tensor:
        outputs: Tensor = self.network(observations)
        return outputs

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        outputs = self(observations)
        if explore:
            is_random = exploring(self, self.epsilon, outputs[:, :1])
            outputs = (2 * torch.rand_like(outputs) - 1).where(is_random, self.explored(outputs))
        scores, parameters = outputs.split([self.hybrid.choices, self.hybrid.size], -1)
        return self.hybrid.pack(scores.argmax(-1), parameters.clamp(-1, 1)), {"scores": scores}


def with_inverting_gradients(outputs: Tensor) -> Tensor:
    """Scale each output's gradient by its distance to the bound, ±1, that descent moves it towards.

    Beyond that bound the distance is negative, so the gradient pulls the output back.
    """
    values = outputs.detach()
    outputs.register_hook(lambda gradient: gradient * (1 + gradient.sign() * values) / 2)
    return outputs


class GumbelPolicy(HybridPolicy):
    def parts(self, observations: Tree) -> tuple[Tensor, Tensor]:
        """Return the choice's logits, and all the parameters."""
        logits, raw = self.network(observations).split([self.hybrid.choices, self.hybrid.size], -1)
        return logits, raw.tanh()

    def forward(self, observations: Tree) -> Tensor:
        return torch.cat(self.parts(observations), -1)

    def for_critic(self, one_hot: Tensor, parameters: Tensor) -> Tensor:
        """Join the one-hot choice and its parameters, with 0 for those of the other choices."""
        return torch.cat([one_hot, parameters * (one_hot.detach() @ self.hybrid.owned)], -1)

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        logits, parameters = self.parts(observations)
        parameters = self.explored(parameters) if explore else parameters
        return self.hybrid.pack(self.choose(logits, explore), parameters), {}


@register_algorithm("PADDPG")
class PADDPG(DDPG[PADDPGConfig]):
    """DDPG for hybrid actions, whose actor scores each choice and gives all their parameters."""

    policy: Any
    config_class = PADDPGConfig

    @classmethod
    def make_policy(cls, config: PADDPGConfig, task: Task) -> HybridPolicy:
        policy_class = GumbelPolicy if config.gumbel_temperature else ScoringPolicy
        return policy_class(config, task, with_logits=True)

    def _one_hot_action(self, choices: Tensor, parameters: Tensor) -> Tensor:
        one_hot = nn.functional.one_hot(choices, self.policy.hybrid.choices).float()
        actions: Tensor = self.policy.for_critic(one_hot, parameters)
        return actions

    def update(self, data: dict[str, Tree]) -> Tensor | None:
        choices, parameters = self.policy.hybrid.unpack(data["actions"])
        if self.config.gumbel_temperature:
            return super().update(data | {"actions": self._one_hot_action(choices, parameters)})
        return super().update(data | {"actions": torch.cat([data["scores"], parameters], -1)})

    def next_actions(self, observations: Tree) -> Tensor:
        if self.config.gumbel_temperature:
            logits, parameters = self.target_actor.module.parts(observations)
            return self._one_hot_action(logits.argmax(-1), parameters)
        return super().next_actions(observations).clamp(-1, 1)

    @independent_samples
    def actor_loss(self, policy: Any, observations: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        if temperature := self.config.gumbel_temperature:
            logits, parameters = policy.parts(observations)
            one_hot = nn.functional.gumbel_softmax(logits, temperature, hard=True)
            q = self.critics(observations, policy.for_critic(one_hot, parameters), first=True)
            return _LOGIT_PENALTY * logits.square().mean() - q.mean(), {}
        actions = with_inverting_gradients(policy(observations))
        return -self.critics(observations, actions, first=True).mean(), {}
