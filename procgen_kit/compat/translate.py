"""Rewriting one experiment in today's keys, by the table in keys.py."""

from collections.abc import Collection, Mapping
from typing import Any

from procgen_kit.compat import keys
from procgen_kit.compat.env_ids import successor
from procgen_kit.compat.keys import Only, Renamed, Rule
from procgen_kit.compat.off_policy import convert_off_policy
from procgen_kit.errors import InputError, located, notify, suggest
from procgen_kit.experiment.trial import ROLLOUT_KEYS, find_algorithm
from procgen_kit.experiment.variants import Path, flattened, merged
from procgen_kit.learning.config import LearningConfig, SamplingConfig
from procgen_kit.options import Options, as_mapping, is_open, option_names
from procgen_kit.plugins import registry
from procgen_kit.plugins.env_lookup import find_env
from procgen_kit.replay.config import OffPolicyConfig

_ONLY_IN_OLD_FILES = {
    "num_workers",
    "num_envs_per_worker",
    "sgd_minibatch_size",
    "num_sgd_iter",
    "use_pytorch",
}


_MERGED_WITH_THEIR_SYNONYM = {
    "lr_schedule",
    "entropy_coeff_schedule",
    "use_kl_loss",
    "model_config",
}


def is_from_2020(experiment: Mapping[str, Any]) -> bool:
    config = experiment.get("config")
    return isinstance(config, dict) and bool(_ONLY_IN_OLD_FILES & config.keys())


def translate(experiment: Mapping[str, Any], is_old: bool) -> dict[str, Any]:
    """Today's keys pass unchanged, and unknown ones too, for validation to refuse."""
    translation = _Translation(is_old)
    values = translation.experiment(experiment)
    translation.report()
    return values


def translate_rollout_config(changes: Mapping[str, Any], env: str) -> dict[str, Any]:
    translation = _Translation(is_old=False)
    values = translation.for_rollout(changes, find_env(env).options, "")
    translation.report()
    return values


def without_synonyms(experiment: dict[str, Any], path: Path) -> dict[str, Any]:
    """Before `--set` writes at `path`, remove the file's other spellings of that key."""
    if (
        len(path) != 2
        or path[0] not in keys.SECTIONS
        or not isinstance(experiment.get(str(path[0])), dict)
    ):
        return experiment
    if path[1] in _MERGED_WITH_THEIR_SYNONYM:
        return experiment
    section, rules = str(path[0]), keys.SECTIONS[str(path[0])]

    def meaning(key: str) -> str:
        return rule.to if isinstance(rule := rules.get(key), Renamed) else key

    target, values = meaning(str(path[1])), experiment[section]
    values = flattened(values, "/") if section == "stop" else values
    return experiment | {
        section: {k: v for k, v in values.items() if k == path[1] or meaning(k) != target}
    }


