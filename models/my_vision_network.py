"""A small CNN, as an example for a model of your own. Its registered name must be unique."""

from gymnasium.spaces import Box
from pydantic import PositiveInt
from torch import Tensor, nn

from procgen_kit.api import Options, frames_to_float, image_model, register_model


class MyVisionOptions(Options):
    """What `custom_model_config` may hold."""

    channels: PositiveInt = 16
    """The width of the first convolution. The later ones have twice as many."""
    hidden_size: PositiveInt = 256
    """The width of the features."""


@register_model("my_vision_network", MyVisionOptions)
@image_model
class MyVisionNetwork(nn.Module):
    """Three convolutions with max pooling: small enough to learn in minutes on a CPU."""

    def __init__(self, observation_space: Box, options: MyVisionOptions) -> None:
        super().__init__()
        colors, narrow, wide = observation_space.shape[-1], options.channels, 2 * options.channels
        self.layers = nn.Sequential(
            nn.Conv2d(colors, narrow, kernel_size=4, stride=2, padding=1),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(narrow, wide, kernel_size=3, padding=1),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(wide, wide, kernel_size=3, padding=1),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Flatten(),
            nn.LazyLinear(options.hidden_size),
            nn.ReLU(),
        )

    def forward(self, frames: Tensor) -> Tensor:
        """From `uint8` frames `[batch, height, width, channel]` to features `[batch, width]`."""
        features: Tensor = self.layers(frames_to_float(frames))
        return features
