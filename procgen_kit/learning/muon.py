"""Muon (Jordan et al., 2024): Nesterov momentum, orthogonalised by Newton-Schulz iteration.

A step is scaled to the size of Adam's, as Liu et al. (2025) do, so that one `lr` serves both.
`torch.optim.Muon` is not used because it does not accept convolution kernels.
"""

import math

import torch
from torch import Tensor, nn

from procgen_kit.errors import notify

_MOMENTUM = 0.9
_ADAM_UPDATE_RMS = 0.2
"""The usual root mean square of Adam's update, at a learning rate of 1."""
_MIN_RANK = 16
_POLYNOMIAL = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def suited(network: nn.Module) -> set[Tensor]:
    """Return the matrices and kernels for Muon, which exclude narrow ones such as a value head."""
    kernels = {layer.weight for layer in network.modules() if isinstance(layer, _CONVOLUTIONS)}
    if any(weight.ndim > 2 and weight not in kernels for weight in network.parameters()):
        notify("config.muon: stacked weights and Keras's kernels stay with Adam.")
    return {
        weight
        for weight in network.parameters()
        if weight.ndim == 2 or weight in kernels
        if min(weight.flatten(1).shape) >= _MIN_RANK
    }


def direction(gradient: Tensor, momentum: Tensor, precision: torch.dtype) -> Tensor:
    """Return the update at a learning rate of 1, and advance `momentum` in place."""
    nesterov = gradient.lerp(momentum.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM).flatten(1)
    update = _orthogonalized(nesterov.to(precision)).to(gradient.dtype)
    return update.reshape(gradient.shape) * (_ADAM_UPDATE_RMS * math.sqrt(max(nesterov.shape)))


def _orthogonalized(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    linear, cubic, quintic = _POLYNOMIAL
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, factor, matrix, beta=linear)
    return matrix
