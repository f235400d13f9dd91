"""The model of an experiment that names none."""

from typing import Any

from gymnasium import Space, spaces
from pydantic import model_serializer
from torch import nn

from models.conv_net import ConvNet, ConvOptions
from models.mlp import MLP, MLPOptions
from procgen_kit.api import InputError, is_image, register_model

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
    """`conv_net` for images or when `conv_filters` is given, and otherwise `mlp`."""
    given, shape = options.model_fields_set, observation_space.shape or ()
    large_image = is_image(observation_space) and min(shape[:2]) >= _SMALLEST_IMAGE
    convolve = large_image or "conv_filters" in given
    if unused := sorted(given & set((MLPOptions if convolve else ConvOptions).model_fields)):
        raise InputError(
            f"{unused[0]} has no effect, since this env gets '{'conv_net' if convolve else 'mlp'}'."
            " Remove it, or choose the model with custom_model."
        )
    if not convolve:
        return MLP(observation_space, options)
    if not isinstance(observation_space, spaces.Box):
        raise InputError(f"conv_filters needs images, not {observation_space}.")
    return ConvNet(observation_space, options)
