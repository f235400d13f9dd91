"""`encoder_from` and `policy_from`: starting from the weights of another run."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.checkpoints.search import find_checkpoint
from procgen_kit.errors import InputError, located, notify
from procgen_kit.learning.config import LearningConfig, SamplingConfig


def pinned_sources(config: SamplingConfig) -> dict[str, str]:
    """The checkpoints that are the newest now, so that every process starts from the same."""
    pinned = {}
    for key in ("encoder_from", "policy_from"):
        if path := getattr(config, key, None):
            with located(f"config.{key}"):
                pinned[key] = str(find_checkpoint(Path(path), notify).folder)
    return pinned


def load_encoder(model: nn.Module, config: LearningConfig) -> None:
    """Policies keep their model under different names, so it is found by the names inside it."""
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
                return
        raise InputError(f"{source.folder} has no model with these layers. {_model_of(source)}")


def load_policy(policy: nn.Module, config: LearningConfig) -> None:
    if config.policy_from:
        with located("config.policy_from"):
            source = _source(config.policy_from, config)
            _load(policy, source.weights(), source)


def _source(path: str, config: LearningConfig) -> Checkpoint:
    source = find_checkpoint(Path(path), notify)
    theirs = source.description.experiment["config"]
    if (kind := theirs.get("observation_filter", "NoFilter")) != config.observation_filter:
        raise InputError(f"{source.folder} was trained with `observation_filter: {kind}`. Keep it.")
    keys = "custom_model", "custom_model_config"
    if any(theirs.get("model", {}).get(key) != config.model[key] for key in keys):
        notify(f"The model's options differ from those of {source.folder}. {_model_of(source)}")
    return source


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
