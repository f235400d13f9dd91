"""A plain convolutional network, laid out by `conv_filters` as in RLlib."""

from typing import Literal

from gymnasium.spaces import Box
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from procgen_kit.api import (
    ACTIVATIONS,
    Activation,
    FusedSequential,
    InputError,
    Options,
    dense_layers,
    image_model,
    orthogonal,
    register_model,
)

Size = PositiveInt | tuple[PositiveInt, PositiveInt]
Filter = tuple[PositiveInt, Size, Size] | tuple[PositiveInt, Size, Size, Literal["same", "valid"]]
NATURE_FILTERS: list[Filter] = [(32, 8, 4, "valid"), (64, 4, 2, "valid"), (64, 3, 1, "valid")]


class ConvOptions(Options):
    conv_filters: list[Filter] | None = Field(None, min_length=1)
    """`[channels, kernel, stride]` for each layer, and optionally its padding: `same` by default,
    but `valid` for the last. Null is the Nature CNN."""
    conv_activation: Activation = "relu"
    """What follows each layer, in the head too."""
    head_fcnet_hiddens: list[PositiveInt] | None = None
    """The fully connected layers after the convolutions. Null is none, or the Nature CNN's 512."""


def _pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


@register_model("conv_net", ConvOptions)
@image_model
class ConvNet(nn.Module):
    """Convolutions from `conv_filters`, then an optional fully connected head."""

    def __init__(self, observation_space: Box, options: ConvOptions) -> None:
        super().__init__()
        if len(observation_space.shape or ()) != 3:
            raise InputError(f"convolutions need images, not {observation_space}. Try 'mlp'.")
        *size, channels = observation_space.shape
        filters = options.conv_filters or NATURE_FILTERS
        layers: list[nn.Module] = []
        for number, (wider, kernel, stride, *padding) in enumerate(filters, 1):
            axes = list(zip(size, _pair(kernel), _pair(stride), strict=True))
            if padding == ["same"] or (not padding and number < len(filters)):
                tall, wide = (max(0, (-(-n // s) - 1) * s + k - n) for n, k, s in axes)
                layers.append(nn.ZeroPad2d((wide // 2, -(-wide // 2), tall // 2, -(-tall // 2))))
                size = [-(-n // s) for n, _, s in axes]
            elif any(k > n for n, k, _ in axes):
                raise InputError(
                    f"conv_filters: layer {number} has a kernel of {kernel}, but by then the image"
                    f" is only {size[0]} by {size[1]}. Use smaller kernels or strides."
                )
            else:
                size = [(n - k) // s + 1 for n, k, s in axes]
            layers.append(orthogonal(nn.Conv2d(channels, wider, kernel, stride)))
            layers.append(ACTIVATIONS[options.conv_activation]())
            channels = wider
        hiddens = options.head_fcnet_hiddens
        if hiddens is None:
            hiddens = [] if options.conv_filters else [512]
        head = dense_layers(size[0] * size[1] * channels, hiddens, options.conv_activation)
        self.layers = FusedSequential(*layers, nn.Flatten(), *head)

    def forward(self, frames: Tensor) -> Tensor:
        return self.layers.encode(frames)