class _Translation:
    def __init__(self, is_old: bool) -> None:
        self._is_old = is_old
        self._inert: dict[str, None] = {}

    def report(self) -> None:
        if self._inert:
            notify(
                f"These keys have no effect here: {', '.join(self._inert)}. See docs/old-keys.md."
            )

    def experiment(self, given: Mapping[str, Any]) -> dict[str, Any]:
        values = self._section(given, keys.EXPERIMENT, (), "")
        config = as_mapping(values.get("config"), "config")
        if "env" in config and values.setdefault("env", config["env"]) == config["env"]:
            del config["env"]
        stop = flattened(as_mapping(values.get("stop"), "stop"), "/")
        values["stop"] = self._section(stop, keys.STOP, (), "stop.")
        if not isinstance(values.get("run"), str) or not isinstance(values.get("env"), str):
            return values
        with located("run"):
            config_class = find_algorithm(values["run"]).config_class
        with located("env"):
            values["env"], is_atari = successor(values["env"])
            env_options = find_env(values["env"]).options
        values["config"] = self._config(config, config_class, env_options)
        if (
            is_atari
            and issubclass(config_class, LearningConfig)
            and config.get("clip_rewards") is None
        ):
            values["config"]["clip_rewards"] = True
        return values

    def for_rollout(self, given: Any, env_options: type[Options], place: str) -> dict[str, Any]:
        values = as_mapping(given, place.rstrip(".") or "--config")
        for key in [key for key in values if key not in ROLLOUT_KEYS]:
            rule = keys.CONFIG.get(key)
            if key.startswith("num_") and (rule or key in SamplingConfig.model_fields):
                self._drop(values, key, place)  # Rollout chooses its own processes and envs.
            elif rule and not isinstance(rule, Renamed):
                self._section({key: values.pop(key)}, keys.CONFIG, (), place)
        return self._with_env_config(values, env_options, place)

    def _config(
        self, config: dict[str, Any], config_class: type[SamplingConfig], env_options: type[Options]
    ) -> dict[str, Any]:
        accepted, is_old = option_names(config_class), self._is_old
        model = as_mapping(config.pop("model", None), "config.model")
        model |= as_mapping(config.pop("model_config", None), "config.model_config")
        if (preprocessor := model.pop("custom_preprocessor", None)) is not None:
            config["preprocessor"] = preprocessor
        if "vf_share_layers" in config and model.get("custom_model"):
            self._drop(config, "vf_share_layers", "config.")
        elif "vf_share_layers" in config:
            model["vf_share_layers"] = config.pop("vf_share_layers")
        _convert_values(config, accepted)
        if issubclass(config_class, OffPolicyConfig):
            convert_off_policy(config, model, accepted, self._drop)
        config = self._section(config, keys.CONFIG, accepted, "config.")

        if issubclass(config_class, LearningConfig):
            config["model"] = self._model(model, config_class, is_old)
        else:  # It learns nothing, so a learner's keys cannot matter.
            self._inert.update(dict.fromkeys(["model"] * bool(model)))
            for key in [key for key in config if key not in accepted]:
                if key in option_names(find_algorithm("PPO").config_class):
                    self._drop(config, key, "config.")
        if "evaluation_config" in config:
            place = "config.evaluation_config."
            config["evaluation_config"] = self.for_rollout(
                config["evaluation_config"], env_options, place
            )
        if is_old and config_class.is_stock and "vf_clip_param" in config:
            notify(
                "Today's RLlib clamps the squared error with vf_clip_param."
                " `run: PPO` keeps the old meaning."
            )
        return self._with_env_config(config, env_options, "config.")

    def _model(
        self, model: dict[str, Any], config_class: type[LearningConfig], is_old: bool
    ) -> dict[str, Any]:
        place, name = "config.model.", model.get("custom_model")
        own = merged(
            as_mapping(model.pop("custom_options", None), f"{place}custom_options"),
            as_mapping(model.pop("custom_model_config", None), f"{place}custom_model_config"),
        )
        if config_class.is_stock and not name:
            accepted: Collection[str] = config_class.stock_model_keys
            return self._section(model, keys.MODEL, accepted, place) | (
                {"custom_model_config": own} if own else {}
            )
        if not isinstance(name, str | None):
            return model
        with located(f"{place}custom_model"):
            options = registry.require("models", name or "default").options
        accepted = option_names(options)
        if model.get("use_lstm") or "use_recurrent_policy" in config_class.model_fields:
            accepted = [*accepted, "lstm_cell_size", "max_seq_len"]
        elif "use_lstm" in model:
            del model["use_lstm"]
        if is_open(options):  # An old model reads these from its model_config.
            own |= {
                key: model.pop(key)
                for key in list(model)
                if isinstance(keys.MODEL.get(key), keys.Inert) and key not in accepted
            }
        elif is_old:  # Ray 0.8 let a model ignore its options. A near miss is still a typo.
            for key in [
                k for k in own if k not in accepted and not suggest(k, accepted, list_up_to=0)
            ]:
                self._drop(own, key, f"{place}custom_model_config.")
            if name and "vf_share_layers" in model:
                self._drop(model, "vf_share_layers", place)
        return self._section(model, keys.MODEL, accepted, place) | {"custom_model_config": own}

    def _with_env_config(
        self, config: dict[str, Any], options: type[Options], place: str
    ) -> dict[str, Any]:
        if "env_config" not in config or is_open(options):
            return config
        given = as_mapping(config["env_config"], f"{place}env_config")
        place += "env_config."
        return config | {
            "env_config": self._section(given, keys.ENV_CONFIG, option_names(options), place)
        }

    def _section(
        self,
        given: Mapping[str, Any],
        rules: Mapping[str, Rule],
        accepted: Collection[str],
        place: str,
    ) -> dict[str, Any]:
        values: dict[str, Any] = {}
        spelled: dict[str, str] = {}
        for key, value in given.items():
            rule, name = None if key in accepted else rules.get(key), key
            if isinstance(rule, Only) and value not in rule.values:
                raise InputError(f"{place}{key}: {value!r:.60} is not supported. {rule.instead}")
            if isinstance(rule, Renamed):
                name = rule.to
            elif rule:
                self._inert[(place + key).removeprefix("config.")] = None
                continue
            if name in values and values[name] != value:
                raise InputError(
                    f"{place}{key}: means the same as {spelled[name]}, but differs. Keep one."
                )
            values[name], spelled[name] = value, key
        return values

    def _drop(self, values: dict[str, Any], key: str, place: str) -> None:
        del values[key]
        self._inert[(place + key).removeprefix("config.")] = None


def _convert_values(config: dict[str, Any], accepted: Collection[str]) -> None:
    """The renamings that change more than the name."""
    for key in ("lr", "entropy_coeff"):
        if (schedule := config.pop(f"{key}_schedule", None)) is not None:
            config[key] = schedule
    if config.get("sample_batch_size", 0) in (-1, None):  # Ray 0.8's mark for "not set".
        del config["sample_batch_size"]
    gpus = config.get("num_gpus")
    if isinstance(gpus, int | float) and 1 < gpus < 1000:
        config.update(num_gpus=1, num_learners=round(gpus))
    elif gpus == 0 and config.keys() & {"num_gpus_per_learner", "num_gpus_per_learner_worker"}:
        del config["num_gpus"]
    if "use_kl_loss" not in accepted and config.pop("use_kl_loss", True) is False:
        config["kl_coeff"] = 0
    size, learners = config.get("train_batch_size_per_learner"), config.get("num_learners")
    if (
        "train_batch_size_per_learner" not in accepted
        and isinstance(size, int)
        and isinstance(learners, int)
    ):
        config["train_batch_size_per_learner"] = size * max(1, learners)
