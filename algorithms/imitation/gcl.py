"""Guided cost learning (Finn et al., 2016)."""

from typing import Any, ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from algorithms.imitation.reward_model import (
    LearntReward,
    RewardModel,
    RewardModelOptions,
    RewardNetwork,
    pairs_in,
    steps_of,
)
from algorithms.policy_gradient.ppo import PPO, PPOConfig
from procgen_kit.api import (
    ActorCritic,
    Batch,
    Task,
    Tree,
    independent_samples,
    over_time,
    register_algorithm,
    take,
    tree_map,
)

_BISECTIONS = 20


class GCLConfig(RewardModelOptions, PPOConfig):
    takes_lstm: ClassVar[bool] = False

    reward_updates: PositiveInt = 16
    """The cost's gradient steps on each batch."""
    segment_length: PositiveInt = 4
    """The steps of a trajectory that share one importance weight."""
    cost_penalty: NonNegativeFloat = 0.01
    """The weight of the squared cost, which keeps it near 0 where nothing else does."""
    reward_entropy_coeff: NonNegativeFloat = 0.2
    """The reward is minus the cost, less this times the action's log-probability. At the paper's
    1, a Gaussian whose actions are clipped can earn more by widening without end."""


def importance_weights(log_ratios: Tensor) -> Tensor:
    """Return normalised importance weights, given log(exp(-cost) / policy density) of each sample.

    The samples come from an even mixture of the policy and the expert, whose density is taken to be
    exp(-cost) / Z. So each has the weight 2 sigmoid(log_ratio - log Z), and Z makes the mean 1.
    Weights against the policy alone are unbounded, and one sample soon takes them all.
    """
    low, high = log_ratios.aminmax()
    for _ in range(_BISECTIONS):
        weights = (log_ratios - (middle := (low + high) / 2)).sigmoid()
        is_low = weights.mean() > 0.5
        low, high = middle.where(is_low, low), high.where(is_low, middle)
    return weights / weights.sum()


class GuidedCost(RewardModel):
    """Maximum-entropy inverse control, with the policy's own play to estimate the normaliser.

    The network gives a step's cost, and a segment is as likely as the exponential of minus its sum.
    """

    def __init__(self, config: Any, task: Task, device: torch.device, policy: ActorCritic) -> None:
        super().__init__(config, task, device)
        self.log_probs = lambda data: policy.distribution.log_prob(
            policy.action_parameters(policy.features(data["observations"])), data["actions"]
        )

    def rewards(self, batch: Batch) -> Tensor:
        config = self.config
        for _ in range(config.reward_updates):
            expert = self.sample_demonstrations(config.reward_batch_size, config.segment_length)
            expert = pairs_in(expert) | {"has_step": expert["has_step"]}
            self.step(self.loss, self.with_weights(expert, self.sample_segments(batch)))
        entropy_bonus: Tensor = -config.reward_entropy_coeff * batch.extras["log_probs"]
        return entropy_bonus - self.network.over(batch)

    def sample_segments(self, batch: Batch) -> dict[str, Tree]:
        """Return random segments of the batch, each cut off at the end of its episode."""
        (time, envs), count = batch.rewards.shape, self.config.reward_batch_size
        times = torch.randint(time, (count, 1)) + torch.arange(self.config.segment_length)
        times, columns = times.to(self.device), torch.randint(envs, (count, 1)).to(self.device)
        places = times.clamp(max=time - 1), columns
        ends = batch.ended[places].long()
        has_step = (times < time) & (ends.cumsum(1) == ends)
        return dict(take(steps_of(batch), places)) | {"has_step": has_step}

    @torch.no_grad()
    def with_weights(self, expert: Tree, sampled: Tree) -> dict[str, Tree]:
        """Join both kinds of segment, and add the coefficient of each one's cost in the loss.

        The loss is the demonstrations' mean cost plus the log of the normaliser. The gradient of
        that log is minus the costs' gradients, weighted by exp(-cost) over the segment's density.
        """
        both = tree_map(lambda *parts: torch.cat(parts), expert, sampled)
        log_probs = (over_time(self.log_probs, pairs_in(both)) * both["has_step"]).sum(1)
        weights = importance_weights(-self.network.along(both).sum(1) - log_probs)
        self.metrics["effective_samples"] = float(1 / weights.square().sum())
        coefficients = -len(weights) * weights
        coefficients[: len(weights) // 2] += 2
        return dict(both) | {"coefficients": coefficients}

    @independent_samples
    def loss(self, network: RewardNetwork, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        costs = network.along(data)
        penalty = self.config.cost_penalty * costs.square().sum(1)
        return (data["coefficients"] * costs.sum(1) + penalty).mean(), {}


@register_algorithm("GCL")
class GCL(LearntReward, PPO):
    """PPO on a cost under which the demonstrations are the likeliest trajectories."""

    config_class: ClassVar[Any] = GCLConfig

    def make_reward_model(self) -> RewardModel:
        return GuidedCost(self.config, self.task, self.device, self.policy)
