"""Parts that several models share."""

import math
from typing import Literal, TypeVar

from torch import nn

Activation = Literal["tanh", "relu", "elu", "silu", "swish", "linear"]
ACTIVATIONS: dict[Activation, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
    "linear": nn.Identity,
}

LayerT = TypeVar("LayerT", nn.Linear, nn.Conv2d)


def orthogonal(layer: LayerT) -> LayerT:
    nn.init.orthogonal_(layer.weight, math.sqrt(2))
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def dense_layers(width: int, hiddens: list[int], activation: Activation) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for hidden in hiddens:
        layers += [orthogonal(nn.Linear(width, hidden)), ACTIVATIONS[activation]()]
        width = hidden
    return layers
