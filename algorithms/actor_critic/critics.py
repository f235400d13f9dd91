"""The options, critics and critic update that the off-policy actor-critics share."""

from abc import abstractmethod
from typing import Annotated, Any, Literal, TypeVar

import torch
from gymnasium import Space, spaces
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from procgen_kit.api import (
    ExploringPolicy,
    Fixed,
    InputError,
    OffPolicyAlgorithm,
    OffPolicyConfig,
    Optimizer,
    Schedule,
    Target,
    Task,
    Tree,
    independent_samples,
)


class CriticConfig(OffPolicyConfig):
    normalize_actions: Literal[True] = True
    train_batch_size: PositiveInt = 256
    rollout_fragment_length: PositiveInt | Literal["auto"] = 1
    random_timesteps: NonNegativeInt = 1000
    target_network_update_freq: NonNegativeInt = 0
    tau: Annotated[float, Field(gt=0, le=1)] = 0.005
    actor_lr: Schedule | None = None
    """Null is `lr`."""
    critic_lr: Schedule | None = None
    """Null is `lr`."""
    twin_q: Annotated[bool, Fixed()] = True
    """Learn two critics, and bootstrap from the lower."""


def action_size(space: Space[Any]) -> int:
    if not isinstance(space, spaces.Box) or not space.is_bounded():
        raise InputError(f"this algorithm needs actions in a bounded Box, not {space}.")
    return spaces.flatdim(space)


def vector_size(space: Space[Any]) -> int:
    if not isinstance(space, spaces.Box) or len(space.shape) != 1:
        raise InputError(f"this algorithm needs observations that are a vector, not {space}.")
    return space.shape[0]


class Critics(nn.Module):
    """Maps observations, and actions of size `inputs`, to `[critic, batch, output]`."""

    def __init__(self, task: Task, count: int, inputs: int, outputs: int = 1) -> None:
        super().__init__()
        self.networks = nn.ModuleList()
        for _ in range(count):
            encoder, width = task.make_encoder(inputs)
            self.networks.append(nn.Sequential(encoder, nn.Linear(width, outputs)))

    def forward(
        self, observations: Tree, actions: Tensor | None = None, first: bool = False
    ) -> Tensor:
        inputs = observations if actions is None else (observations, actions)
        networks = [self.networks[0]] if first else self.networks
        return torch.stack([network(inputs) for network in networks])


ConfigT = TypeVar("ConfigT", bound=CriticConfig)
PolicyT = TypeVar("PolicyT", bound=ExploringPolicy)


class CriticAlgorithm(OffPolicyAlgorithm[ConfigT, PolicyT]):
    """Each update fits the critics to a bootstrapped target, and then improves the actor."""

    def __init__(self, config: ConfigT, policy: PolicyT, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self.critics = self.make_critics().to(device).eval()
        self.target_critics = Target(self.critics)
        self.critic_optimizer = Optimizer(self.critics, config, config.critic_lr)
        self.actor_optimizer = Optimizer(self.actor(), config, config.actor_lr)

    def actor(self) -> nn.Module:
        """The part of the policy that `improve_actor` trains."""
        return self.policy

    @abstractmethod
    def make_critics(self) -> nn.Module: ...

    @abstractmethod
    def next_values(self, observations: Tree) -> Tensor: ...

    @abstractmethod
    def improve_actor(self, data: Tree) -> None: ...

    def targets(self, data: Tree) -> Tensor:
        values = self.next_values(data["next_observations"])
        return torch.addcmul(data["rewards"], data["discounts"], values)

    @independent_samples
    def q_taken(self, critics: Any, data: Tree) -> Tensor:
        """Return each critic's Q-value of the replayed actions, `[critic, batch]`."""
        q: Tensor = critics(data["observations"], data["actions"])[..., 0]
        return q

    @independent_samples
    def critic_loss(self, critics: Any, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        q = self.q_taken(critics, data)
        errors = q - data["targets"]
        report = {"q_mean": q.detach().mean(), "errors": errors.detach().abs().mean(0)}
        return (data["weights"] * errors.square()).mean(), report

    def update(self, data: dict[str, Tree]) -> Tensor | None:
        with torch.no_grad():
            data["targets"] = self.targets(data)
        errors = self.critic_optimizer.step(self.critic_loss, data)
        self.improve_actor(data)
        return errors
