"""Distributed distributional DDPG (Barth-Maron et al., 2018)."""

from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from algorithms.actor_critic.critics import Critics
from algorithms.actor_critic.ddpg import DDPG, DDPGConfig, DeterministicPolicy
from algorithms.q_learning.dqn import SupportOptions
from algorithms.q_learning.networks import project
from procgen_kit.api import (
    Fixed,
    PrioritizedOptions,
    Schedule,
    Tree,
    independent_samples,
    register_algorithm,
)


class D4PGReplayOptions(PrioritizedOptions):
    beta: Schedule = 1
    """If prioritized: the power of the importance weights. The paper corrects in full."""

    @model_validator(mode="before")
    @classmethod
    def _uniform_needs_no_beta(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("type") == "uniform":
            return {"beta": PrioritizedOptions().beta} | values
        return values


class D4PGConfig(SupportOptions, DDPGConfig):
    is_asynchronous: ClassVar[bool] = True

    twin_q: Literal[False] = False
    n_step: PositiveInt = 5
    replay_buffer_config: D4PGReplayOptions = D4PGReplayOptions()
    num_atoms: Annotated[int, Fixed()] = Field(51, ge=2)
    """The critic learns a distribution of returns on so many points."""
    v_min: Annotated[float, Fixed()] = -100
    """The lowest of those points."""
    v_max: Annotated[float, Fixed()] = 100
    """The highest."""


@register_algorithm("D4PG")
class D4PG(DDPG[D4PGConfig]):
    """DDPG with a categorical critic, n-step returns and prioritised replay."""

    config_class = D4PGConfig

    def __init__(
        self, config: D4PGConfig, policy: DeterministicPolicy, device: torch.device
    ) -> None:
        super().__init__(config, policy, device)
        self.support = torch.linspace(config.v_min, config.v_max, config.num_atoms, device=device)

    def make_critics(self) -> nn.Module:
        return Critics(self.task, 1, self.policy.size, self.config.num_atoms)

    def targets(self, data: Tree) -> Tensor:
        observations = data["next_observations"]
        logits = self.target_critics(observations, self.next_actions(observations))[0]
        return project(logits.softmax(-1), self.support, data["rewards"], data["discounts"])

    @independent_samples
    def critic_loss(self, critics: Any, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        log_probs = critics(data["observations"], data["actions"])[0].log_softmax(-1)
        losses = -(data["targets"] * log_probs).sum(-1)
        q = log_probs.detach().exp() @ self.support
        return (data["weights"] * losses).mean(), {"q_mean": q.mean(), "errors": losses}

    @independent_samples
    def actor_loss(self, policy: Any, observations: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        probabilities = self.critics(observations, policy(observations))[0].softmax(-1)
        return -(probabilities @ self.support).mean(), {}
