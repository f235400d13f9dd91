"""A value learnt by classification (HL-Gauss; Imani and White, 2018; Farebrother et al., 2024)."""

from typing import Self

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor, nn

from procgen_kit.learning.normalizers import ValueHead
from procgen_kit.options import Options


class HLGaussOptions(Options):
    num_bins: int = Field(101, ge=2, le=10_000)
    """Equal bins that the support is cut into."""
    v_min: float = -10
    """The lower end of the support, in the units of the rewards that are learnt from."""
    v_max: float = 10
    """The upper end. A target outside the support counts as its nearer end."""
    smoothing: PositiveFloat = 0.75
    """The deviation of the Gaussian around each target, in bin widths."""

    @model_validator(mode="after")
    def _support_is_a_range(self) -> Self:
        if self.v_min >= self.v_max:
            raise ValueError("v_min should be below v_max")
        return self


class HistogramValueHead(ValueHead):
    """Predicts a categorical distribution over returns, whose mean is the value."""

    edges: Tensor
    centres: Tensor

    def __init__(self, width: int, options: HLGaussOptions) -> None:
        super().__init__(width)
        self.linear = nn.Linear(width, options.num_bins)
        nn.init.orthogonal_(self.linear.weight, gain=0.01)
        nn.init.zeros_(self.linear.bias)
        edges = torch.linspace(options.v_min, options.v_max, options.num_bins + 1)
        self.register_buffer("edges", edges, persistent=False)
        self.register_buffer("centres", (edges[1:] + edges[:-1]) / 2, persistent=False)
        self._deviation = options.smoothing * (options.v_max - options.v_min) / options.num_bins

    def forward(self, features: Tensor) -> Tensor:
        return self.expectation(self.linear(features))

    def expectation(self, logits: Tensor) -> Tensor:
        """Return the values `[...]` that logits `[..., bin]` stand for."""
        return (logits.softmax(-1) * self.centres).sum(-1)

    def clamp(self, targets: Tensor) -> Tensor:
        """Return the nearest point of the support to each target."""
        return targets.clamp(self.edges[0], self.edges[-1])

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return each cross-entropy with a Gaussian around the target, cut off at the support."""
        distances = (self.edges - self.clamp(targets)[..., None]) / self._deviation
        mass: Tensor = torch.special.ndtr(distances).diff()
        return -(mass * logits.log_softmax(-1)).sum(-1) / mass.sum(-1)
