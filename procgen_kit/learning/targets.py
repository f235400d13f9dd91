"""Target networks."""

import copy
from typing import Any

import torch
from torch import nn


class Target(nn.Module):
    """A target network: a copy of a module that takes no gradient, and is moved by `follow`."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.module: Any = copy.deepcopy(source).requires_grad_(False).eval()
        self._parameters_of: tuple[Any, Any] = (
            list(self.module.parameters()),
            list(source.parameters()),
        )
        self._buffers_of = list(self.module.buffers()), list(source.buffers())

    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)

    @torch.no_grad()
    def follow(self, share: float = 1) -> None:
        """Move this share of the way to the source. Running statistics are copied whole."""
        torch._foreach_lerp_(*self._parameters_of, share)
        for own, source in zip(*self._buffers_of, strict=True):
            own.copy_(source)
