"""A trial: one fully validated run, and the env and policy that it describes."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from gymnasium import Space
from torch import nn

from procgen_kit.checkpoints.warm_start import load_policy
from procgen_kit.environments.faults import FaultGuard, Renewing, layers
from procgen_kit.environments.masked_env import (
    OPT_OUT,
    MaskedEnv,
    refuse_turn_based_task,
    with_action_masks,
)
from procgen_kit.environments.python_envs import PythonEnvs, in_subprocesses
from procgen_kit.environments.spaces import AgentSpace, without_nominal_bounds
from procgen_kit.environments.vector_env import VectorEnv
from procgen_kit.errors import InputError, located, suggest
from procgen_kit.experiment.keys import Experiment
from procgen_kit.experiment.model_section import make_model, resolve_model
from procgen_kit.experiment.scheduler import Scheduler, parse_scheduler
from procgen_kit.experiment.search_space import parse_search
from procgen_kit.experiment.stop import BUDGETS, check_best_metric, parse_stop
from procgen_kit.experiment.variants import merged
from procgen_kit.games.options import GameOptions
from procgen_kit.learning.algorithm import Algorithm
from procgen_kit.learning.config import LearningConfig, SamplingConfig
from procgen_kit.learning.policy import Policy, Task
from procgen_kit.options import as_mapping, parse_options
from procgen_kit.plugins.algorithm_lookup import find_algorithm
from procgen_kit.plugins.env_lookup import find_env
from procgen_kit.plugins.preprocessors import Preprocessed
from procgen_kit.seeding import derive_seed

ROLLOUT_KEYS = ("explore", "temperature", "env_config", "horizon", "opponent", "player")


@dataclass(frozen=True)
class Trial:
    name: str
    """The experiment's name."""
    experiment: Experiment
    config: SamplingConfig
    label: str = ""
    """What sets this trial apart from the others of its experiment."""
    notices: tuple[str, ...] = ()

    @property
    def stop(self) -> dict[str, float]:
        return dict(self.experiment.stop)

    @property
    def algorithm(self) -> type[Algorithm[Any, Any]]:
        return find_algorithm(self.experiment.run)

    @property
    def game(self) -> str:
        """The game, or the games joined by `+`. Returns compare only where this is the same."""
        return "+".join(self.games)

    @property
    def games(self) -> list[str]:
        """The games that share the envs. For any env but Procgen's, its one name."""
        names = self.config.env_config.get("env_name", self.experiment.env)
        if type(names) is list and issubclass(find_env(self.experiment.env).options, GameOptions):
            return names
        return [str(names)]

    @property
    def scheduler(self) -> Scheduler | None:
        return parse_scheduler(self.experiment.scheduler)

    @property
    def mutable_values(self) -> dict[str, Any]:
        """The keys of `config` that population-based training changes, as they are now."""
        keys = (self.experiment.scheduler or {}).get("hyperparam_mutations")
        return {key: self.to_dict()["config"][key] for key in keys} if keys else {}

    @property
    def reads_ray_data(self) -> bool:
        """RLlib's offline algorithms do, with tasks that need CPUs beside the trial's."""
        return self.config.reads_ray_data

    def to_dict(self) -> dict[str, Any]:
        """As it would stand under its name in a file. That resolves to this same trial."""
        return self.experiment.model_dump() | {"config": self.config.model_dump(mode="json")}

    def with_config(self, *notices: str, **changes: Any) -> "Trial":
        config = self.config.model_copy(update=changes)
        return replace(self, config=config, notices=(*self.notices, *notices))

    def with_values(self, values: Mapping[str, Any]) -> "Trial":
        """With these keys of `config` as a file spells them, validated."""
        written = self.to_dict()
        changed = resolve_trial(self.name, written | {"config": written["config"] | dict(values)})
        return replace(self, config=changed.config)

    def for_given_weights(self) -> "Trial":
        """For a policy whose weights are about to be replaced, and so needs none to start from."""
        keys = [key for key in ("encoder_from", "policy_from") if getattr(self.config, key, None)]
        return self.with_config(**dict.fromkeys(keys))

    def for_rollout(self, changes: Mapping[str, Any]) -> "Trial":
        """With `evaluation_config`, and then `changes`, applied."""
        config = self.for_given_weights().to_dict()["config"]
        config["explore"] &= self.config.explores_in_rollout
        config = merged(config, self.config.evaluation_config)
        config = merged(config, changes) | {"evaluation_config": {}}
        if (
            "reference_returns" in config
            and str(config["env_config"].get("env_name", self.game)) != self.game
        ):
            config["reference_returns"] = None  # They are another game's.
        return resolve_trial(self.name, self.to_dict() | {"config": config})

    def make_env(self, seeds: list[int]) -> VectorEnv:
        plugin = find_env(self.experiment.env)
        with located("env"), in_subprocesses(self.config.env_subprocesses):
            env = plugin.factory(plugin.options.model_validate(self.config.env_config), seeds)
            if not isinstance(env, VectorEnv) or env.num_envs != len(seeds):
                raise InputError(
                    f"'{plugin.name}' should return a VectorEnv with one env per seed."
                    " For one Gymnasium env, use register_env."
                )
            self._check_agents(env)
            if (opened := without_nominal_bounds(env.action_space)) is not env.action_space:
                env.action_space = opened
            refuse_turn_based_task(env)
        if not self.experiment.action_masks:
            return self._preprocessed(env)
        with ExitStack() as on_error:
            on_error.callback(env.close)
            env = with_action_masks(env, self.config.env_timeout_s, self._preprocessed)
            if isinstance(env, MaskedEnv):
                self._check_masks()
            on_error.pop_all()
        return env

    def _check_masks(self) -> None:
        # Recorded play has no masks, so an algorithm that reads it cannot inherit their support.
        is_supported = getattr(self.algorithm, "supports_action_masks", False)
        if not is_supported or hasattr(self.config, "input"):
            raise InputError(
                f"env: '{self.experiment.env}' gives action masks, which {self.experiment.run}"
                f" cannot honour. PPO, DQN and their kin can. {OPT_OUT}"
            )

    def _preprocessed(self, env: VectorEnv) -> VectorEnv:
        if self.config.preprocessor:
            with located("config.preprocessor"):
                return Preprocessed(
                    env, self.config.preprocessor, getattr(self.config, "model", {})
                )
        return env

    def _check_agents(self, env: VectorEnv) -> None:
        config, name, run = self.config, self.experiment.env, self.experiment.run
        has_agents = isinstance(env.observation_space, AgentSpace)
        if has_agents and config.preprocessor:
            raise InputError(f"'{name}' has several agents, so takes no config.preprocessor.")
        if isinstance(config, LearningConfig) and has_agents != config.is_multi_agent:
            env.close()
            raise InputError(
                f"'{name}' has several agents, but {run} is for one. See docs/multi-agent.md."
                if has_agents
                else f"'{name}' has one agent, but {run} needs a PettingZoo parallel env."
            )

    def make_guarded_env(self, seeds: list[int], guard: FaultGuard) -> VectorEnv:
        """One that is renewed after a fault."""

        def renewed(faults: int) -> VectorEnv:
            return self.make_env([derive_seed(seed, "renewed", faults) for seed in seeds])

        env = self.make_env(seeds)
        *_, game = layers(env)
        if isinstance(game, PythonEnvs):
            game.guard, guard.parts = guard, len(seeds)
            return env
        return Renewing(env, renewed, guard)

    def task(self, observation_space: Space[Any], action_space: Space[Any]) -> Task:
        def model(observed: Space[Any], extra_inputs: int) -> nn.Module:
            if not isinstance(self.config, LearningConfig):
                raise InputError("an algorithm that uses a model needs a LearningConfig.")
            return make_model(self.config, observed, action_space, extra_inputs)

        return Task(observation_space, action_space, model)

    def make_policy(self, observation_space: Space[Any], action_space: Space[Any]) -> Policy:
        task = self.task(observation_space, action_space)
        policy: Policy = self.algorithm.make_policy(self.config, task)
        vars(policy)["_task"] = task
        if isinstance(self.config, LearningConfig):
            load_policy(policy, self.config)
        return policy.eval()


