"""PPO with the value learnt as classification (HL-Gauss; Farebrother et al., 2024)."""

from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from algorithms.policy_gradient.ppo import PPO, PPOConfig
from procgen_kit.api import (
    ActorCritic,
    Task,
    Tree,
    ValueHead,
    independent_samples,
    register_algorithm,
)

_SMOOTHING = 0.75
"""The deviation of the Gaussian around a target, in bin widths."""


class HLGaussConfig(PPOConfig):
    unavailable = {"normalize_values": "the support is fixed"}

    num_bins: PositiveInt = 101
    """Bins of the value distribution."""
    v_max: PositiveFloat = 10
    """The support spans this much on either side of 0, in units of the scaled rewards."""


class HistogramValueHead(ValueHead):
    """Predicts a categorical distribution over returns, whose mean is the value."""

    edges: Tensor

    def __init__(self, width: int, config: HLGaussConfig) -> None:
        super().__init__(width)
        self.linear = nn.Linear(width, config.num_bins)
        nn.init.orthogonal_(self.linear.weight, gain=0.01)
        nn.init.zeros_(self.linear.bias)
        edges = torch.linspace(-config.v_max, config.v_max, config.num_bins + 1)
        self.register_buffer("edges", edges)

    def forward(self, features: Tensor) -> Tensor:
        values: Tensor = self.linear(features).softmax(-1) @ (self.edges[1:] + self.edges[:-1]) / 2
        return values

    def cross_entropy(self, features: Tensor, targets: Tensor) -> Tensor:
        """Return the mean cross-entropy with a Gaussian around each of `targets`, `[sample]`."""
        deviation = _SMOOTHING * (self.edges[1] - self.edges[0])
        centres = targets.clamp(self.edges[0], self.edges[-1])[:, None]
        mass = torch.special.ndtr((self.edges - centres) / deviation).diff()
        return nn.functional.cross_entropy(self.linear(features), mass / mass.sum(-1, True))


@register_algorithm("HLGaussPPO")
class HLGaussPPO(PPO):
    """PPO whose value loss is a cross-entropy over bins of the return."""

    config_class = HLGaussConfig

    @classmethod
    def make_policy(cls, config: Any, task: Task) -> ActorCritic:
        policy = ActorCritic(config, task)
        policy.value_head = HistogramValueHead(policy.action_head.in_features, config)
        return policy

    @independent_samples
    def loss(self, policy: Any, data: dict[str, Tree]) -> tuple[Tensor, dict[str, Tensor]]:
        features = policy.features(data["observations"])
        total, metrics = self.policy_error(policy.action_parameters(features), data)
        metrics["vf_loss"] = policy.value_head.cross_entropy(features, data["targets"])
        return total + self.config.vf_loss_coeff * metrics["vf_loss"], metrics
