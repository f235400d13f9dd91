"""A stochastic policy with a state value."""

import torch
from torch import Tensor, nn

from procgen_kit.environments.spaces import is_image, space_tree
from procgen_kit.errors import InputError
from procgen_kit.learning.config import LearningConfig
from procgen_kit.learning.distributions import Gaussian, distribution_for
from procgen_kit.learning.normalizers import ValueHead
from procgen_kit.learning.policy import Policy, Task
from procgen_kit.trees import Tree, leaves


class ActorCritic(Policy):
    """Records `action_parameters`, `log_probs` and `values` with each action."""

    def __init__(self, config: LearningConfig, task: Task) -> None:
        super().__init__()
        self.distribution = distribution_for(task.action_space)
        self.encoder, width = task.make_encoder()
        has_heads = any(getattr(layer, "has_heads", False) for layer in self.encoder.modules())
        shared = has_heads or config.model.get("vf_share_layers")
        if shared is None:
            shared = any(map(is_image, leaves(space_tree(task.observation_space))))
        self.value_encoder = None if shared else task.make_encoder()[0]
        self.value_head = ValueHead(width)

        outputs, self.log_std = self.distribution.width, None
        if isinstance(self.distribution, Gaussian) and not has_heads:
            outputs //= 2
            self.log_std = nn.Parameter(torch.zeros(outputs))
        self.action_head = nn.Linear(width, outputs)
        nn.init.orthogonal_(self.action_head.weight, gain=0.01)  # Start close to uniform.
        nn.init.zeros_(self.action_head.bias)
        if has_heads:  # Its features are the parameters and then the value, so ours only pick them.
            if width != outputs + 1:
                raise InputError(f"the model should give {outputs} outputs, not {width - 1}.")
            for head, rows in (
                (self.action_head, slice(-1)),
                (self.value_head.linear, slice(-1, None)),
            ):
                head.requires_grad_(False).weight.copy_(torch.eye(width)[rows])

    def forward(self, observations: Tree) -> tuple[Tensor, Tensor]:
        """The distribution's parameters `[batch, width]`, and the values `[batch]`."""
        features = self.encoder(observations)
        parameters = self.action_head(features)
        if self.log_std is not None:
            parameters = torch.cat([parameters, self.log_std.expand_as(parameters)], -1)
        if self.value_encoder is not None:
            features = self.value_encoder(observations)
        return parameters, self.value_head(features)

    def values(self, observations: Tree) -> Tensor:
        return self.forward(observations)[1]

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        parameters, values = self(observations)
        actions = (self.distribution.sample if explore else self.distribution.mode)(parameters)
        log_probs = self.distribution.log_prob(parameters, actions)
        return actions, {"action_parameters": parameters, "log_probs": log_probs, "values": values}