def resolve_trial(name: str, values: Mapping[str, Any]) -> Trial:
    """Validate every key and fill in the defaults. Builds no env and no network."""
    experiment = parse_options(Experiment, values, "")
    experiment.stop = parse_stop(experiment.stop)
    if scheduler := parse_scheduler(experiment.scheduler):
        experiment.scheduler = scheduler.model_dump()
    if search := parse_search(experiment.search):
        experiment.search = search.model_dump()
    with located("run"):
        config_class = find_algorithm(experiment.run).config_class
    with located("env"):
        env_options = find_env(experiment.env).options

    given = as_mapping(experiment.config, "config")
    for section in {"env_config", "model", "evaluation_config"} & given.keys():
        given[section] = as_mapping(given[section], f"config.{section}")
    config = parse_options(config_class, given, "config")
    experiment.config = None
    env_config = parse_options(env_options, config.env_config, "config.env_config")
    config.env_config = env_config.model_dump(mode="json")
    if isinstance(config, LearningConfig):
        config.model = resolve_model(config)

    if (metric := experiment.best_checkpoint_metric) is not None:
        check_best_metric(metric, experiment.keep_best_checkpoint, bool(config.evaluation_interval))
    for key in experiment.stop:
        if key.startswith("evaluation/") and not config.evaluation_interval:
            raise InputError(f"stop.{key}: is never reached without config.evaluation_interval.")
    if getattr(config, "lr_final_factor", None) not in (None, 1) and not (
        experiment.stop.keys() & BUDGETS
    ):
        raise InputError(
            f"config.lr_final_factor: needs an end to fall towards: stop.{' or '.join(BUDGETS)}."
        )
    trial = _with_whole_batch(Trial(name, experiment, config))
    if config.evaluation_config:
        check_rollout_keys(config.evaluation_config, "config.evaluation_config")
        with located("config.evaluation_config"):
            trial.for_rollout({})
    return trial


def check_rollout_keys(changes: Mapping[str, Any], place: str) -> None:
    for key in changes:
        if key not in ROLLOUT_KEYS:
            raise InputError(
                f"{place}: '{key}' cannot differ in rollout.{suggest(key, ROLLOUT_KEYS)}"
            )


def _with_whole_batch(trial: Trial) -> Trial:
    config = trial.config
    size = config.whole_batch_size
    if size == config.train_batch_size:
        return trial
    notice = (
        f"train_batch_size {config.train_batch_size:,} is rounded up to {size:,}:"
        f" {config.num_envs:,} envs play {-(-size // config.num_envs):,} steps each."
    )
    return trial.with_config(notice, train_batch_size=size)
