"""Parameterised DQN (Xiong et al., 2018), and its multi-pass form (Bester et al., 2019)."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from algorithms.actor_critic.critics import Critics
from algorithms.actor_critic.ddpg import DDPG
from algorithms.hybrid.paddpg import HybridConfig, HybridPolicy
from procgen_kit.api import Task, Tree, independent_samples, register_algorithm, tree_map


class MultiPassCritics(Critics):
    """One pass for each choice, in which the other choices' parameters are 0."""

    owned: Tensor

    def __init__(self, task: Task, count: int, owned: Tensor) -> None:
        super().__init__(task, count, owned.shape[1], len(owned))
        self.register_buffer("owned", owned, persistent=False)

    def forward(
        self, observations: Tree, actions: Tensor | None = None, first: bool = False
    ) -> Tensor:
        assert actions is not None
        choices = self.owned.shape[0]
        repeated = tree_map(lambda part: part.repeat_interleave(choices, 0), observations)
        q = super().forward(repeated, (actions[:, None] * self.owned).flatten(0, 1), first)
        return torch.unflatten(q, 1, (-1, choices)).diagonal(dim1=2, dim2=3)


class ParameterizedPolicy(HybridPolicy):
    """Proposes parameters for every choice, and takes the choice whose Q is then the highest."""

    def __init__(self, config: HybridConfig, task: Task, is_multi_pass: bool) -> None:
        super().__init__(config, task, with_logits=False)
        count, hybrid = 1 + config.twin_q, self.hybrid
        self.critics = (
            MultiPassCritics(task, count, hybrid.owned)
            if is_multi_pass
            else Critics(task, count, hybrid.size, hybrid.choices)
        )

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        parameters = self(observations)
        choices = self.choose(self.critics(observations, parameters, first=True)[0], explore)
        return self.hybrid.pack(choices, self.explored(parameters) if explore else parameters), {}


@register_algorithm("PDQN")
class PDQN(DDPG[HybridConfig]):
    """Q-learning over the choices, with an actor that maximises each one's Q in its parameters."""

    policy: ParameterizedPolicy
    config_class = HybridConfig
    is_multi_pass: ClassVar[bool] = False

    @classmethod
    def make_policy(cls, config: HybridConfig, task: Task) -> ParameterizedPolicy:
        return ParameterizedPolicy(config, task, cls.is_multi_pass)

    def actor(self) -> nn.Module:
        return self.policy.network

    def make_critics(self) -> nn.Module:
        return self.policy.critics

    @independent_samples
    def q_taken(self, critics: Any, data: Tree) -> Tensor:
        choices, parameters = self.policy.hybrid.unpack(data["actions"])
        q: Tensor = critics(data["observations"], parameters)
        return q.gather(2, choices.expand(len(q), -1)[..., None])[..., 0]

    @independent_samples
    def next_values(self, observations: Tree) -> Tensor:
        q: Tensor = self.target_critics(observations, self.next_actions(observations))
        return q.amin(0).amax(-1)

    @independent_samples
    def actor_loss(self, policy: Any, observations: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        q = self.critics(observations, policy(observations).tanh(), first=True)
        return -q.sum(-1).mean(), {}


@register_algorithm("MPDQN")
class MPDQN(PDQN):
    """PDQN in which a choice's Q sees only that choice's parameters."""

    is_multi_pass = True
