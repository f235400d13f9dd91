"""Decoupled advantage actor-critic, and its invariant form (Raileanu and Fergus, 2021)."""

from typing import Any, ClassVar

import torch
from gymnasium import spaces
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from algorithms.generalization.defaults import ClippedPPOConfig
from algorithms.policy_gradient.components import Outputs
from algorithms.policy_gradient.ppo import PPO
from procgen_kit.api import (
    ActorCritic,
    Batch,
    InputError,
    Optimizer,
    Task,
    Tree,
    flatten_time,
    independent_samples,
    minibatch_indices,
    register_algorithm,
    take,
)


class DAACConfig(ClippedPPOConfig):
    takes_lstm: ClassVar[bool] = False
    unavailable: ClassVar[dict[str, str]] = {
        "hl_gauss": "the value network learns by regression",
        "gvf": "the policy has its own auxiliary task, the advantage",
    }

    num_epochs: PositiveInt = 1
    value_epochs: PositiveInt = 9
    """Passes of the value network, which learns apart from the policy."""
    value_interval: PositiveInt = 1
    """It learns from one batch in so many."""
    advantage_coeff: NonNegativeFloat = 0.25
    """The weight of the policy network's error in predicting advantages."""


class DecoupledPolicy(ActorCritic):
    """The policy's network also predicts advantages, which unlike values do not need the level."""

    def __init__(self, config: DAACConfig, task: Task) -> None:
        super().__init__(config, task, share_layers=False)
        if self.value_encoder is None:
            raise InputError("DAAC needs two networks. Remove vf_share_layers.")
        if not isinstance(task.action_space, spaces.Discrete):
            raise InputError(f"DAAC needs Discrete actions, not {task.action_space}.")
        self.advantage_head = nn.Linear(self.action_head.in_features, int(task.action_space.n))


