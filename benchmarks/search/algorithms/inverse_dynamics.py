"""PPO that also predicts the last action from the stacked frames, as a candidate for the search."""

from typing import ClassVar

from pydantic import PositiveFloat
from torch import Tensor, nn

from algorithms.policy_gradient.ppo import PPO, PPOConfig
from procgen_kit.api import ActorCritic, Batch, Task, Tree, independent_samples, register_algorithm

_UNKNOWN = -1


class InverseDynamicsConfig(PPOConfig):
    unavailable: ClassVar[dict[str, str]] = {"gvf": "the two auxiliary tasks are tried apart"}

    inverse_dynamics_coeff: PositiveFloat = 0.25
    """The weight of the last action's cross-entropy."""


class InverseDynamicsPolicy(ActorCritic):
    def __init__(self, config: PPOConfig, task: Task) -> None:
        super().__init__(config, task)
        self.inverse_head = nn.Linear(self.action_head.in_features, self.action_head.out_features)
        nn.init.orthogonal_(self.inverse_head.weight, gain=0.01)
        nn.init.zeros_(self.inverse_head.bias)


@register_algorithm("InverseDynamicsPPO")
class InverseDynamicsPPO(PPO):
    """PPO whose encoder also learns inverse dynamics (Pathak et al., 2017)."""

    config_class: ClassVar[type[InverseDynamicsConfig]] = InverseDynamicsConfig
    config: InverseDynamicsConfig

    @classmethod
    def make_policy(cls, config: PPOConfig, task: Task) -> ActorCritic:
        return InverseDynamicsPolicy(config, task)

    def prepare(self, batch: Batch) -> dict[str, Tree]:
        last_actions = batch.actions.long().masked_fill(batch.ended, _UNKNOWN).roll(1, 0)
        last_actions[0] = _UNKNOWN
        return super().prepare(batch) | {"last_actions": last_actions.flatten()}

    @independent_samples
    def loss(self, policy: ActorCritic, data: dict[str, Tree]) -> tuple[Tensor, dict[str, Tensor]]:
        config = self.config
        assert isinstance(policy, InverseDynamicsPolicy)
        parameters, features = policy.parameters_and_critic_features(data["observations"])
        total, metrics = self.policy_error(parameters, data)
        _, metrics["vf_loss"] = self._values_and_error(policy.value_head, features, data)
        metrics["inverse_dynamics_loss"] = nn.functional.cross_entropy(
            policy.inverse_head(features),
            data["last_actions"],
            ignore_index=_UNKNOWN,
            reduction="none",
        ).mean()
        total = total + config.vf_loss_coeff * metrics["vf_loss"]
        return total + config.inverse_dynamics_coeff * metrics["inverse_dynamics_loss"], metrics
