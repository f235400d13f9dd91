"""A trial as the AlgorithmConfig of one of RLlib's own algorithms."""

import dataclasses
import functools
import importlib
from contextlib import closing
from typing import Any

from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.base import ENCODER_OUT, Encoder
from ray.rllib.core.models.configs import ModelConfig
from ray.rllib.core.models.torch.base import TorchModel
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from procgen_kit.errors import InputError, suggest
from procgen_kit.experiment.variants import merged
from procgen_kit.rllib.config import ray_amount
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.stock_data import SafePreLearner
from procgen_kit.rllib.stock_env import StockEnv
from procgen_kit.rllib.stock_options import SECTIONS, arguments_of
from procgen_kit.seeding import derive_seed

_CATALOGS = {"PPO": "PPO", "APPO": "PPO", "IMPALA": "PPO", "MARWIL": "PPO", "DQN": "DQN"}
_HANDLED_BY_THE_KIT = {"model", "env_config", "seed", "observation_filter"}


def stock_config(job: Job, timesteps: int = 0, updates_filter: bool = True) -> Any:
    """Return the config that starts after `timesteps`. Rollout freezes the observation filter."""
    trial = job.trial()
    rllib_class = trial.algorithm.rllib_class  # type: ignore[attr-defined]
    config = rllib_class.get_default_config().debugging(log_sys_usage=False, log_level="ERROR")
    values = trial.to_dict()["config"]
    values |= {
        key: ray_amount(value) for key, value in values.items() if key.startswith("num_cpus_")
    }
    if not values["num_learners"]:
        values["num_cpus_per_learner"] = 0
    for section in SECTIONS:
        names = arguments_of(config, section) - _HANDLED_BY_THE_KIT
        given = {name: values.get(name.removesuffix("_")) for name in names}
        given = {
            n: _over_default(n, vars(config).get(n), v) for n, v in given.items() if v is not None
        }
        getattr(config, section)(**given)

    with closing(StockEnv(job, 1)) as env:
        observations, actions = env.single_observation_space, env.single_action_space
    if config.is_offline:
        config.environment(observation_space=observations, action_space=actions)
        config.offline_data(prelearner_class=config.prelearner_class or SafePreLearner)
    else:
        config.environment(
            lambda context: StockEnv(job, context["num_envs"]), disable_env_checking=True
        )
    config.env_runners(gym_env_vectorize_mode="vector_entry_point")
    config.debugging(seed=derive_seed(trial.config.seed or 0, "rllib", timesteps) // 2)
    _set_connectors(config, values, bool(observations.shape), updates_filter)
    _set_model(config, job, values, rllib_class.__name__)
    config.algo_class = rllib_class
    return config


def _over_default(name: str, default: Any, value: Any) -> Any:
    """A section such as replay_buffer_config changes only the keys that it names."""
    if not (isinstance(default, dict) and default and isinstance(value, dict)):
        return value
    if value.get("type", default.get("type")) != default.get("type"):
        return value
    for key in value:
        if key not in default and (hint := suggest(key, default, list_up_to=0)):
            raise InputError(f"config.{name}.{key}: unknown key.{hint}")
    return merged(default, value)


def _set_connectors(config: Any, values: dict[str, Any], is_array: bool, updates: bool) -> None:
    is_ours = values["model"].get("custom_model")
    steps: list[Any] = [] if is_array or is_ours else [FlattenObservations]
    if values["observation_filter"] == "MeanStdFilter":
        steps.append(functools.partial(MeanStdFilter, update_stats=updates))
    if steps:
        config.env_runners(env_to_module_connector=lambda *_, **__: [step() for step in steps])


def _set_model(config: Any, job: Job, values: dict[str, Any], name: str) -> None:
    model = dict(values["model"])
    is_ours = bool(model.pop("custom_model", None))
    model.pop("custom_model_config", None)
    if is_ours:
        if name not in _CATALOGS:
            raise InputError(
                f"config.model: RLlib's {name} takes no custom_model. {', '.join(_CATALOGS)} do."
            )
        model = {"vf_share_layers": model["vf_share_layers"] is not False}
        spec = dataclasses.replace(
            config.get_default_rl_module_spec(), catalog_class=_catalog(job, _CATALOGS[name])
        )
        config.rl_module(rl_module_spec=spec)
    if model.get("use_lstm"):
        model.setdefault("max_seq_len", DefaultModelConfig.max_seq_len)
    if model:
        config.rl_module(model_config=model)


def _catalog(job: Job, family: str) -> type:
    module = importlib.import_module(
        f"ray.rllib.algorithms.{family.lower()}.{family.lower()}_catalog"
    )

    def encoder_config(
        cls: Any, /, observation_space: Any, action_space: Any = None, **_: Any
    ) -> Any:
        return _EncoderConfig(job=job, spaces=(observation_space, action_space))

    base = getattr(module, f"{family}Catalog")
    return type("KitCatalog", (base,), {"_get_encoder_config": classmethod(encoder_config)})


@dataclasses.dataclass
class _EncoderConfig(ModelConfig):
    job: Any = None
    spaces: Any = None

    def make(self) -> tuple[Any, int]:
        trial = self.job.trial().with_config(observation_filter="NoFilter")  # RLlib filters.
        model, width = trial.task(*self.spaces).make_encoder()
        if getattr(model, "has_heads", False):
            raise InputError(
                "config.model: a TorchModelV2 runs only with the kit's own algorithms."
            )
        return model.train(), width

    @property
    def output_dims(self) -> tuple[int]:
        return (self.make()[1],)

    def build(self, framework: str) -> "_Encoder":
        return _Encoder(self)


class _Encoder(TorchModel, Encoder):
    def __init__(self, config: _EncoderConfig) -> None:
        super().__init__(config)
        self.model = config.make()[0]

    def _forward(self, inputs: Any, **kwargs: Any) -> dict[str, Any]:
        return {ENCODER_OUT: self.model(inputs[Columns.OBS])}
