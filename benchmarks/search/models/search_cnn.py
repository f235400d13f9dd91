"""The compact IMPALA CNN with a choice of first stage and depth, as candidates for the search."""

from typing import Literal

from gymnasium.spaces import Box
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from procgen_kit.api import FusedSequential, Options, ResidualBlock, register_model, xavier_init


class SearchOptions(Options):
    stages: list[tuple[PositiveInt, NonNegativeInt]] = [(16, 0), (32, 1), (64, 1)]
    """The width and the number of residual blocks of each stage."""
    first_stage: Literal["strided", "patches", "unpooled", "full"] = "strided"
    """How the first stage quarters the height and width of the frame."""
    hidden_size: PositiveInt = 256
    """The width of the head."""
    global_pooling: bool = True
    """Average each channel over the image before the head."""
    feature_rms: PositiveFloat | None = None
    """Scale each sample's features to this root mean square (RMSNorm, without a learnt gain)."""


def _first_stage(kind: str, colors: int, width: int) -> list[nn.Module]:
    pool = nn.MaxPool2d(3, 2, padding=1)
    if kind == "strided":
        return [nn.Conv2d(colors, width, 4, 2, padding=1), pool]
    if kind == "patches":
        return [nn.Conv2d(colors, width, 4, 4)]
    if kind == "unpooled":
        return [nn.Conv2d(colors, 16, 4, 2, padding=1), nn.ReLU(), nn.Conv2d(16, width, 2, 2)]
    first = nn.Conv2d(colors, 16, 3, padding=1)
    return [first, pool, nn.ReLU(), nn.Conv2d(16, width, 3, padding=1), pool]


@register_model("search_cnn", SearchOptions)
class SearchCNN(nn.Module):
    """With its default options, this is `impala_cnn_compact` with global pooling."""

    def __init__(self, observation_space: Box, options: SearchOptions) -> None:
        super().__init__()
        (width, blocks), *later = options.stages
        layers = _first_stage(options.first_stage, observation_space.shape[-1], width)
        layers += [*(ResidualBlock(width) for _ in range(blocks)), nn.ReLU()]
        for wider, blocks in later:
            layers += [nn.Conv2d(width, wider, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
            layers += [ResidualBlock(wider) for _ in range(blocks)]
            width = wider
        side = 1 if options.global_pooling else observation_space.shape[0] >> (2 + len(later))
        head = nn.Linear(width * side**2, options.hidden_size)
        layers += [nn.ReLU(), nn.AdaptiveAvgPool2d(side), nn.Flatten(), head, nn.ReLU()]
        self.layers = FusedSequential(*layers)
        self.feature_rms = options.feature_rms
        xavier_init(self)

    def forward(self, frames: Tensor) -> Tensor:
        features = self.layers.encode(frames, mean=0.4, std=0.25)
        if self.feature_rms is None:
            return features
        return nn.functional.rms_norm(features, features.shape[-1:], eps=1e-6) * self.feature_rms
