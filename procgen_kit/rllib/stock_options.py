"""`run: rllib/<Name>`: the options of RLlib's own algorithms, validated as strictly as ours."""

import dataclasses
import inspect
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PositiveInt, create_model, model_validator
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.utils import replay_buffers
from ray.rllib.utils.from_config import NotProvided
from ray.rllib.utils.replay_buffers.base import ReplayBufferInterface

from procgen_kit.compat import keys
from procgen_kit.compat.translate import check_rule
from procgen_kit.errors import InputError, describe, located, notify, suggest
from procgen_kit.learning.config import LearningConfig, SamplingConfig
from procgen_kit.options import Fixed
from procgen_kit.plugins.named_modules import import_named_module

SECTIONS = (
    *("resources", "framework", "environment", "env_runners", "learners", "training"),
    *("offline_data", "reporting", "debugging", "fault_tolerance"),
)
"""The methods of AlgorithmConfig whose arguments a file may set. Evaluation is the kit's own."""

_NOT_FOR_FILES = {
    # The kit's adapter for envs needs these as it sets them.
    *("env", "observation_space", "action_space", "gym_env_vectorize_mode", "env_runner_cls"),
    *("create_local_env_runner", "action_mask_key"),
    # RLlib still accepts these, but only its old stack reads them.
    *("sample_collector", "update_worker_filter_stats", "use_worker_filter_stats"),
    *("enable_tf1_exec_eagerly", "sampler_perf_stats_ema_coef", "fake_sampler"),
}
_OURS_ALONE = (
    *("adam_epsilon", "micro_batch_size", "normalize_rewards", "normalize_rewards_gamma"),
    *("lr_on_plateau", "weight_decay", "muon", "curiosity", "encoder_from", "policy_from"),
    *("mixed_precision", "torch_compile", "cuda_graphs", "overlap_inference", "lr_final_factor"),
    "revisit_limit",
)
_FIXED_IN_RLLIB = (
    *("hiddens", "dueling", "noisy", "num_atoms", "v_min", "v_max", "twin_q", "model_size"),
    *("q_model_config", "policy_model_config"),
)
"""RLlib's keys that shape its networks. Their fields are generated, and get the mark from here."""
_KEEP_OUR_DEFAULT = {"model", "env_config", "evaluation_config", "num_cpus_per_learner", "seed"}


class StockConfig(LearningConfig):
    validates_all_values: ClassVar[bool] = False
    supports_pbt: ClassVar[bool] = False

    @classmethod
    def built_in_model_keys(cls, model: dict[str, Any]) -> tuple[str, ...]:
        if model.get("custom_model"):
            return ()
        return tuple(field.name for field in dataclasses.fields(DefaultModelConfig))

    @classmethod
    def check_old_keys(cls, config: dict[str, Any], is_old: bool) -> None:
        for key in keys.IGNORED_BY_RLLIB if "vtrace_clip_rho_threshold" in cls.model_fields else ():
            if config.get(key) is not None:
                check_rule((keys.CONFIG | keys.IMPALA)[key], config[key], f"config.{key}")
        if is_old and "vf_clip_param" in config and "vf_clip_param" in cls.model_fields:
            notify(
                "Today's RLlib clamps the squared error with vf_clip_param."
                " `run: PPO` keeps the old meaning."
            )

    @property
    def reads_ray_data(self) -> bool:
        return getattr(self, "input_", None) not in (None, "sampler")

    @model_validator(mode="after")
    def _refuse_mps(self) -> Self:
        if self.device == "mps":
            raise ValueError("device: mps is not for RLlib's own algorithms")
        return self

    @model_validator(mode="after")
    def _check_class_paths(self) -> Self:
        for key in ("replay_buffer_config", "exploration_config"):
            _check_types(getattr(self, key, None), f"config.{key}")
        return self

    @property
    def whole_batch_size(self) -> int:
        return self.train_batch_size

    def round_length(self, envs: int) -> int:
        return -(-(self.train_batch_size or 0) // envs)


def _check_types(section: Any, place: str) -> None:
    """Refuse a `type` that is not a replay buffer. RLlib imports and calls whatever it names."""
    for key, value in section.items() if isinstance(section, dict) else ():
        _check_types(value, f"{place}.{key}")
        if key != "type":
            continue
        path, _, name = str(value).rpartition(".")
        with located(f"{place}.type"):
            try:
                module = import_named_module(path, "ReplayBuffer") if path else replay_buffers
            except ImportError as error:
                raise InputError(f"'{value}' fails to load: {describe(error)}") from None
            found = getattr(module, name, None)
            if not (isinstance(found, type) and issubclass(found, ReplayBufferInterface)):
                known = [each for each in vars(replay_buffers) if each.endswith("Buffer")]
                raise InputError(f"'{value}' is not a replay buffer.{suggest(name, known)}")


def arguments_of(config: AlgorithmConfig, section: str) -> set[str]:
    """Dead options remain as arguments too, but with another default than NotProvided."""
    methods = (vars(each).get(section) for each in type(config).__mro__)
    parameters = (p for m in methods if m for p in inspect.signature(m).parameters.values())
    return {parameter.name for parameter in parameters if parameter.default is NotProvided}


def stock_config_class(name: str, defaults: AlgorithmConfig) -> type[StockConfig]:
    """Return the options of the algorithm whose default config is `defaults`."""
    live = set().union(*(arguments_of(defaults, section) for section in SECTIONS))
    live -= _NOT_FOR_FILES | (keys.CONFIG.keys() - keys.KNOWN_TO_RLLIB)

    fields: dict[str, Any] = {key: (ClassVar[None], None) for key in _OURS_ALONE if key not in live}
    for key in sorted(live - _KEEP_OUR_DEFAULT):
        default = vars(defaults).get(key)
        if key == "train_batch_size":  # Some algorithms have none.
            fields[key] = (PositiveInt | None, default)
        elif key in SamplingConfig.model_fields or key in ("num_learners", "observation_filter"):
            ours = LearningConfig.model_fields[key]
            fields[key] = (ours.rebuild_annotation(), ours.default if default is None else default)
        elif key.isidentifier() and not key.startswith("_"):
            kind = _kind_of(key, default)
            kind = Annotated[kind, Fixed()] if key in _FIXED_IN_RLLIB else kind
            fields[key] = (kind, Field(None, alias=key.removesuffix("_")))
    return create_model(f"{name}Options", __base__=StockConfig, **fields)


def _kind_of(key: str, default: Any) -> Any:
    """RLlib checks few types, so the default's stands in. None leaves RLlib's default in place."""
    if key in LearningConfig.model_fields:
        return LearningConfig.model_fields[key].rebuild_annotation() | None
    if isinstance(default, bool):
        return bool | None
    if isinstance(default, int | float):
        return int | float | list[Any] | None
    return Any
