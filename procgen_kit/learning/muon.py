"""Muon (Jordan et al., 2024): momentum, evened out so that no direction rules a step.

A step is scaled to the size of Adam's, as Liu et al. (2025) do, so that one `lr` serves both.
torch's own takes no convolution's kernel.
"""

import math

import torch
from torch import Tensor

_MOMENTUM = 0.9
_ADAMS_STEP = 0.2
"""The usual root mean square of Adam's step, over its rate."""
_FEWEST_DIRECTIONS = 16
_POLYNOMIAL = (3.4445, -4.775, 2.0315)
_ROUNDS = 5


def suits(weight: Tensor) -> bool:
    """Matrices and kernels, but not narrow ones such as a value head."""
    return weight.ndim > 1 and min(len(weight), weight[0].numel()) >= _FEWEST_DIRECTIONS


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
