"""Rewriting one experiment in today's keys, by the table in keys.py."""

from collections.abc import Collection, Mapping
from typing import Any

from procgen_kit.compat import keys
from procgen_kit.compat.env_ids import is_atari, successor
from procgen_kit.compat.keys import Condition, Conditional, Inert, Only, Renamed, Rule
from procgen_kit.compat.model_keys import atari_settings, model_conditions, rename_for_rllib
from procgen_kit.compat.off_policy import convert_off_policy
from procgen_kit.errors import InputError, located, notify, suggest
from procgen_kit.experiment.trial import ROLLOUT_KEYS
from procgen_kit.experiment.variants import Path, flattened, merged
from procgen_kit.learning.config import LearningConfig, SamplingConfig
from procgen_kit.options import Options, as_mapping, is_open, option_names
from procgen_kit.plugins import registry
from procgen_kit.plugins.algorithm_lookup import find_algorithm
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
        self._conditions: set[Condition] = set()
        self._atari_settings: dict[str, Any] = {}

    def report(self) -> None:
        if self._inert:
            notify(
                f"These keys have no effect here: {', '.join(self._inert)}. See docs/old-keys.md."
            )

    def experiment(self, given: Mapping[str, Any]) -> dict[str, Any]:
        values = self._section(given, keys.EXPERIMENT, (), "")
        config = as_mapping(values.get("config"), "config")
        if "env" in config and config["env"] in (None, values.setdefault("env", config["env"])):
            del config["env"]
        stop = flattened(as_mapping(values.get("stop"), "stop"), "/")
        values["stop"] = self._section(stop, keys.STOP, (), "stop.")
        if not isinstance(values.get("run"), str) or not isinstance(values.get("env"), str):
            return values
        with located("run"):
            config_class = find_algorithm(values["run"]).config_class
        with located("env"):
            values["env"], implied = successor(values["env"])
            env_options = find_env(values["env"]).options
        if is_atari(values["env"]):
            self._conditions.add(Condition.ATARI)
        model = config.get("model")
        if implied is not None and isinstance(model, dict) and model.get("custom_preprocessor"):
            raise InputError(
                "config.model.custom_preprocessor: used to get Atari's raw frames. Write"
                f" `env: {values['env']}`, and say in env_config what it gets now: img_height,"
                " img_width, gray_scale, stack_num and frame_skip."
            )
        if implied:
            given = as_mapping(config.get("env_config"), "config.env_config")
            config["env_config"] = implied | given
        values["config"] = self._config(config, config_class, env_options)
        if (
            implied is not None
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
        if "vf_share_layers" in config and _ignores_sharing(model.get("custom_model")):
            self._drop(config, "vf_share_layers", "config.")
        elif "vf_share_layers" in config:
            model["vf_share_layers"] = config.pop("vf_share_layers")
        _convert_values(config, accepted)
        if config.get("observation_filter") == "MeanStdFilter":
            self._conditions.add(Condition.FILTERED)
        rules = keys.CONFIG
        if issubclass(config_class, OffPolicyConfig):
            convert_off_policy(config, model, accepted, self._drop)
            rules = rules | keys.OFF_POLICY
            default = config_class.model_fields["replay_buffer_config"].default
            buffer = as_mapping(config.get("replay_buffer_config"), "config.replay_buffer_config")
            if buffer.get("type", getattr(default, "type", None)) == "prioritized":
                self._conditions.add(Condition.PRIORITIZED)
        elif "vtrace_clip_rho_threshold" in accepted:
            rules = rules | keys.IMPALA
        config_class.check_old_keys(config, is_old)
        config = self._section(config, rules, accepted, "config.")

        if issubclass(config_class, LearningConfig):
            has_hiddens = "hiddens" in accepted and config.get("hiddens") != []
            self._conditions |= model_conditions(model, has_hiddens)
            config["model"] = self._model(model, config_class, is_old)
            for key, value in self._atari_settings.items():
                env_config = as_mapping(config.get("env_config"), "config.env_config")
                if env_config.setdefault(key, value) != value:
                    raise InputError(
                        f"config.env_config.{key}: differs from what model.dim or"
                        " model.framestack asks for. Keep one."
                    )
                config["env_config"] = env_config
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
        return self._with_env_config(config, env_options, "config.")

    def _model(
        self, model: dict[str, Any], config_class: type[LearningConfig], is_old: bool
    ) -> dict[str, Any]:
        place, name = "config.model.", model.get("custom_model")
        own = merged(
            as_mapping(model.pop("custom_options", None), f"{place}custom_options"),
            as_mapping(model.pop("custom_model_config", None), f"{place}custom_model_config"),
        )
        accepted: Collection[str] = config_class.built_in_model_keys(model)
        if accepted:
            rename_for_rllib(model)
            self._take_atari_keys(model, accepted)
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
        taken = self._take_atari_keys(model, accepted)
        if is_open(options):  # An old model reads these from its model_config.
            own |= taken
            for key in model.keys() & keys.MODEL.keys() if model.get("use_lstm") else ():
                rule = keys.MODEL[key]  # The LSTM is the kit's, so the model cannot honour these.
                if isinstance(rule, Conditional) and rule.condition is Condition.LSTM:
                    check_rule(rule.rule, model[key], place + key)
            own |= {
                key: model.pop(key)
                for key in list(model)
                if isinstance(keys.MODEL.get(key), Inert | Conditional) and key not in accepted
            }
        elif is_old:  # Ray 0.8 let a model ignore its options. A near miss is still a typo.
            for key in [
                k for k in own if k not in accepted and not suggest(k, accepted, list_up_to=0)
            ]:
                self._drop(own, key, f"{place}custom_model_config.")
            if name and "vf_share_layers" in model:
                self._drop(model, "vf_share_layers", place)
        return self._section(model, keys.MODEL, accepted, place) | {"custom_model_config": own}

    def _take_atari_keys(self, model: dict[str, Any], accepted: Collection[str]) -> dict[str, Any]:
        """On Atari, remove and return the keys of `model` that shape the env's frames."""
        if Condition.ATARI not in self._conditions:
            return {}
        taken: dict[str, Any] = {
            k: model.pop(k) for k in ("dim", "framestack") if k in model and k not in accepted
        }
        self._atari_settings = atari_settings(taken)
        return taken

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
            if isinstance(rule, Conditional) and rule.condition in self._conditions:
                rule = rule.rule
            check_rule(rule, value, place + key)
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


def check_rule(rule: Rule | None, value: Any, place: str) -> None:
    """Raise an InputError if the rule allows only other values."""
    if isinstance(rule, Only) and not rule.allows(value):
        raise InputError(f"{place}: {value!r:.60} is not supported. {rule.instead}")


def _convert_values(config: dict[str, Any], accepted: Collection[str]) -> None:
    """Rewrite, in place, the keys whose values are written differently today."""
    if config.get("evaluation_interval") == 0:
        config["evaluation_interval"] = None
    if config.get("observation_filter") == "ConcurrentMeanStdFilter":
        config["observation_filter"] = "MeanStdFilter"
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


def _ignores_sharing(name: Any) -> bool:
    """Whether this is a custom model, other than a `TFModelV2`, which may read vf_share_layers."""
    with located("config.model.custom_model"):
        plugin = registry.find("models", name) if name and isinstance(name, str) else None
    return bool(name) and not (plugin and getattr(plugin.factory, "is_tensorflow", False))
