"""An entropy weight that is learnt, so that the entropy meets a target (Haarnoja et al., 2018)."""

import math
from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from procgen_kit.api import Options, Schedule, independent_samples


class TemperatureOptions(Options):
    initial_alpha: PositiveFloat = 1
    """The first weight of the entropy."""
    alpha_lr: Schedule | None = None
    """Its learning rate. Null is `lr`, and 0 keeps it fixed."""
    target_entropy: float | Literal["auto"] = "auto"
    """`auto` is minus the number of continuous actions, or half of a uniform choice's."""


class Temperature(nn.Module):
    def __init__(self, options: TemperatureOptions, auto_target: float) -> None:
        super().__init__()
        self.log_alpha = nn.Parameter(torch.tensor(math.log(options.initial_alpha)))
        self.target = auto_target if options.target_entropy == "auto" else options.target_entropy

    def forward(self) -> Tensor:
        return self.log_alpha.detach().exp()

    @independent_samples
    def loss(self, entropies: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        entropy = entropies.mean()
        return self.log_alpha * (entropy - self.target), {"alpha": self(), "entropy": entropy}
