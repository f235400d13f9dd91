"""The gated Transformer-XL (Parisotto et al., 2020) as the memory of a replay Q-learner."""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from algorithms.memory.r2d2 import R2D2, PerEnvEpsilonConfig, RecurrentQPolicy
from procgen_kit.api import Fixed, Memory, Task, Tree, register_algorithm


class GTrXLConfig(PerEnvEpsilonConfig):
    memory_size: PositiveInt = 128
    burn_in: NonNegativeInt = 32
    """Earlier steps that fill the cache, without a gradient. The cache itself is not stored."""
    num_layers: Annotated[PositiveInt, Fixed()] = 2
    """The number of transformer layers."""
    num_heads: Annotated[PositiveInt, Fixed()] = 4
    """The number of attention heads."""
    context_length: Annotated[PositiveInt, Fixed()] = 32
    """How many earlier steps each layer attends to."""
    gate_bias: Annotated[float, Fixed()] = 2
    """The larger this is, the closer each layer starts to passing its input through."""

    @model_validator(mode="after")
    def _heads_fit(self) -> "GTrXLConfig":
        if self.memory_size % (2 * self.num_heads):
            raise ValueError("memory_size should be a multiple of twice num_heads")
        return self


class Gate(nn.Module):
    """A GRU-type gate, which replaces a residual connection."""

    def __init__(self, width: int, bias: float) -> None:
        super().__init__()
        self.gates = nn.Linear(2 * width, 2 * width)
        self.candidate = nn.Linear(2 * width, width, bias=False)
        self.bias = bias

    def forward(self, stream: Tensor, change: Tensor) -> Tensor:
        reset, update = self.gates(torch.cat([stream, change], -1)).chunk(2, -1)
        candidate = self.candidate(torch.cat([reset.sigmoid() * stream, change], -1)).tanh()
        return stream.lerp(candidate, (update - self.bias).sigmoid())


class Layer(nn.Module):
    """Relative multi-head attention and then an MLP, each between a layer norm and a gate."""

    sinusoids: Tensor

    def __init__(self, config: GTrXLConfig) -> None:
        super().__init__()
        width, self.heads = config.memory_size, config.num_heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key_value, self.place, self.merge = (
            nn.Linear(width, size * width, bias=False) for size in (1, 2, 1, 1)
        )
        self.biases = nn.Parameter(torch.zeros(2, self.heads, 1, width // self.heads))
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.attention_gate, self.mlp_gate = (Gate(width, config.gate_bias) for _ in range(2))
        angles = torch.arange(config.context_length + 1)[:, None] * 1e4 ** -torch.linspace(
            0, 1, width // 2
        )
        self.register_buffer(
            "sinusoids", torch.cat([angles.sin(), angles.cos()], 1), persistent=False
        )

    def forward(self, seen: Tensor, distances: Tensor, allowed: Tensor) -> Tensor:
        """`seen` is the cache and then the new steps. The others are `[new step, seen step]`."""

        def by_head(values: Tensor) -> Tensor:
            return torch.unflatten(values, -1, (self.heads, -1)).transpose(-3, -2)

        new, normed = len(distances), self.attention_norm(seen)
        query = by_head(self.query(normed[:, -new:]))
        key, value = map(by_head, self.key_value(normed).chunk(2, -1))
        by_content = (query + self.biases[0]) @ key.transpose(-2, -1)
        by_distance = (query + self.biases[1]) @ by_head(self.place(self.sinusoids)).transpose(
            -2, -1
        )
        scores = by_content + by_distance.gather(-1, distances.expand_as(by_content))
        scores = (scores / query.shape[-1] ** 0.5).masked_fill(~allowed[:, None], -torch.inf)
        recalled = self.merge((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        stream = self.attention_gate(seen[:, -new:], recalled.relu())
        output: Tensor = self.mlp_gate(stream, self.mlp(self.mlp_norm(stream)).relu())
        return output


class TransformerMemory(Memory):
    """Its state is each layer's latest inputs, and which of them are of this episode."""

    def __init__(self, inputs: int, config: GTrXLConfig) -> None:
        super().__init__()
        self.width, self.context = config.memory_size, config.context_length
        self.embed = nn.Linear(inputs, self.width)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_layers))

    def initial_state(self, count: int) -> Tree:
        cache = self.embed.weight.new_zeros(count, len(self.layers), self.context, self.width)
        return {"cache": cache, "is_kept": cache[:, 0, :, 0] > 0}

    def forward(self, features: Tensor, state: Tree, starts: Tensor | None) -> tuple[Tensor, Tree]:
        count, new, _ = features.shape
        starts = features.new_zeros(count, new, dtype=torch.bool) if starts is None else starts
        episodes = torch.cat([state["is_kept"].long() - 1, starts.long().cumsum(1)], 1)
        times = torch.arange(self.context + new, device=features.device)
        distances = times[-new:, None] - times
        is_near = (distances >= 0) & (distances <= self.context)
        allowed = is_near & (episodes[:, -new:, None] == episodes[:, None])

        stream, caches = self.embed(features), []
        for layer, cache in zip(self.layers, state["cache"].unbind(1), strict=True):
            seen = torch.cat([cache, stream], 1)
            caches.append(seen[:, new:].detach())
            stream = layer(seen, distances.clamp(0, self.context), allowed)
        is_kept = episodes[:, new:] == episodes[:, -1:]
        return stream, {"cache": torch.stack(caches, 1), "is_kept": is_kept}


class TransformerQPolicy(RecurrentQPolicy):
    stores_state: ClassVar[bool] = False

    def make_memory(self, config: Any) -> Memory:
        return TransformerMemory(self.width, config)


@register_algorithm("GTrXL")
class GTrXL(R2D2[GTrXLConfig]):
    """Q-learning on replayed sequences, with a gated Transformer-XL for its memory."""

    config_class = GTrXLConfig

    @classmethod
    def make_policy(cls, config: GTrXLConfig, task: Task) -> TransformerQPolicy:
        return TransformerQPolicy(config, task)
