"""IMPALA (Espeholt et al., 2018): runners that never wait, and V-trace to correct for their lag."""

from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from algorithms.policy_gradient.a2c import PolicyGradient, PolicyGradientConfig, actor_critic_loss
from procgen_kit.api import (
    ActorCritic,
    Batch,
    Tree,
    independent_samples,
    register_algorithm,
    value_at,
)


class IMPALAConfig(PolicyGradientConfig):
    is_asynchronous: ClassVar[bool] = True

    train_batch_size: PositiveInt = 500
    """Steps in each runner's delivery, which is learnt from as it arrives."""
    num_env_runners: NonNegativeInt = 2
    batch_mode: Literal["truncate_episodes"] = "truncate_episodes"
    num_epochs: PositiveInt = 1
    """Gradient steps on each delivery."""
    vtrace_clip_rho_threshold: PositiveFloat = 1
    """The largest importance weight in the value's target."""
    vtrace_clip_pg_rho_threshold: PositiveFloat = 1
    """The same, in the policy gradient."""


@torch.no_grad()
def v_trace(
    data: Tree, values: Tensor, ratios: Tensor, gamma: float, clip_rho: float, clip_pg_rho: float
) -> tuple[Tensor, Tensor]:
    """Return V-trace's value targets and advantages. Every tensor is `[sequence, time]`.

    `data["next_values"]` is used where the next step is not in the sequence's own episode.
    """
    goes_on = ~data["ended"]
    goes_on[:, -1] = False
    following = torch.where(goes_on, values.roll(-1, 1), data["next_values"])
    errors = data["rewards"] + gamma * following - values
    gains, carry = ratios.clamp(max=clip_rho) * errors, gamma * ratios.clamp(max=1) * goes_on
    for time in reversed(range(values.shape[1] - 1)):
        gains[:, time].addcmul_(carry[:, time], gains[:, time + 1])
    advantages = errors + gamma * goes_on * gains.roll(-1, 1)
    return values + gains, ratios.clamp(max=clip_pg_rho) * advantages


@register_algorithm("IMPALA")
class IMPALA(PolicyGradient[IMPALAConfig]):
    """An actor-critic with asynchronous runners and V-trace."""

    config_class = IMPALAConfig

    def learn(self, batch: Batch) -> dict[str, float]:
        for _ in range(self.config.num_epochs):
            next_values = self.policy.next_values(batch, batch.extras["values"])
            columns = {"rewards": batch.rewards, "ended": batch.ended, "next_values": next_values}
            self.optimizer.step(
                self.loss, self.policy.sequences(batch, len(batch.rewards), **columns)
            )
        return {}

    @independent_samples
    def loss(self, policy: ActorCritic, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        config = self.config
        parameters, values = policy.unroll(data["observations"])
        fixed = parameters.detach()
        ratios = (policy.distribution.log_prob(fixed, data["actions"]) - data["log_probs"]).exp()
        limits = config.vtrace_clip_rho_threshold, config.vtrace_clip_pg_rho_threshold
        targets, advantages = v_trace(data, values, ratios, config.gamma, *limits)
        data = data | {"targets": targets, "advantages": advantages}
        weights = config.vf_loss_coeff, value_at(config.entropy_coeff, self.timesteps)
        total, metrics = actor_critic_loss(policy, parameters, values, data, weights)
        return total, metrics | {
            "kl": policy.distribution.kl(data["action_parameters"], fixed).mean()
        }
