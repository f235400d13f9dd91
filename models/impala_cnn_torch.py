"""The residual network of IMPALA (Espeholt et al., 2018), as OpenAI used it for Procgen."""

from typing import Annotated, Literal

from gymnasium.spaces import Box
from pydantic import Field
from torch import Tensor, nn

from procgen_kit.api import (
    Fixed,
    FusedSequential,
    ImpalaWidths,
    InputError,
    ResidualBlock,
    image_model,
    register_model,
    xavier_init,
)


class ImpalaOptions(ImpalaWidths):
    global_pooling: bool = False
    """Average each channel over the image before the head, as in Impoola (Trumpp et al., 2025)."""
    dropout: Annotated[float, Fixed(False)] = Field(default=0, ge=0, lt=1)
    """The share of the head's inputs that is dropped while learning."""
    normalization: Literal["none", "batch", "group"] = "none"
    """Before each activation in the residual blocks. `group` is over all channels of one sample."""


@register_model("impala_cnn_torch", ImpalaOptions)
@image_model
class ImpalaCNN(nn.Module):
    """The IMPALA CNN: the standard network for Procgen."""

    def __init__(self, observation_space: Box, options: ImpalaOptions) -> None:
        super().__init__()
        if len(observation_space.shape or ()) != 3:
            raise InputError(f"the IMPALA CNN needs images, not {observation_space}. Try 'mlp'.")
        height, width, channels = observation_space.shape
        layers: list[nn.Module] = []
        for wider in options.channels:
            layers += [nn.Conv2d(channels, wider, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
            layers += [ResidualBlock(wider, options.normalization) for _ in range(2)]
            height, width, channels = (height + 1) // 2, (width + 1) // 2, wider
        pooling = [nn.AdaptiveAvgPool2d(1)] if options.global_pooling else []
        flatten = nn.Sequential(*pooling, nn.Flatten(), nn.Dropout(options.dropout))
        head = nn.Linear(channels * (1 if pooling else height * width), options.hidden_size)
        self.layers = FusedSequential(*layers, nn.ReLU(), flatten, head, nn.ReLU())
        xavier_init(self)

    def forward(self, frames: Tensor) -> Tensor:
        return self.layers.encode(frames)
