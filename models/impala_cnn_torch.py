"""The residual network of IMPALA (Espeholt et al., 2018), as OpenAI used it for Procgen."""

from gymnasium.spaces import Box
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from procgen_kit.api import InputError, Options, frames_to_float, register_model


class ImpalaOptions(Options):
    channels: list[PositiveInt] = Field(default=[16, 32, 32], min_length=1)
    """The width of each stage. Each halves the height and width of the image."""
    hidden_size: PositiveInt = 256
    """The width of the head."""


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        change: Tensor = self.second(self.first(images.relu()).relu_())
        return change.add_(images)


@register_model("impala_cnn_torch", ImpalaOptions)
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
            layers += [ResidualBlock(wider), ResidualBlock(wider)]
            height, width, channels = (height + 1) // 2, (width + 1) // 2, wider
        head = nn.Linear(height * width * channels, options.hidden_size)
        self.layers = nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), head, nn.ReLU())
        for layer in self.modules():  # TensorFlow's defaults, which OpenAI's results rest on.
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, frames: Tensor) -> Tensor:
        features: Tensor = self.layers(frames_to_float(frames))
        return features
