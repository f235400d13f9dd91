"""Muon (Jordan et al., 2024): momentum, evened out so that no direction rules a step.

A step is scaled to the size of Adam's, as Liu et al. (2025) do, so that one `lr` serves both.
torch's own takes no convolution's kernel.
"""

import math

import torch
from torch import Tensor, nn

from procgen_kit.errors import notify

_MOMENTUM = 0.9
_ADAMS_STEP = 0.2
"""The usual root mean square of Adam's step, over its rate."""
_FEWEST_DIRECTIONS = 16
_POLYNOMIAL = (3.4445, -4.775, 2.0315)
_ROUNDS = 5
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def suited(network: nn.Module) -> set[Tensor]:
    """Matrices and kernels, but not narrow ones such as a value head."""
    kernels = {layer.weight for layer in network.modules() if isinstance(layer, _CONVOLUTIONS)}
    if any(weight.ndim > 2 and weight not in kernels for weight in network.parameters()):
        notify("config.muon: stacked weights and Keras's kernels stay with Adam.")
    return {
        weight
        for weight in network.parameters()
        if weight.ndim == 2 or weight in kernels
        if min(weight.flatten(1).shape) >= _FEWEST_DIRECTIONS
    }


def direction(gradient: Tensor, momentum: Tensor, precision: torch.dtype) -> Tensor:
    """What to subtract from the weight, times the rate. It brings `momentum` up to date."""
    ahead = gradient.lerp(momentum.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM).flatten(1)
    evened = _orthogonalized(ahead.to(precision)).to(gradient.dtype)
    return evened.reshape(gradient.shape) * (_ADAMS_STEP * math.sqrt(max(ahead.shape)))


def _orthogonalized(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    linear, cubic, quintic = _POLYNOMIAL
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, factor, matrix, beta=linear)
    return matrix
