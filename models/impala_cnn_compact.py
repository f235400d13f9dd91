"""The IMPALA CNN cut down for a CPU: about a fifth of its arithmetic."""

from typing import Annotated, Self

from gymnasium.spaces import Box
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from procgen_kit.api import (
    Added,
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
    """The width of each stage. Each halves the height and width, or quarters them if strided."""
    strided: Annotated[bool, Added(before=True)] = True
    """The first convolution has a stride of 2, which saves time and loses detail."""
    num_blocks: Annotated[list[NonNegativeInt] | None, Added(before=None)] = None
    """The residual blocks of each stage. Null is none in the first, and one in each of the rest."""
    global_pooling: bool = False
    """Average each channel over the image before the head, as in Impoola (Trumpp et al., 2025)."""
    feature_rms: Annotated[PositiveFloat | None, Added(before=None)] = None
    """Scale each sample's features to this root mean square (RMSNorm, without a learnt gain)."""

    @model_validator(mode="after")
    def _each_stage_has_its_blocks(self) -> Self:
        if self.num_blocks is not None and len(self.num_blocks) != len(self.channels):
            raise ValueError(f"num_blocks needs an entry for each of {len(self.channels)} stages")
        return self


@register_model("impala_cnn_compact", CompactOptions)
@image_model
class CompactCNN(nn.Module):
    """An IMPALA CNN for CPUs: by default a strided first stage, and few residual blocks."""

    def __init__(self, observation_space: Box, options: CompactOptions) -> None:
        super().__init__()
        if len(observation_space.shape or ()) != 3 or min(observation_space.shape[:2]) < 2:
            raise InputError(f"the IMPALA CNN needs images, not {observation_space}. Try 'mlp'.")
        height, width, colors = observation_space.shape
        channels, pool = colors, nn.MaxPool2d(3, 2, padding=1)
        num_blocks = options.num_blocks or [0] + [1] * (len(options.channels) - 1)
        layers: list[nn.Module] = []
        for wider, blocks in zip(options.channels, num_blocks, strict=True):
            kernel, stride = (4, 2) if options.strided and not layers else (3, 1)
            layers += [nn.Conv2d(channels, wider, kernel, stride, padding=1), pool]
            layers += [ResidualBlock(wider) for _ in range(blocks)] or [nn.ReLU()]
            height, width, channels = (height // stride + 1) // 2, (width // stride + 1) // 2, wider
        layers.append(nn.ReLU())
        if options.global_pooling:
            layers.append(nn.AdaptiveAvgPool2d(1))
            height = width = 1
        head = nn.Linear(channels * height * width, options.hidden_size)
        self.layers = FusedSequential(*layers, nn.Flatten(), head, nn.ReLU())
        self.feature_rms = options.feature_rms
        xavier_init(self)

    def forward(self, frames: Tensor) -> Tensor:
        features = self.layers.encode(frames, _TYPICAL_PIXEL, _TYPICAL_DEVIATION)
        if self.feature_rms is None:
            return features
        mean_square = features.square().mean(-1, keepdim=True)
        return features * (self.feature_rms * (mean_square + 1e-6).rsqrt())
