"""DDPG (Lillicrap et al., 2016) and TD3 (Fujimoto et al., 2018)."""

from typing import Any, ClassVar, Literal, TypeVar

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from algorithms.actor_critic.critics import CriticAlgorithm, CriticConfig, Critics, action_size
from procgen_kit.api import (
    ExploringPolicy,
    Schedule,
    Target,
    Task,
    Tree,
    independent_samples,
    register_algorithm,
    value_at,
)


class DDPGConfig(CriticConfig):
    twin_q: bool = False
    exploration_noise: Schedule = 0.1
    """The deviation of the noise on each action, which spans -1 to 1. It takes a schedule."""


class DeterministicPolicy(ExploringPolicy):
    def __init__(self, config: DDPGConfig, task: Task, size: int) -> None:
        super().__init__(config, task)
        self.size, self.noise = size, config.exploration_noise
        encoder, width = task.make_encoder()
        self.network = nn.Sequential(encoder, head := nn.Linear(width, size))
        head.weight.data.mul_(0.1)  # Start where tanh is steep.

    def forward(self, observations: Tree) -> Tensor:
        actions: Tensor = self.network(observations).tanh()
        return actions

    def explored(self, actions: Tensor) -> Tensor:
        if self.is_warming_up:
            return 2 * torch.rand_like(actions) - 1
        deviation = value_at(self.noise, int(self.timesteps))
        return actions.add(torch.randn_like(actions), alpha=deviation).clamp_(-1, 1)

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        actions = self(observations)
        return self.explored(actions) if explore else actions, {}


ConfigT = TypeVar("ConfigT", bound=DDPGConfig)


@register_algorithm("DDPG")
class DDPG(CriticAlgorithm[ConfigT, DeterministicPolicy]):
    """A deterministic actor that climbs its critic's gradient."""

    config_class: ClassVar[Any] = DDPGConfig

    def __init__(self, config: ConfigT, policy: DeterministicPolicy, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self.target_actor = Target(policy)

    @classmethod
    def make_policy(cls, config: ConfigT, task: Task) -> DeterministicPolicy:
        return DeterministicPolicy(config, task, action_size(task.action_space))

    def make_critics(self) -> nn.Module:
        return Critics(self.task, 1 + self.config.twin_q, self.policy.size)

    def next_actions(self, observations: Tree) -> Tensor:
        actions: Tensor = self.target_actor(observations)
        return actions

    @independent_samples
    def next_values(self, observations: Tree) -> Tensor:
        q: Tensor = self.target_critics(observations, self.next_actions(observations))
        return q[..., 0].amin(0)

    def improve_actor(self, data: Tree) -> None:
        self.actor_optimizer.step(self.actor_loss, data["observations"])

    @independent_samples
    def actor_loss(self, policy: Any, observations: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        return -self.critics(observations, policy(observations), first=True).mean(), {}


class TD3Config(DDPGConfig):
    twin_q: Literal[True] = True
    policy_delay: PositiveInt = 2
    """The actor and the targets move once for so many steps of the critics."""
    target_noise: NonNegativeFloat = 0.2
    """The deviation of the noise on the next action, which smooths the target."""
    target_noise_clip: NonNegativeFloat = 0.5
    """The most that this noise may be."""


DelayedT = TypeVar("DelayedT", bound=TD3Config)


@register_algorithm("TD3")
class TD3(DDPG[DelayedT]):
    """DDPG with twin critics, a smoothed target and a delayed actor."""

    config_class: ClassVar[Any] = TD3Config

    def next_actions(self, observations: Tree) -> Tensor:
        actions, most = super().next_actions(observations), self.config.target_noise_clip
        noise = (self.config.target_noise * torch.randn_like(actions)).clamp(-most, most)
        return (actions + noise).clamp(-1, 1)

    def improve_actor(self, data: Tree) -> None:
        if (self.updates + 1) % self.config.policy_delay == 0:
            super().improve_actor(data)

    def follow_targets(self) -> None:
        if self.config.target_network_update_freq or self.updates % self.config.policy_delay == 0:
            super().follow_targets()
