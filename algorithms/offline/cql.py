"""Conservative Q-learning (Kumar et al., 2020)."""

import math
from typing import Annotated, Any, ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from algorithms.actor_critic.sac import SAC, SACConfig, SoftPolicy, squashed
from algorithms.offline.offline import OfflineReplay, OfflineReplayOptions
from procgen_kit.api import Added, Tree, independent_samples, notify, register_algorithm, tree_map


class CQLConfig(OfflineReplayOptions, SACConfig):
    min_q_weight: NonNegativeFloat = 5
    """The weight of the penalty: the soft maximum of Q, less the Q of the recorded action."""
    num_actions: PositiveInt = 10
    """For a Box, that maximum is over so many actions from each of three proposals."""
    backup_entropy: Annotated[bool, Added(before=True)] = False
    """Add the policy's entropy to the critics' targets, as SAC does and CQL's paper does not."""


@register_algorithm("CQL")
class CQL(OfflineReplay, SAC[CQLConfig]):
    """Offline SAC whose critics are pushed down on the actions that the data lacks."""

    config_class: ClassVar[Any] = CQLConfig

    def __init__(self, config: CQLConfig, policy: SoftPolicy, device: torch.device) -> None:
        super().__init__(config, policy, device)
        if policy.is_discrete and config.num_actions != 10:
            notify("num_actions has no effect on discrete actions, which are all counted.")

    def update(self, data: dict[str, Tree]) -> Tensor | None:
        return super().update(data if self.policy.is_discrete else data | self.proposals(data))

    @independent_samples
    def next_values(self, observations: Tree) -> Tensor:
        samples = self.with_noise(observations)
        values, entropy = self.soft_values(self.policy, self.target_critics, samples)
        return values if self.config.backup_entropy else values - self.alpha() * entropy

    @torch.no_grad()
    def proposals(self, data: Tree) -> dict[str, Tensor]:
        """Sample actions `[batch, proposal, size]` uniformly, and from the policy at s and s'."""
        shape = len(data["actions"]), self.config.num_actions, self.policy.size
        uniform = 2 * torch.rand(shape, device=self.device) - 1
        drawn = [(uniform, uniform.new_full(shape[:2], -self.policy.size * math.log(2)))]
        for seen in (data["observations"], data["next_observations"]):
            drawn.append(squashed(self.policy(seen)[:, None], torch.randn_like(uniform)))
        actions, densities = (torch.cat(each, 1) for each in zip(*drawn, strict=True))
        return {"proposals": actions, "log_densities": densities}

    @independent_samples
    def soft_maximum(self, critics: Any, data: Tree) -> Tensor:
        """Return log Σ exp Q over the actions, `[critic, batch]`. A Box is importance-sampled."""
        if self.policy.is_discrete:
            q: Tensor = critics(data["observations"])
            return q.logsumexp(-1)
        rows, count = data["log_densities"].shape
        seen = tree_map(lambda part: part.repeat_interleave(count, 0), data["observations"])
        q = critics(seen, data["proposals"].flatten(0, 1)).view(-1, rows, count)
        weighted: Tensor = q - data["log_densities"]
        return weighted.logsumexp(-1) - math.log(count)

    @independent_samples
    def critic_loss(self, critics: Any, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        q = self.q_taken(critics, data)
        error = (q - data["targets"]).square().mean() / 2
        gap = (self.soft_maximum(critics, data) - q).mean()
        metrics = {"q_mean": q.mean(), "td_loss": error, "conservative_gap": gap}
        return error + self.config.min_q_weight * gap, metrics
