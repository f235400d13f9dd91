"""Weighted QMIX (Rashid et al., 2020): the monotonic mixer spends its accuracy on good actions."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from algorithms.multi_agent.qmix import QMIX, MixingPolicy, QMIXConfig, legal
from procgen_kit.api import Task, Tree, flatten_time, independent_samples, register_algorithm


class WQMIXConfig(QMIXConfig):
    weighting: Literal["optimistic", "central"] = "optimistic"
    """Full weight for an action that is undervalued, or for one that seems the best."""
    alpha: float = Field(0.1, gt=0, le=1)
    """The weight of any other."""


class JointCritic(nn.Module):
    """The unrestricted Q*: it values a joint action in a state, and need not be monotonic."""

    def __init__(self, task: Task, agents: int, choices: int) -> None:
        super().__init__()
        self._choices = choices
        self.encoder, width = task.for_state().make_encoder(agents * choices)
        self.head = nn.Linear(width, 1)

    def forward(self, joint: Tree, actions: Tensor) -> Tensor:
        """Return the values of the joint actions, `[sequence, time]`."""
        chosen = nn.functional.one_hot(actions, self._choices) * joint["present"][..., None]
        inputs = flatten_time((joint["state"], chosen.flatten(2).float()))
        values: Tensor = self.head(self.encoder(inputs))
        return values.view(actions.shape[:2])


class WeighingPolicy(MixingPolicy):
    def __init__(self, config: QMIXConfig, task: Task) -> None:
        super().__init__(config, task)
        self.joint_critic = JointCritic(task, self.roster.count, self.roster.space.action_size)


@register_algorithm("WQMIX")
class WQMIX(QMIX):
    """QMIX with weighted errors and an unrestricted critic, for non-monotonic team values."""

    config_class: ClassVar[Any] = WQMIXConfig
    policy_class: ClassVar[type[MixingPolicy]] = WeighingPolicy

    @independent_samples
    def next_values(self, data: Tree, best: Tensor) -> Tensor:
        values: Tensor = self.target.module.joint_critic(data["observations"], best)
        return values

    @independent_samples
    @torch.no_grad()
    def td_weights(
        self, policy: Any, data: Tree, q: Tensor, targets: Tensor, errors: Tensor
    ) -> Any:
        if self.config.weighting == "optimistic":
            return torch.where(errors < 0, 1, self.config.alpha)
        joint = data["observations"]
        best = legal(q, joint).argmax(-1)
        is_best = ((best == data["actions"]) | ~joint["present"]).all(-1)
        is_better = targets > policy.joint_critic(joint, best)
        return torch.where(is_best | is_better, 1, self.config.alpha)

    @independent_samples
    def losses(self, policy: Any, data: Tree, q: Tensor, targets: Tensor, errors: Tensor) -> Tensor:
        unrestricted = policy.joint_critic(data["observations"], data["actions"]) - targets
        weights = self.td_weights(policy, data, q, targets, errors)
        return weights * errors.square() + unrestricted.square()  # type: ignore[no-any-return]
