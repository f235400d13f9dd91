"""Soft actor-critic (Haarnoja et al., 2018), and its discrete form (Christodoulou, 2019)."""

import math
from typing import Any, ClassVar, TypeVar

import torch
from gymnasium import spaces
from torch import Tensor, nn

from algorithms.actor_critic.critics import CriticAlgorithm, CriticConfig, Critics, action_size
from algorithms.actor_critic.temperature import Temperature, TemperatureOptions
from procgen_kit.api import (
    Categorical,
    ExploringPolicy,
    Optimizer,
    Schedule,
    Task,
    Tree,
    independent_samples,
    leaves,
    register_algorithm,
)

_LOG_NORMAL = 0.5 * math.log(2 * math.pi) + 2 * math.log(2)


class SACConfig(TemperatureOptions, CriticConfig):
    lr: Schedule = 3e-4


class SoftPolicy(ExploringPolicy):
    """A softmax over discrete actions, or a Gaussian squashed by tanh."""

    def __init__(self, config: SACConfig, task: Task) -> None:
        super().__init__(config, task)
        space = task.action_space
        self.is_discrete = isinstance(space, spaces.Discrete)
        self.size = spaces.flatdim(space) if self.is_discrete else action_size(space)
        encoder, width = task.make_encoder()
        head = nn.Linear(width, self.size * (1 if self.is_discrete else 2))
        head.weight.data.mul_(0.1)
        self.network = nn.Sequential(encoder, head)

    def forward(self, observations: Tree) -> Tensor:
        """Return logits, or the Gaussian's means and then its log deviations, before tanh."""
        parameters: Tensor = self.network(observations)
        return parameters

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        parameters, is_random = self(observations), explore and self.is_warming_up
        if self.is_discrete:
            choices = Categorical(self.size)
            return (choices.sample if explore else choices.mode)(parameters * (not is_random)), {}
        mean, log_std = parameters.chunk(2, -1)
        if is_random:
            return 2 * torch.rand_like(mean) - 1, {}
        if explore:
            mean = mean.addcmul(log_std.clamp(-20, 2).exp(), torch.randn_like(mean))
        return mean.tanh(), {}

    def inspect(self, observations: Tree, state: Tree) -> dict[str, Tensor]:
        """Return the actor's outputs. The critics belong to the learner, so there is no value."""
        parameters = self(observations)
        found = {"probabilities": parameters.softmax(-1)} if self.is_discrete else {}
        return found | {"action_parameters": parameters}


def squashed(parameters: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tanh-Gaussian action for standard normal `noise`, and its log-probability."""
    mean, log_std = parameters.chunk(2, -1)
    log_std = log_std.clamp(-20, 2)
    raw = mean.addcmul(log_std.exp(), noise)
    stretch = 2 * (raw + nn.functional.softplus(-2 * raw))  # Stable where tanh is flat.
    return raw.tanh(), (stretch - log_std - (0.5 * noise.square() + _LOG_NORMAL)).sum(-1)


ConfigT = TypeVar("ConfigT", bound=SACConfig)


@register_algorithm("SAC")
class SAC(CriticAlgorithm[ConfigT, SoftPolicy]):
    """Maximum-entropy actor-critic with a learnt temperature, for Box and Discrete actions."""

    config_class: ClassVar[Any] = SACConfig

    def __init__(self, config: ConfigT, policy: SoftPolicy, device: torch.device) -> None:
        super().__init__(config, policy, device)
        target = 0.5 * math.log(policy.size) if policy.is_discrete else -policy.size
        self.alpha = Temperature(config, target).to(device)
        self.alpha_optimizer = Optimizer(self.alpha, config, config.alpha_lr)

    @classmethod
    def make_policy(cls, config: ConfigT, task: Task) -> SoftPolicy:
        return SoftPolicy(config, task)

    def make_critics(self) -> nn.Module:
        sizes = (0, self.policy.size) if self.policy.is_discrete else (self.policy.size, 1)
        return Critics(self.task, 1 + self.config.twin_q, *sizes)

    @independent_samples
    def q_taken(self, critics: Any, data: Tree) -> Tensor:
        if not self.policy.is_discrete:
            return super().q_taken(critics, data)
        q: Tensor = critics(data["observations"])
        return q.gather(2, data["actions"].expand(len(q), -1)[..., None])[..., 0]

    @independent_samples
    def soft_values(self, policy: SoftPolicy, critics: Any, data: Tree) -> tuple[Tensor, Tensor]:
        """Return the soft state values, Q + α H under the policy, and the entropies H."""
        observations = data["observations"]
        if policy.is_discrete:
            log_probs = policy(observations).log_softmax(-1)
            probabilities = log_probs.exp()
            with torch.no_grad():
                all_q = critics(observations).amin(0)
            q, entropy = (probabilities * all_q).sum(-1), -(probabilities * log_probs).sum(-1)
        else:
            actions, log_probs = squashed(policy(observations), data["noise"])
            q, entropy = critics(observations, actions)[..., 0].amin(0), -log_probs
        return q + self.alpha() * entropy, entropy

    def with_noise(self, observations: Tree) -> dict[str, Tree]:
        count = len(leaves(observations)[0])
        noise = torch.randn(count, self.policy.size, device=self.device)
        return {"observations": observations, "noise": noise}

    @independent_samples
    def next_values(self, observations: Tree) -> Tensor:
        return self.soft_values(self.policy, self.target_critics, self.with_noise(observations))[0]

    def improve_actor(self, data: Tree) -> None:
        entropies = self.actor_optimizer.step(
            self.actor_loss, self.with_noise(data["observations"])
        )
        self.alpha_optimizer.step(Temperature.loss, entropies)

    @independent_samples
    def actor_loss(self, policy: SoftPolicy, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        values, entropy = self.soft_values(policy, self.critics, data)
        return -values.mean(), {"errors": entropy}
