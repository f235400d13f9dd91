"""The model of an experiment that names none."""

from typing import Any

from gymnasium import Space, spaces
from pydantic import model_serializer
from torch import nn

from models.conv_net import ConvNet, ConvOptions
from models.mlp import MLP, MLPOptions
from procgen_kit.api import is_image, notify, register_model

_SMALLEST_IMAGE = 36
"""What the default `conv_filters` need."""


class DefaultOptions(MLPOptions, ConvOptions):
    @model_serializer(mode="wrap")
    def _only_what_was_given(self, serialize: Any) -> dict[str, Any]:
        """Which half applies is unknown until the env is, so defaults are not spelled out."""
        return {
            key: value for key, value in serialize(self).items() if key in self.model_fields_set
        }


@register_model("default", DefaultOptions)
def default_model(observation_space: Space[Any], options: DefaultOptions) -> nn.Module:
    """`conv_net` for images, and otherwise `mlp`."""
    large_image = (
        is_image(observation_space) and min((observation_space.shape or ())[:2]) >= _SMALLEST_IMAGE
    )
    convolve = large_image or (
        options.conv_filters is not None and len(observation_space.shape or ()) == 3
    )
    other = MLPOptions if convolve else ConvOptions
    if unused := sorted(options.model_fields_set & other.model_fields.keys()):
        name = "conv_net" if convolve else "mlp"
        notify(f"This env gets the model '{name}', which has no use for {', '.join(unused)}.")
    if convolve and isinstance(observation_space, spaces.Box):
        return ConvNet(observation_space, options)
    return MLP(observation_space, options)
