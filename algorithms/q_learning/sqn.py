"""Soft Q-network: soft Q-learning (Haarnoja et al., 2017) for discrete actions."""

import math
from typing import Annotated

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from algorithms.actor_critic.temperature import Temperature, TemperatureOptions
from algorithms.q_learning.networks import QHead, choices_in
from procgen_kit.api import (
    Categorical,
    ExploringPolicy,
    Fixed,
    InputError,
    OffPolicyAlgorithm,
    OffPolicyConfig,
    Optimizer,
    Target,
    Task,
    Tree,
    independent_samples,
    register_algorithm,
)


class SQNConfig(TemperatureOptions, OffPolicyConfig):
    grad_clip: PositiveFloat | None = 40
    hiddens: Annotated[list[PositiveInt], Fixed()] = [256]
    """The hidden layers of each head, after the model."""


class SoftQPolicy(ExploringPolicy):
    """The softmax of the lower of two Q heads, at a learnt temperature."""

    def __init__(self, config: SQNConfig, task: Task) -> None:
        super().__init__(config, task)
        choices = choices_in(task.action_space)
        if len(choices) > 1:
            raise InputError(f"SQN needs Discrete actions, not {task.action_space}. Try DQN.")
        self.distribution = Categorical(choices[0])
        self.encoder, width = task.make_encoder()
        self.heads = nn.ModuleList(QHead(width, choices, config.hiddens, False) for _ in range(2))
        self.alpha = Temperature(config, 0.5 * math.log(choices[0]))

    def both(self, observations: Tree) -> Tensor:
        """`[2, batch, action]`."""
        features = self.encoder(observations)
        return torch.stack([head(features).flatten(1) for head in self.heads])

    def forward(self, observations: Tree) -> Tensor:
        logits: Tensor = self.both(observations).amin(0) / self.alpha()
        return self.masking.logits(logits, observations)

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        logits = self(observations)
        if not explore:
            return logits.argmax(-1), {}
        if self.is_warming_up:
            logits = self.masking.logits(torch.zeros_like(logits), observations)
        return self.distribution.sample(logits), {}

    def inspect(self, observations: Tree, state: Tree) -> dict[str, Tensor]:
        logits = self(observations)
        return {"action_parameters": logits, "probabilities": logits.softmax(-1)}


def soft_value(q: Tensor, alpha: Tensor) -> Tensor:
    """The softmax policy's mean Q, plus `alpha` times its entropy."""
    return alpha * (q / alpha).logsumexp(-1)


def masked_alpha_loss(alpha: Temperature, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
    """Scale the entropy target by each row's share of the largest entropy that its mask leaves."""
    entropy, target = data["entropies"].mean(), alpha.target * data["shares"].mean()
    return alpha.log_alpha * (entropy - target), {"alpha": alpha(), "entropy": entropy}


@register_algorithm("SQN")
class SQN(OffPolicyAlgorithm[SQNConfig, SoftQPolicy]):
    """Q-learning with a soft backup and a learnt temperature."""

    config_class = SQNConfig
    supports_action_masks = True

    def __init__(self, config: SQNConfig, policy: SoftQPolicy, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self.optimizer, self.target = Optimizer(policy, config), Target(policy)
        self.alpha_optimizer = Optimizer(policy.alpha, config, config.alpha_lr)

    @classmethod
    def make_policy(cls, config: SQNConfig, task: Task) -> SoftQPolicy:
        return SoftQPolicy(config, task)

    def update(self, data: dict[str, Tree]) -> Tensor | None:
        with torch.no_grad():
            alpha, q = (
                self.policy.alpha(),
                self.target.module.both(data["next_observations"]).amin(0),
            )
            q = self.policy.masking.q_values(q[:, None], data["next_observations"])[:, 0]
            data["targets"] = data["rewards"] + data["discounts"] * soft_value(q, alpha)
            entropy = self.policy.distribution.entropy(self.policy(data["observations"]))
        if masks := self.policy.masking.space:
            counts = masks.legal(data["observations"]).sum(1)
            shares = counts.log() / math.log(max(2, self.policy.distribution.width))
            self.alpha_optimizer.step(masked_alpha_loss, {"entropies": entropy, "shares": shares})
        else:
            self.alpha_optimizer.step(Temperature.loss, entropy)
        return self.optimizer.step(self.loss, data)

    @independent_samples
    def loss(self, policy: SoftQPolicy, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        q = policy.both(data["observations"]).gather(2, data["actions"].expand(2, -1)[..., None])[
            ..., 0
        ]
        losses = nn.functional.huber_loss(q, data["targets"].expand_as(q), reduction="none")
        errors = (q - data["targets"]).abs().mean(0)
        return (data["weights"] * losses).mean(), {"q_mean": q.mean(), "errors": errors}
