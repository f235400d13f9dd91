"""`encoder_from` and `policy_from`: starting from the weights of another run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python
from torch import Tensor, nn

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.checkpoints.search import find_checkpoint
from procgen_kit.errors import InputError, located, notify
from procgen_kit.layout import PRETRAINED
from procgen_kit.learning.config import LearningConfig, SamplingConfig
from procgen_kit.options import added_options
from procgen_kit.plugins import registry


def pinned_sources(config: SamplingConfig) -> dict[str, str]:
    """Resolve both keys to their newest checkpoints, so that every process loads the same ones."""
    pinned = {}
    for key in ("encoder_from", "policy_from"):
        if path := getattr(config, key, None):
            with located(f"config.{key}"):
                folder = find_checkpoint(Path(path), notify).folder
                pinned[key] = path if path.startswith(PRETRAINED) else str(folder)
    return pinned


def load_encoder(model: nn.Module, config: LearningConfig) -> None:
    """Load the weights of `encoder_from`'s model, which is found by its parameters' names."""
    if not config.encoder_from:
        return
    with located("config.encoder_from"):
        source = _source(config.encoder_from, config)
        weights, own = source.weights(), model.state_dict().keys()
        places = {key.removesuffix(name) for name in list(own)[:1] for key in weights}
        # The shortest is the actor's, where a critic has a copy too.
        for place in sorted((p for p in places if p.endswith(".")), key=lambda p: (len(p), p)):
            inside = {k.removeprefix(place): v for k, v in weights.items() if k.startswith(place)}
            if inside.keys() == own:
                _load(model, inside, source)
                _check_model_options(source, config)
                return
        raise InputError(f"{source.folder} has no model with these layers. {_model_of(source)}")


def load_policy(policy: nn.Module, config: LearningConfig) -> None:
    """Load the weights of `policy_from`, if it is set."""
    if config.policy_from:
        with located("config.policy_from"):
            source = _source(config.policy_from, config)
            _load(policy, source.weights(), source)
            _check_model_options(source, config)


def _source(path: str, config: LearningConfig) -> Checkpoint:
    source = find_checkpoint(Path(path), notify)
    theirs = source.description.experiment["config"]
    if (kind := theirs.get("observation_filter", "NoFilter")) != config.observation_filter:
        raise InputError(f"{source.folder} was trained with `observation_filter: {kind}`. Keep it.")
    return source


def _check_model_options(source: Checkpoint, config: LearningConfig) -> None:
    was = _model_options(source.description.experiment["config"].get("model") or {})
    now = _model_options(config.model)
    changed = sorted(key for key in was.keys() & now.keys() if was[key] != now[key])
    for key in changed:
        if key.endswith("activation"):  # The weights fit, but compute something else.
            raise InputError(f"{source.folder} was trained with `{key}: {was[key]}`. Keep it.")
    if changed:
        notify(f"The model's options differ from those of {source.folder}. {_model_of(source)}")


def _model_options(model: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model section's name and options, with the defaults that it left out."""
    name, values = model.get("custom_model") or "default", model.get("custom_model_config") or {}
    if plugin := registry.find("models", name):
        defaults = dict(plugin.options.model_construct()) | added_options(plugin.options)
        values = to_jsonable_python(defaults, serialize_unknown=True) | values
    return {**values, "custom_model": name}


def _load(module: nn.Module, weights: Mapping[str, Tensor], source: Checkpoint) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"the weights of {source.folder} do not fit this model and env. {_model_of(source)}"
            f" {' '.join(str(error).split()):.400}"
        ) from None


def _model_of(source: Checkpoint) -> str:
    experiment = source.description.experiment
    model = experiment["config"].get("model")
    return f"It is {experiment['run']} on {experiment['env']}, with the model {model}."