@register_algorithm("DAAC")
class DAAC(PPO):
    """PPO with separate networks, of which the policy's learns advantages instead of values."""

    config: DAACConfig
    config_class: ClassVar[Any] = DAACConfig
    saved_attributes = (*PPO.saved_attributes, "batches")

    def __init__(self, config: DAACConfig, policy: DecoupledPolicy, device: torch.device) -> None:
        super().__init__(config, policy, device)
        critic = nn.Sequential(policy.value_encoder, policy.value_head)  # type: ignore[arg-type]
        self.value_optimizer = Optimizer(critic, config)
        actor = {
            name: getattr(policy, name) for name in ("encoder", "action_head", "advantage_head")
        }
        self.optimizer = Optimizer(nn.ModuleDict(actor), config)
        self.batches = 0

    @classmethod
    def make_policy(cls, config: Any, task: Task) -> DecoupledPolicy:
        return DecoupledPolicy(config, task)

    def improve(self, batch: Batch, data: dict[str, Tree]) -> dict[str, float]:
        config, metrics = self.config, super().improve(batch, data)
        if self.batches % config.value_interval == 0:
            wanted = {key: data[key] for key in ("observations", "values", "targets")}
            for _ in range(config.value_epochs):
                for rows in minibatch_indices(batch.size, config.minibatch_size, self.device):
                    self.value_optimizer.step(self.critic_loss, *self.minibatch(wanted, rows))
            means = self.value_optimizer.means()
            metrics |= {name: mean for name, mean in means.items() if name.startswith("vf_")}
        self.batches += 1
        return metrics

    @independent_samples
    def critic_loss(self, critic: nn.Module, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the value network's loss, which no other network shares, and its metrics."""
        values = critic(data["observations"])
        vf_loss = self.value_error(values, data)
        total, metrics = self.add_component_losses(
            self.config.vf_loss_coeff * vf_loss,
            {"loss": vf_loss},
            lambda observations: Outputs(values=critic(observations)),
            Outputs(values=values),
            data,
        )
        return total, {f"vf_{name}": value for name, value in metrics.items()}

    @independent_samples
    def loss(self, policy: Any, data: dict[str, Tree]) -> tuple[Tensor, dict[str, Tensor]]:
        return self.actor_loss(policy, policy.encoder(data["observations"]), data)

    @independent_samples
    def actor_loss(
        self, actor: Any, features: Tensor, data: Tree
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return PPO's policy loss plus the weighted error of the predicted advantages."""
        mask = self.policy.masking.logits
        parameters = mask(actor.action_head(features), data["observations"])
        total, metrics = self.policy_error(parameters, data)
        predicted = actor.advantage_head(features).gather(1, data["actions"][:, None])[:, 0]
        error = metrics["advantage_loss"] = (predicted - data["advantages"]).square().mean()
        return self.add_component_losses(
            total + self.config.advantage_coeff * error,
            metrics,
            lambda seen: Outputs(mask(actor.action_head(actor.encoder(seen)), seen)),
            Outputs(parameters),
            data,
        )


class IDAACConfig(DAACConfig):
    order_coeff: NonNegativeFloat = 0.001
    """The weight of hiding, from a discriminator, which of two frames came first."""


def partners(ended: Tensor) -> Tensor:
    """For each step of `[time, env]`, a random other time in its episode, if the batch has one."""
    times = torch.arange(len(ended), device=ended.device)[:, None].expand_as(ended)
    starts = torch.cat([torch.ones_like(ended[:1]), ended[:-1]])
    first = (times * starts).cummax(0).values
    last = torch.where(ended, times, len(ended) - 1).flip(0).cummin(0).values.flip(0)
    other = first + (torch.rand(ended.shape, device=ended.device) * (last - first)).long()
    return torch.minimum(other + (other >= times), last)


@register_algorithm("IDAAC")
class IDAAC(DAAC):
    """DAAC whose features are trained to hide how far an episode has come."""

    config: IDAACConfig
    config_class = IDAACConfig

    def __init__(self, config: IDAACConfig, policy: DecoupledPolicy, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self.discriminator = nn.Linear(2 * policy.action_head.in_features, 1).to(device)
        self.order_optimizer = Optimizer(self.discriminator, config)

    def prepare(self, batch: Batch) -> dict[str, Tree]:
        other, (steps, envs) = partners(batch.ended), batch.rewards.shape
        times = torch.arange(steps, device=self.device)[:, None]
        pair = {
            "partners": take(batch.observations, (other, torch.arange(envs, device=self.device))),
            "is_earlier": (1 + (other - times).sign()) / 2,
        }
        return super().prepare(batch) | dict(flatten_time(pair))

    def improve(self, batch: Batch, data: dict[str, Tree]) -> dict[str, float]:
        """Train the discriminator for one epoch on the current features, and then as DAAC does."""
        for rows in minibatch_indices(batch.size, self.config.minibatch_size, self.device):
            with torch.no_grad():
                pairs = [self.pair(self.policy, data, piece) for piece in rows.split(128)]
            labelled = {"pairs": torch.cat(pairs), "is_earlier": data["is_earlier"][rows]}
            self.order_optimizer.step(_order_loss, labelled)
        order_loss = self.order_optimizer.means()["total_loss"]
        return super().improve(batch, data) | {"order_loss": order_loss}

    def pair(self, actor: Any, data: Tree, rows: Tensor) -> Tensor:
        return torch.cat(
            [actor.encoder(take(data[k], rows)) for k in ("observations", "partners")], 1
        )

    @independent_samples
    def loss(self, policy: Any, data: dict[str, Tree]) -> tuple[Tensor, dict[str, Tensor]]:
        features = policy.encoder(data["observations"])
        total, metrics = self.actor_loss(policy, features, data)
        logits = self.discriminator(torch.cat([features, policy.encoder(data["partners"])], 1))
        confusion = nn.functional.binary_cross_entropy_with_logits(
            logits, torch.full_like(logits, 0.5)
        )
        return total + self.config.order_coeff * confusion, metrics | {"confusion_loss": confusion}


@independent_samples
def _order_loss(discriminator: nn.Module, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
    logits = discriminator(data["pairs"])[:, 0]
    return nn.functional.binary_cross_entropy_with_logits(logits, data["is_earlier"]), {}
