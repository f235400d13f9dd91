"""PPO with auxiliary tasks that need no further pass of the encoder, as a candidate of the search.

Inverse dynamics (Pathak et al., 2017) predicts the last action from the stacked frames. General
value functions (Sutton et al., 2011) predict, for each action, how soon a reward, a penalty and the
episode's end will come.
"""

from typing import ClassVar

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional

from algorithms.policy_gradient.ppo import PPO, PPOConfig
from procgen_kit.api import (
    ActorCritic,
    Batch,
    HistogramValueHead,
    Task,
    Tree,
    independent_samples,
    register_algorithm,
)

_CUMULANTS = 3
_UNKNOWN = -1


class AuxiliaryConfig(PPOConfig):
    inverse_dynamics_coeff: NonNegativeFloat = 0
    """The weight of the cross-entropy of the last action."""
    gvf_coeff: NonNegativeFloat = 0
    """The weight of the general value functions' cross-entropy, summed over the cumulants."""
    gvf_gammas: list[float] = [0.0, 0.6, 0.87]
    """Their discounts."""


class AuxiliaryPolicy(ActorCritic):
    def __init__(self, config: AuxiliaryConfig, task: Task) -> None:
        super().__init__(config, task)
        width, actions = self.action_head.in_features, self.action_head.out_features
        self.inverse_head = nn.Linear(width, actions)
        self.gvf_head = nn.Linear(width, (1 + actions) * _CUMULANTS * len(config.gvf_gammas))
        for head in (self.inverse_head, self.gvf_head):
            nn.init.orthogonal_(head.weight, gain=0.01)
            nn.init.zeros_(head.bias)


def gvf_targets(batch: Batch, gammas: list[float]) -> Tensor:
    """Return γ to the power of the steps until each event, `[time, env, event * γ]`."""
    events = torch.stack([batch.rewards > 0, batch.rewards < 0, batch.terminated], -1)
    targets = events[..., None].float().repeat(1, 1, 1, len(gammas))
    carry = targets.new_tensor(gammas) * ~batch.ended[..., None, None]
    for time in reversed(range(len(targets) - 1)):
        targets[time] = torch.maximum(targets[time], carry[time] * targets[time + 1])
    return targets.flatten(2)


@register_algorithm("AuxiliaryPPO")
class AuxiliaryPPO(PPO):
    """PPO with `hl_gauss`, whose shared encoder also learns the auxiliary tasks."""

    config_class: ClassVar[type[AuxiliaryConfig]] = AuxiliaryConfig
    config: AuxiliaryConfig

    @classmethod
    def make_policy(cls, config: PPOConfig, task: Task) -> ActorCritic:
        return AuxiliaryPolicy(config, task)

    def prepare(self, batch: Batch) -> dict[str, Tree]:
        last_actions = batch.actions.long().masked_fill(batch.ended, _UNKNOWN).roll(1, 0)
        last_actions[0] = _UNKNOWN
        columns = {
            "last_actions": last_actions,
            "gvf_targets": gvf_targets(batch, self.config.gvf_gammas),
        }
        return super().prepare(batch) | {k: column.flatten(0, 1) for k, column in columns.items()}

    @independent_samples
    def loss(self, policy: ActorCritic, data: dict[str, Tree]) -> tuple[Tensor, dict[str, Tensor]]:
        config, head = self.config, policy.value_head
        assert isinstance(policy, AuxiliaryPolicy) and isinstance(head, HistogramValueHead)
        parameters, features = policy.parameters_and_critic_features(data["observations"])
        total, metrics = self.policy_error(parameters, data)
        metrics["vf_loss"] = head.cross_entropy(head.linear(features), data["targets"]).mean()
        metrics["inverse_dynamics_loss"] = functional.cross_entropy(
            policy.inverse_head(features),
            data["last_actions"],
            ignore_index=_UNKNOWN,
            reduction="none",
        ).mean()
        logits = policy.gvf_head(features).unflatten(-1, (-1, data["gvf_targets"].shape[-1]))
        logits = logits[:, -1] + logits[torch.arange(len(logits)), data["actions"].long()]
        metrics["gvf_loss"] = _CUMULANTS * functional.binary_cross_entropy_with_logits(
            logits, data["gvf_targets"]
        )
        total = total + config.vf_loss_coeff * metrics["vf_loss"]
        total = total + config.inverse_dynamics_coeff * metrics["inverse_dynamics_loss"]
        return total + config.gvf_coeff * metrics["gvf_loss"], metrics
