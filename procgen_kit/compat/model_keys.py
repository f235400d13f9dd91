"""The old keys of `model` whose effect depended on the env or on other keys."""

from collections.abc import Mapping
from typing import Any

from procgen_kit.compat.keys import Condition
from procgen_kit.errors import InputError

_BUILT_IN = (None, "default", "mlp", "conv_net")


def model_conditions(model: Mapping[str, Any], has_hiddens: bool) -> set[Condition]:
    """Return the conditions that `model` meets. `has_hiddens` says that a Q head follows it."""
    is_built_in = model.get("custom_model") in _BUILT_IN
    has_head = model.get("post_fcnet_hiddens") or model.get("head_fcnet_hiddens")
    differs = model.get("post_fcnet_activation") != model.get("conv_activation", "relu")
    met = {
        Condition.LSTM: model.get("use_lstm"),
        Condition.MODEL_GIVES_OUTPUTS: is_built_in and not has_hiddens,
        Condition.OTHER_HEAD_ACTIVATION: is_built_in and has_head and differs,
    }
    return {condition for condition, is_met in met.items() if is_met}


def atari_settings(model: Mapping[str, Any]) -> dict[str, Any]:
    """Return the env_config that does what Ray 0.8's Atari wrappers did with these keys."""
    settings: dict[str, Any] = {}
    if "dim" in model:
        if type(dim := model["dim"]) is not int or dim < 1:
            raise InputError(f"config.model.dim: should be a positive integer, not {dim!r:.60}.")
        if dim != 84:
            settings.update(img_height=dim, img_width=dim)
    if not model.get("framestack", True):
        settings["stack_num"] = 1
    return settings


def rename_for_rllib(model: dict[str, Any]) -> None:
    """Rename, in place, the keys that RLlib's own networks have under other names."""
    if model.pop("lstm_use_prev_action_reward", False) and model.get("use_lstm"):
        model.update(lstm_use_prev_action=True, lstm_use_prev_reward=True)
    if "post_fcnet_activation" in model:
        model.setdefault("head_fcnet_activation", model.pop("post_fcnet_activation") or "linear")
