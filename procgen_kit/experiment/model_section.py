"""The `model` section of a config."""

from typing import Annotated, Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from pydantic import PositiveInt
from torch import nn

from procgen_kit.checkpoints.warm_start import load_encoder
from procgen_kit.environments.spaces import examples, space_tree
from procgen_kit.errors import InputError, located, notify, suggest
from procgen_kit.learning.config import LearningConfig
from procgen_kit.learning.encoders import ChannelsLast, encoder_per_image, is_convolvable
from procgen_kit.learning.normalizers import ObservationNormalizer
from procgen_kit.options import Added, Fixed, Options, option_names, parse_options
from procgen_kit.plugins import registry
from procgen_kit.plugins.keras_models import KerasEncoder, is_keras
from procgen_kit.trees import leaves, to_tensors

_KEY = "config.model"
_JOINT_WIDTH = 256
_LSTM_KEYS = {"use_lstm", "lstm_cell_size", "max_seq_len"}


class ModelSection(Options):
    custom_model: str | None = None
    """A name from `procgen-kit list models`. Null is the model called `default`."""
    custom_model_config: dict[str, Any] | None = None
    """The model's own options. They may also stand directly under `model`."""
    vf_share_layers: bool | None = None
    """Whether policy and value share one copy of the model. Null shares it for images."""
    detect_images: Annotated[bool, Added(before=False, affects_procgen=False)] = True
    """Find images in a Dict or Tuple, and in grey, channel-first or stacked layouts, and give each
    to the image model. If false, the model gets the observation as it is."""
    use_lstm: bool = False
    """Put an LSTM after the model."""
    lstm_cell_size: PositiveInt = 256
    """Its width."""
    max_seq_len: Annotated[PositiveInt, Fixed(False)] = 20
    """The steps through which its gradient flows."""


def resolve_model(config: LearningConfig) -> dict[str, Any]:
    """The section with its model's options validated and gathered in `custom_model_config`."""
    section = config.model
    if built_in := config.built_in_model_keys(section):
        for key in section.keys() - {"custom_model", *built_in}:
            raise InputError(f"{_KEY}.{key}: unknown key.{suggest(key, built_in)}")
        return section
    own_keys = option_names(ModelSection)
    model = parse_options(ModelSection, {k: section[k] for k in own_keys if k in section}, _KEY)
    with located(f"{_KEY}.custom_model"):
        plugin = registry.require("models", model.custom_model or "default")
    values, accepted = dict(model.custom_model_config or {}), option_names(plugin.options)
    for key in (key for key in section if key not in own_keys):
        if key not in accepted:
            hint = suggest(key, [*own_keys, *accepted])
            raise InputError(f"{_KEY}.{key}: unknown key for the model '{plugin.name}'.{hint}")
        if key in values and values[key] != section[key]:
            raise InputError(f"{_KEY}.{key}: is also under custom_model_config. Keep one of them.")
        values[key] = section[key]
    if getattr(plugin.factory, "is_tensorflow", False):
        for key in ("mixed_precision", "torch_compile", "cuda_graphs"):
            if getattr(config, key, False):
                raise InputError(f"config.{key}: is for models in torch, not for a TFModelV2.")
        if model.vf_share_layers is not None:  # It reads this from its model_config.
            values["vf_share_layers"] = model.vf_share_layers
    place = f"{_KEY}.custom_model_config" if model.custom_model_config else _KEY
    model.custom_model_config = parse_options(plugin.options, values, place).model_dump(mode="json")
    if model.use_lstm and not config.takes_lstm:
        raise InputError(f"{_KEY}.use_lstm: this algorithm has no memory. PPO and R2D2 have.")
    if not model.use_lstm and (
        unused := sorted(model.model_fields_set & _LSTM_KEYS - {"use_lstm"})
    ):
        notify(f"These keys have no effect without use_lstm: {', '.join(unused)}.")
    return model.model_dump(exclude=None if model.use_lstm else _LSTM_KEYS)


def make_model(
    config: LearningConfig, observed: Space[Any], action_space: Space[Any], extra_inputs: int = 0
) -> nn.Module:
    is_filtered = config.observation_filter == "MeanStdFilter"
    normalizer = ObservationNormalizer(observed) if is_filtered else None
    if not extra_inputs:
        model = _build(config, observed, action_space)
        model = nn.Sequential(normalizer, model) if normalizer else model
        load_encoder(model, config)
        return model
    if isinstance(observed, Box) and len(observed.shape) == 1:
        wider = Box(-np.inf, np.inf, (observed.shape[0] + extra_inputs,))
        return Joined(normalizer or nn.Identity(), _build(config, wider, action_space))
    head = nn.Sequential(nn.LazyLinear(_JOINT_WIDTH), nn.ReLU())
    return Joined(make_model(config, observed, action_space), head)


class Joined(nn.Module):
    """Extra inputs join a vector before the model, and any other observation after it."""

    def __init__(self, before: nn.Module, after: nn.Module) -> None:
        super().__init__()
        self.before, self.after = before, after

    def forward(self, inputs: tuple[Any, torch.Tensor]) -> Any:
        return self.after(torch.cat([self.before(inputs[0]), inputs[1]], -1))


def _build(
    config: LearningConfig, observation_space: Space[Any], action_space: Space[Any]
) -> nn.Module:
    plugin = registry.require("models", config.model["custom_model"] or "default")
    options = plugin.options.model_validate(config.model["custom_model_config"])

    def build(space: Space[Any]) -> nn.Module:
        if hasattr(plugin.factory, "with_heads"):
            model = plugin.factory.with_heads(space, action_space, options)
        else:
            model = plugin.factory(space, options)
        if is_keras(model):
            model = KerasEncoder(model, to_tensors(examples(space, 2)))
        if not isinstance(model, nn.Module):
            raise InputError(f"'{plugin.name}' should be a torch.nn.Module, not {type(model)}.")
        return model

    # A subclass inherits neither mark, since it may read another kind of observation.
    marks = vars(plugin.factory) if config.model["detect_images"] else {}
    with located(_KEY):
        if "detecting_images" in marks:
            model: nn.Module = marks["detecting_images"](observation_space, options)
        elif "is_image_model" in marks and any(
            map(is_convolvable, leaves(space_tree(observation_space)))
        ):
            model = encoder_per_image(observation_space, build, _mlp)
        else:
            return build(observation_space)
    for layer in model.modules():
        if isinstance(layer, ChannelsLast) and config.observation_filter == "MeanStdFilter":
            layer.divides = False  # The filter has scaled the pixels.
    return model


def _mlp(space: Space[Any]) -> nn.Module:
    plugin = registry.require("models", "mlp")
    model: nn.Module = plugin.factory(space, plugin.options())
    return model
