"""Hybrid PPO (Fan et al., 2019)."""

import math
from typing import Any

import torch
from torch import Tensor

from algorithms.hybrid.actions import HybridActions
from algorithms.policy_gradient.ppo import PPO, PPOConfig
from procgen_kit.api import (
    ActionDistribution,
    ActorCritic,
    Categorical,
    Gaussian,
    Task,
    Tree,
    independent_samples,
    register_algorithm,
)


class Hybrid(ActionDistribution):
    """A choice and independent normals. The parameters are the logits and then the Gaussian's."""

    def __init__(self, hybrid: HybridActions) -> None:
        self.hybrid, self.deviations = hybrid, hybrid.size
        self.choice, self.gaussian = Categorical(hybrid.choices), Gaussian(hybrid.size)
        self.width = self.choice.width + self.gaussian.width

    def _split(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        return parameters[..., : self.choice.width], parameters[..., self.choice.width :]

    def tempered(self, parameters: Tensor, temperature: float) -> Tensor:
        logits, rest = self._split(parameters)
        return torch.cat([logits / temperature, self.gaussian.tempered(rest, temperature)], -1)

    def sample(self, parameters: Tensor) -> Any:
        logits, rest = self._split(parameters)
        return self.hybrid.pack(self.choice.sample(logits), self.gaussian.sample(rest))

    def mode(self, parameters: Tensor) -> Any:
        logits, rest = self._split(parameters)
        return self.hybrid.pack(self.choice.mode(logits), self.gaussian.mode(rest))

    def log_prob(self, parameters: Tensor, actions: Tree) -> Tensor:
        """Return the log-probabilities of the choice and of its own parameters, `[..., 2]`."""
        (logits, rest), (choices, values) = self._split(parameters), self.hybrid.unpack(actions)
        mean, log_std = rest.chunk(2, -1)
        each = 0.5 * ((values - mean) / log_std.exp()) ** 2 + log_std + 0.5 * math.log(2 * math.pi)
        own = -(each * self.hybrid.owned.to(each.device)[choices]).sum(-1)
        return torch.stack([self.choice.log_prob(logits, choices), own], -1)

    def entropy(self, parameters: Tensor) -> Tensor:
        logits, rest = self._split(parameters)
        return self.choice.entropy(logits) + self.gaussian.entropy(rest)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        (old_logits, old_rest), (logits, rest) = self._split(old), self._split(new)
        return self.choice.kl(old_logits, logits) + self.gaussian.kl(old_rest, rest)


@register_algorithm("HPPO")
class HPPO(PPO):
    """PPO for hybrid actions, which clips the choice's ratio and its parameters' ratio apart."""

    @classmethod
    def make_policy(cls, config: PPOConfig, task: Task) -> ActorCritic:
        return ActorCritic(config, task, Hybrid(HybridActions(task.action_space)))

    @independent_samples
    def policy_error(self, parameters: Tensor, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        # The loss is a mean over both ratios, so doubling the advantage makes it their sum.
        return super().policy_error(
            parameters, data | {"advantages": 2 * data["advantages"][..., None]}
        )
