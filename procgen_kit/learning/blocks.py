"""Network blocks that several models share."""

import math
from typing import Literal, TypeVar

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from procgen_kit.options import Options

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
    """Give `layer` orthogonal weights with gain √2 and zero biases, and return it."""
    nn.init.orthogonal_(layer.weight, math.sqrt(2))
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def dense_layers(width: int, hiddens: list[int], activation: Activation) -> list[nn.Module]:
    """Return a linear layer and its activation for each of `hiddens`, from `width` inputs."""
    layers: list[nn.Module] = []
    for hidden in hiddens:
        layers += [orthogonal(nn.Linear(width, hidden)), ACTIVATIONS[activation]()]
        width = hidden
    return layers


class ImpalaWidths(Options):
    channels: list[PositiveInt] = Field(default=[16, 32, 32], min_length=1)
    """The width of each stage. Each halves the height and width of the image."""
    hidden_size: PositiveInt = 256
    """The width of the head."""


class ResidualBlock(nn.Module):
    """IMPALA's residual block, on `[batch, channels, height, width]`.

    `normalization` is `none`, `batch` or `group`, and comes before each of the two ReLUs.
    """

    def __init__(self, channels: int, normalization: str = "none") -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)
        self.norms = nn.ModuleList(
            nn.BatchNorm2d(channels) if normalization == "batch" else nn.GroupNorm(1, channels)
            for _ in range(0 if normalization == "none" else 2)
        )

    def forward(self, images: Tensor) -> Tensor:
        inner = self.first((self.norms[0](images) if self.norms else images).relu())
        change: Tensor = self.second((self.norms[1](inner) if self.norms else inner).relu_())
        return change.add_(images)


def xavier_init(network: nn.Module) -> None:
    """Set Xavier-uniform weights and zero biases: TensorFlow's defaults, which OpenAI used."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
