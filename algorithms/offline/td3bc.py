"""TD3+BC (Fujimoto and Gu, 2021)."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from algorithms.actor_critic.ddpg import TD3, TD3Config
from algorithms.offline.offline import OfflineReplay, OfflineReplayOptions
from procgen_kit.api import Schedule, Tree, independent_samples, register_algorithm


class TD3BCConfig(OfflineReplayOptions, TD3Config):
    lr: Schedule = 3e-4
    observation_filter: Literal["NoFilter", "MeanStdFilter"] = "MeanStdFilter"
    alpha: NonNegativeFloat = 2.5
    """The weight of Q, in units of its mean size, against that of staying near the data."""


@register_algorithm("TD3BC")
class TD3BC(OfflineReplay, TD3[TD3BCConfig]):
    """Offline TD3 whose actor is also pulled towards the recorded action."""

    config_class: ClassVar[Any] = TD3BCConfig

    def improve_actor(self, data: Tree) -> None:
        if (self.updates + 1) % self.config.policy_delay:
            return
        seen = data["observations"]
        with torch.no_grad():
            q_scale = self.critics(seen, self.policy(seen), first=True).abs().mean()
        q_weights = (self.config.alpha / q_scale.clamp(min=1e-6)).expand(len(data["actions"]))
        samples = {"observations": seen, "actions": data["actions"], "q_weights": q_weights}
        self.actor_optimizer.step(self.regularized_loss, samples)

    @independent_samples
    def regularized_loss(self, policy: Any, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        actions = policy(data["observations"])
        q = self.critics(data["observations"], actions, first=True)[0, :, 0]
        distance = (actions - data["actions"]).square().mean()
        return distance - (data["q_weights"] * q).mean(), {"bc_loss": distance}
