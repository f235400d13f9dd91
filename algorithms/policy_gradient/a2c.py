"""Advantage actor-critic: the synchronous form of A3C (Mnih et al., 2016)."""

from typing import ClassVar, TypeVar

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from procgen_kit.api import (
    ActorCritic,
    Batch,
    LearningAlgorithm,
    LearningConfig,
    Optimizer,
    Options,
    Schedule,
    Task,
    Tree,
    explained_variance,
    generalized_advantages,
    independent_samples,
    register_algorithm,
    value_at,
)


class ActorCriticOptions(Options):
    vf_loss_coeff: NonNegativeFloat = 0.5
    """The weight of half the squared value error."""
    entropy_coeff: Schedule = 0.01
    """The weight of the entropy bonus, or a schedule."""
    temperature: PositiveFloat = 1
    """Under `evaluation_config`: below 1, rollout favours the likelier actions more."""


class PolicyGradientConfig(ActorCriticOptions, LearningConfig):
    """What A2C and IMPALA share."""

    takes_lstm: ClassVar[bool] = True

    train_batch_size: PositiveInt = 200
    min_sample_timesteps_per_iteration: NonNegativeInt = 2000
    lr: Schedule = 5e-4
    grad_clip: PositiveFloat | None = 40


class A2CConfig(PolicyGradientConfig):
    lambda_: float = Field(1.0, ge=0, le=1, alias="lambda")
    """GAE's λ. At 1 the advantage is the n-step return less the value."""


def actor_critic_loss(
    policy: ActorCritic,
    parameters: Tensor,
    values: Tensor,
    data: Tree,
    weights: tuple[float, float],
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return A2C's loss and metrics. `weights` are those of the value error and the entropy."""
    log_probs = policy.distribution.log_prob(parameters, data["actions"])
    policy_loss = -(log_probs * data["advantages"]).mean()
    vf_loss = (values - data["targets"]).square().mean() / 2
    entropy = policy.distribution.entropy(parameters).mean()
    total = policy_loss + weights[0] * vf_loss - weights[1] * entropy
    return total, {"policy_loss": policy_loss, "vf_loss": vf_loss, "entropy": entropy}


ConfigT = TypeVar("ConfigT", bound=PolicyGradientConfig)


class PolicyGradient(LearningAlgorithm[ConfigT, ActorCritic]):
    """The base of A2C and IMPALA: one network and one optimiser, with metrics each iteration."""

    supports_action_masks = True

    def __init__(self, config: ConfigT, policy: ActorCritic, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self.optimizer = Optimizer(policy, config)

    @classmethod
    def make_policy(cls, config: ConfigT, task: Task) -> ActorCritic:
        return ActorCritic(config, task)

    def summarize(self) -> dict[str, float]:
        return self.optimizer.means()


@register_algorithm("A2C")
class A2C(PolicyGradient[A2CConfig]):
    """Advantage actor-critic: one gradient step on each fresh batch."""

    config_class = A2CConfig

    def learn(self, batch: Batch) -> dict[str, float]:
        config, values = self.config, batch.extras["values"]
        next_values = self.policy.next_values(batch, values)
        advantages = generalized_advantages(
            batch.rewards, values, next_values, batch.ended, config.gamma, config.lambda_
        )
        targets = values + advantages
        self.optimizer.step(
            self.loss, self.policy.samples(batch, advantages=advantages, targets=targets)
        )
        return {"vf_explained_var": float(explained_variance(values, targets))}

    @independent_samples
    def loss(self, policy: ActorCritic, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        weights = self.config.vf_loss_coeff, value_at(self.config.entropy_coeff, self.timesteps)
        parameters, values = policy(data["observations"])
        return actor_critic_loss(policy, parameters, values, data, weights)
