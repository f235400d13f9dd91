"""The IMPALA CNN cut down for a CPU: about a fifth of its arithmetic."""

from gymnasium.spaces import Box
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from procgen_kit.api import (
    FusedSequential,
    ImpalaWidths,
    InputError,
    ResidualBlock,
    image_model,
    register_model,
    xavier_init,
)

_TYPICAL_PIXEL, _TYPICAL_DEVIATION = 0.4, 0.25


class CompactOptions(ImpalaWidths):
    channels: list[PositiveInt] = Field(default=[16, 32, 64], min_length=1)
    """The width of each stage. The first quarters the height and width, and the rest halve them."""
    global_pooling: bool = False
    """Average each channel over the image before the head, as in Impoola (Trumpp et al., 2025)."""


@register_model("impala_cnn_compact", CompactOptions)
@image_model
class CompactCNN(nn.Module):
    """An IMPALA CNN for CPUs: a strided first stage, and one residual block in each later one."""

    def __init__(self, observation_space: Box, options: CompactOptions) -> None:
        super().__init__()
        if len(observation_space.shape or ()) != 3 or min(observation_space.shape[:2]) < 2:
            raise InputError(f"the IMPALA CNN needs images, not {observation_space}. Try 'mlp'.")
        height, width, colors = observation_space.shape
        channels, *later = options.channels
        pool = nn.MaxPool2d(3, 2, padding=1)
        layers: list[nn.Module] = [nn.Conv2d(colors, channels, 4, 2, padding=1), pool, nn.ReLU()]
        height, width = (height // 2 + 1) // 2, (width // 2 + 1) // 2
        for wider in later:
            layers += [nn.Conv2d(channels, wider, 3, padding=1), pool, ResidualBlock(wider)]
            height, width, channels = (height + 1) // 2, (width + 1) // 2, wider
        layers.append(nn.ReLU())
        if options.global_pooling:
            layers.append(nn.AdaptiveAvgPool2d(1))
            height = width = 1
        head = nn.Linear(channels * height * width, options.hidden_size)
        self.layers = FusedSequential(*layers, nn.Flatten(), head, nn.ReLU())
        xavier_init(self)

    def forward(self, frames: Tensor) -> Tensor:
        return self.layers.encode(frames, _TYPICAL_PIXEL, _TYPICAL_DEVIATION)
