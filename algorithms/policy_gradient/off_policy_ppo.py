"""PPO from replay: the ratio is to whichever older policy took the action."""

from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from algorithms.policy_gradient.a2c import ActorCriticOptions
from algorithms.policy_gradient.ppo import surrogate_loss
from procgen_kit.api import (
    ActorCritic,
    ExploringPolicy,
    OffPolicyAlgorithm,
    OffPolicyConfig,
    Optimizer,
    ReplayOptions,
    Task,
    Tree,
    independent_samples,
    register_algorithm,
    value_at,
)

_DUAL_CLIP = 3
"""Old data can have any ratio, so the dual clip is always on."""


class ReplayedPolicyConfig(ActorCriticOptions, OffPolicyConfig):
    """What off-policy PPO and ACER share. Each action must come from the policy itself."""

    explores_in_rollout: ClassVar[bool] = True

    random_timesteps: Literal[0] = 0
    hindsight: None = None
    target_network_update_freq: Literal[0] = 0
    num_steps_sampled_before_learning_starts: NonNegativeInt = 0


class RecentOptions(ReplayOptions):
    capacity: PositiveInt = 4096


class OffPolicyPPOConfig(ReplayedPolicyConfig):
    train_batch_size: PositiveInt = 128
    replay_buffer_config: RecentOptions = RecentOptions()
    n_step: PositiveInt = 5
    tau: Literal[1] = 1
    clip_param: PositiveFloat = 0.2
    """How far the probability ratio may move from 1 and still be rewarded."""


class ReplayedPolicy(ExploringPolicy):
    def __init__(self, config: ReplayedPolicyConfig, task: Task) -> None:
        super().__init__(config, task)
        self.network = ActorCritic(config, task)

    def forward(self, observations: Tree) -> Tree:
        return self.network(observations)

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        return self.network.act(observations, explore)

    def inspect(self, observations: Tree, state: Tree) -> dict[str, Tensor]:
        return self.network.inspect(observations, state)


@register_algorithm("OffPolicyPPO")
class OffPolicyPPO(OffPolicyAlgorithm[OffPolicyPPOConfig, ReplayedPolicy]):
    """PPO's clipped loss on replayed steps, with n-step advantages from the current critic."""

    config_class = OffPolicyPPOConfig
    supports_action_masks = True

    def __init__(
        self, config: OffPolicyPPOConfig, policy: ReplayedPolicy, device: torch.device
    ) -> None:
        super().__init__(config, policy, device)
        self.optimizer = Optimizer(policy.network, config)

    @classmethod
    def make_policy(cls, config: OffPolicyPPOConfig, task: Task) -> ReplayedPolicy:
        return ReplayedPolicy(config, task)

    def update(self, data: dict[str, Tree]) -> Tensor:
        values = self.policy.network.values
        with torch.no_grad():
            targets = data["rewards"] + data["discounts"] * values(data.pop("next_observations"))
            errors: Tensor = targets - values(data["observations"])
            advantages = (errors - errors.mean()) / (errors.std(correction=0) + 1e-8)
        self.optimizer.step(self.loss, data | {"targets": targets, "advantages": advantages})
        return errors

    @independent_samples
    def loss(self, policy: ActorCritic, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        config, distribution, weights = self.config, policy.distribution, data["weights"]
        parameters, values = policy(data["observations"])
        ratio = (distribution.log_prob(parameters, data["actions"]) - data["log_probs"]).exp()
        policy_loss = (
            weights * surrogate_loss(ratio, data["advantages"], config.clip_param, _DUAL_CLIP)
        ).mean()
        vf_loss = (weights * (values - data["targets"]).square()).mean() / 2
        entropy = distribution.entropy(parameters).mean()
        bonus = value_at(config.entropy_coeff, self.timesteps) * entropy
        return policy_loss + config.vf_loss_coeff * vf_loss - bonus, {
            "policy_loss": policy_loss,
            "vf_loss": vf_loss,
            "entropy": entropy,
            "clip_fraction": ((ratio - 1).abs() > config.clip_param).float().mean(),
        }
