"""A stochastic policy with a state value."""

from typing import Any

import torch
from torch import Tensor, nn

from procgen_kit.environments.spaces import is_image, space_tree
from procgen_kit.errors import InputError
from procgen_kit.learning.batch import Batch, flatten_time
from procgen_kit.learning.config import LearningConfig
from procgen_kit.learning.distributions import ActionDistribution, Categorical, distribution_for
from procgen_kit.learning.encoders import ChannelsLast
from procgen_kit.learning.gvf import GVFHead
from procgen_kit.learning.hl_gauss import HistogramValueHead
from procgen_kit.learning.memory import LstmMemory
from procgen_kit.learning.normalizers import ValueHead
from procgen_kit.learning.policy import Policy, Task, over_time
from procgen_kit.trees import Tree, leaves, take, tree_map


class ActorCritic(Policy):
    """Records `action_parameters`, `log_probs` and `values` with each action.

    With `use_lstm` it is called on the sequences that `samples` makes, and what it returns is
    `[batch, time, ...]` instead of `[batch, ...]`.
    """

    def __init__(
        self,
        config: LearningConfig,
        task: Task,
        distribution: ActionDistribution | None = None,
        share_layers: bool | None = None,
    ) -> None:
        """`share_layers` is the default for `vf_share_layers`."""
        super().__init__()
        self.distribution = distribution or distribution_for(task.action_space)
        self.temperature: float = getattr(config, "temperature", 1)
        self.masking = task.masking
        self.encoder, width = task.make_encoder()
        has_heads = any(getattr(layer, "has_heads", False) for layer in self.encoder.modules())
        has_images = any(map(is_image, leaves(space_tree(task.observation_space))))
        has_images |= any(isinstance(layer, ChannelsLast) for layer in self.encoder.modules())
        choices = (has_heads or None, config.model.get("vf_share_layers"), share_layers, has_images)
        shared = next(choice for choice in choices if choice is not None)
        self.value_encoder = None if shared else task.make_encoder()[0]

        self.memories, self.sequence_length = nn.ModuleList(), 1
        if config.model.get("use_lstm"):
            if has_heads:
                raise InputError("use_lstm: this model has its own heads, so takes no memory.")
            size = config.model["lstm_cell_size"]
            self.memories.extend(LstmMemory(width, size) for _ in range(1 if shared else 2))
            width, self.sequence_length = size, config.model["max_seq_len"]
        if (hl_gauss := getattr(config, "hl_gauss", None)) and has_heads:
            raise InputError("hl_gauss: this model has its own heads, so predicts no histogram.")
        self.value_head = HistogramValueHead(width, hl_gauss) if hl_gauss else ValueHead(width)

        outputs, self.log_std = self.distribution.width, None
        if self.distribution.deviations and not has_heads:
            outputs -= self.distribution.deviations
            self.log_std = nn.Parameter(torch.zeros(self.distribution.deviations))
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

        self.gvf_head = None
        if gvf := getattr(config, "gvf", None):
            if has_heads:
                raise InputError("gvf: this model has its own heads, so gives no features.")
            if type(self.distribution) is not Categorical:
                raise InputError(f"gvf needs Discrete actions, not {task.action_space}.")
            self.gvf_head = GVFHead(width, outputs, gvf)

    def features(self, observations: Tree, critic: bool = False) -> Tensor:
        """What the action head reads, or with `critic` the value head."""
        return self._features(observations, critic and self.value_encoder is not None)[0]

    def _features(self, inputs: Tree, second: bool) -> tuple[Tensor, Tensor | None]:
        encoder: Any = self.value_encoder if second else self.encoder
        if not self.memories:
            return encoder(inputs), None
        features = over_time(encoder, inputs["observations"])
        state = inputs["state"][:, int(second)]
        return self.memories[second](features, state, inputs.get("starts"))  # type: ignore[no-any-return]

    def action_parameters(self, features: Tensor, observations: Tree = None) -> Tensor:
        """Return the distribution's parameters. `observations` supply any action masks."""
        parameters: Tensor = self.action_head(features)
        if self.log_std is None:
            if self.memories and observations is not None:
                observations = observations["observations"]
            return self.masking.logits(parameters, observations)
        return torch.cat([parameters, self.log_std.expand(*parameters.shape[:-1], -1)], -1)

    def forward(self, observations: Tree) -> tuple[Tensor, Tensor]:
        """The distribution's parameters `[batch, width]`, and the values `[batch]`."""
        parameters, features = self.parameters_and_critic_features(observations)
        return parameters, self.value_head(features)

    def parameters_and_critic_features(self, observations: Tree) -> tuple[Tensor, Tensor]:
        """Return the distribution's parameters, and what the value head reads."""
        features = self.features(observations)
        parameters = self.action_parameters(features, observations)
        if self.value_encoder is not None:
            features = self.features(observations, critic=True)
        return parameters, features

    def values(self, observations: Tree) -> Tensor:
        values: Tensor = self.value_head(self.features(observations, critic=True))
        return values

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        parameters, values = self(observations)
        return self._choose(parameters, values, explore)

    def _choose(self, parameters: Tensor, values: Tensor, explore: bool) -> tuple[Tree, Any]:
        if self.temperature != 1:
            parameters = self.distribution.tempered(parameters, self.temperature)
        actions = (self.distribution.sample if explore else self.distribution.mode)(parameters)
        log_probs = self.distribution.log_prob(parameters, actions)
        return actions, {"action_parameters": parameters, "log_probs": log_probs, "values": values}

    def initial_state(self, env_indices: Tensor) -> Tree:
        states = [memory.initial_state(len(env_indices)) for memory in self.memories]  # type: ignore[operator]
        return torch.stack(states, 1) if states else None

    def act_with_state(self, observations: Tree, state: Tree, explore: bool) -> tuple[Any, ...]:
        inputs = _one_step(observations, state)
        features, states = zip(
            *(self._features(inputs, bool(at)) for at in range(len(self.memories))), strict=True
        )
        parameters = self.action_parameters(features[0], inputs)
        values = self.value_head(features[-1])
        actions, extras = self._choose(parameters[:, 0], values[:, 0], explore)
        after = torch.stack(states, 1)
        return actions, extras | {"state": state, "next_state": after}, after

    @torch.no_grad()
    def next_values(self, batch: Batch, values: Tensor) -> Tensor:
        """`Batch.next_values`, with the memory that each env had by then."""
        if not self.memories:
            return batch.next_values(values, self.values)
        after = batch.extras["next_state"]
        states = iter([after[-1], after[batch.truncated]])  # In the order that they are asked for.
        return batch.next_values(values, lambda at: self.values(_one_step(at, next(states)))[:, 0])

    def samples(self, batch: Batch, **columns: Tensor) -> dict[str, Tree]:
        """The batch and these `[time, env]` columns as rows to learn from.

        A row is one step, or with memory a sequence of `max_seq_len`.
        """
        if self.memories:
            return self.sequences(batch, self.sequence_length, **columns)
        observations = take(batch.observations, slice(-1))
        data = {"observations": observations, "actions": batch.actions, **batch.extras}
        return dict(flatten_time(data | columns))

    def sequences(self, batch: Batch, length: int, **columns: Tensor) -> dict[str, Tree]:
        """Rows `[sequence, time, ...]`. An env's last sequence may overlap the one before."""
        (steps, envs), device = batch.rewards.shape, batch.rewards.device
        length = min(length, steps)
        firsts = torch.arange(0, steps, length, device=device).clamp(max=steps - length)
        times = firsts.repeat_interleave(envs)[:, None] + torch.arange(length, device=device)
        env_indices = torch.arange(envs, device=device).repeat(len(firsts))[:, None]
        extras = {k: v for k, v in batch.extras.items() if k not in ("state", "next_state")}
        data = {"observations": batch.observations, "actions": batch.actions, **extras, **columns}
        data = take(data, (times, env_indices))
        if self.memories:
            starts = batch.ended[times - 1, env_indices] & (times > times[:, :1])
            state = batch.extras["state"][times[:, 0], env_indices[:, 0]]
            inputs = {"observations": data["observations"], "state": state, "starts": starts}
            data["observations"] = inputs
        return dict(data)

    def unroll(self, observations: Tree) -> tuple[Tensor, Tensor]:
        """`forward` over the observations of `sequences`, with or without memory."""
        return self(observations) if self.memories else over_time(self, observations)  # type: ignore[no-any-return]


def _one_step(observations: Tree, state: Tensor) -> Tree:
    return {"observations": tree_map(lambda part: part[:, None], observations), "state": state}
