"""The model of an experiment that names none."""

from typing import Any

from gymnasium import Space, spaces
from pydantic import model_serializer
from torch import nn

from models.conv_net import ConvNet, ConvOptions, Filter
from models.mlp import MLP, MLPOptions
from procgen_kit.api import (
    encoder_per_image,
    holds_pixels,
    image_shape,
    is_convolvable,
    is_image,
    notify,
    register_model,
)

_SMALLEST_SIDE, _NATURE_SIDE = 8, 36
"""What convolutions are used from, and what the Nature CNN needs."""
_SMALL_FILTERS: list[Filter] = [(16, 3, 1, "same"), (32, 3, 2, "same"), (32, 3, 2, "same")]


class DefaultOptions(MLPOptions, ConvOptions):
    @model_serializer(mode="wrap")
    def _only_what_was_given(self, serialize: Any) -> dict[str, Any]:
        """Which half applies is unknown until the env is, so defaults are not spelled out."""
        return {
            key: value for key, value in serialize(self).items() if key in self.model_fields_set
        }


@register_model("default", DefaultOptions)
def default_model(observation_space: Space[Any], options: DefaultOptions) -> nn.Module:
    """`conv_net` for each image, and `mlp` for the rest."""
    # This body is for `detect_images: false`, where only a bare channels-last image is one.
    shape = observation_space.shape or ()
    is_large = is_image(observation_space) and min(shape[:2]) >= _NATURE_SIDE
    if isinstance(observation_space, spaces.Box) and (
        is_large or (options.conv_filters and len(shape) == 3)
    ):
        return _noting_unused(ConvNet(observation_space, options), options)
    return _noting_unused(MLP(observation_space, options), options)


def _detecting_images(observation_space: Space[Any], options: DefaultOptions) -> nn.Module:
    asks_for_mlp = bool(options.model_fields_set & MLPOptions.model_fields.keys())
    is_bare = isinstance(observation_space, spaces.Box)
    smallest = _NATURE_SIDE if asks_for_mlp and is_bare else _SMALLEST_SIDE

    def for_image(image: spaces.Box) -> nn.Module:
        side = min(image_shape(image)[:2])
        if options.conv_filters or side >= _NATURE_SIDE:
            return ConvNet(image, options)
        if side < smallest:
            return MLP(image, options)
        head = [256] if options.head_fcnet_hiddens is None else options.head_fcnet_hiddens
        small = {"conv_filters": _SMALL_FILTERS, "head_fcnet_hiddens": head}
        return ConvNet(image, options.model_copy(update=small))

    is_chosen = is_convolvable if options.conv_filters else holds_pixels
    model = encoder_per_image(
        observation_space, for_image, lambda rest: MLP(rest, options), is_chosen
    )
    return _noting_unused(model, options)


default_model.detecting_images = _detecting_images  # type: ignore[attr-defined]


def _noting_unused(model: nn.Module, options: DefaultOptions) -> nn.Module:
    kinds = set(map(type, model.modules()))
    for kind, keys, other in ((MLP, MLPOptions, "conv_net"), (ConvNet, ConvOptions, "mlp")):
        unused = sorted(options.model_fields_set & keys.model_fields.keys())
        if unused and kind not in kinds:
            notify(f"This env gets the model '{other}', which has no use for {', '.join(unused)}.")
    return model
