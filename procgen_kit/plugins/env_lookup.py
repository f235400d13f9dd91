"""What `env` may name: a plug-in, else an EnvPool task, a Gymnasium id or a PettingZoo module."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator
from pydantic import PositiveInt, create_model, model_serializer

from procgen_kit.environments.pools import EnvPoolEnvs, import_envpool, task_spec
from procgen_kit.environments.python_envs import PythonEnvs
from procgen_kit.errors import InputError, describe
from procgen_kit.options import AnyOptions, Options
from procgen_kit.plugins import registry
from procgen_kit.plugins.named_modules import import_named_module
from procgen_kit.plugins.registration import Plugin

_GYMNASIUM_PREFIX, _PETTINGZOO_PREFIX = "gymnasium/", "pettingzoo/"
_ENV_WORDS = "gym|pettingzoo|parallel_env"
_SET_BY_THE_KIT = {
    *("num_envs", "batch_size", "num_threads", "max_num_players", "thread_affinity_offset"),
    *("base_path", "seed", "env_seed", "gym_reset_return_info", "render_mode"),
}


class _AsGiven(Options):
    """A library's options. Its defaults stay its own: only the keys that were given are kept."""

    @model_serializer(mode="wrap")
    def _drop_defaults(self, serialize: Any) -> dict[str, Any]:
        return {k: v for k, v in serialize(self).items() if k in self.model_fields_set}


class _AnyOptions(_AsGiven, AnyOptions):
    model_config = AnyOptions.model_config


def find_env(name: str) -> Plugin:
    """Return the env of this name, importing the module that the name gives, if any."""
    if plugin := registry.find("envs", name):
        return plugin
    tasks = import_envpool(name).list_all_envs()
    try:
        if name in tasks:
            return _envpool_task(name)
        if name.startswith(_PETTINGZOO_PREFIX):
            return _pettingzoo_env(name)
        module, _, env_id = name.removeprefix(_GYMNASIUM_PREFIX).rpartition(":")
        if module:
            import_named_module(module, _ENV_WORDS)
        if env_id in gymnasium.registry:
            return _gymnasium_env(env_id)
    except (ImportError, ValueError, TypeError, gymnasium.error.Error) as error:
        raise InputError(f"'{name}' fails to load: {describe(error)}") from None
    raise registry.unknown("envs", name, (*tasks, *gymnasium.registry))


@functools.cache  # An Atari spec loads its ROM.
def _envpool_task(task: str) -> Plugin:
    def make(options: Options, seeds: Sequence[int]) -> EnvPoolEnvs:
        return EnvPoolEnvs(task, options.model_dump(), seeds)

    fields: dict[str, Any] = {
        key: (type(value) if isinstance(value, int | float | str) else Any, value)
        for key, value in task_spec(task, {}).config._asdict().items()
        if key not in _SET_BY_THE_KIT
    }
    return Plugin(task, make, create_model("EnvOptions", __base__=_AsGiven, **fields))


def _pettingzoo_env(name: str) -> Plugin:
    module = import_named_module(name.removeprefix(_PETTINGZOO_PREFIX), _ENV_WORDS)
    if not hasattr(module, "parallel_env"):
        raise InputError(f"the module {module.__name__} has no parallel_env.")

    def make(options: Options, seeds: Sequence[int]) -> PythonEnvs:
        return PythonEnvs(lambda: module.parallel_env(**options.model_dump()), seeds)

    return Plugin(name, make, _AnyOptions)


def _gymnasium_env(env_id: str) -> Plugin:
    def make(options: Options, seeds: Sequence[int]) -> PythonEnvs:
        given = options.model_dump()
        return PythonEnvs(lambda: gymnasium.make(env_id, disable_env_checker=True, **given), seeds)

    entry_point: Any = gymnasium.spec(env_id).entry_point
    creator = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    parameters = inspect.signature(creator).parameters.values()
    fields: dict[str, Any] = {
        parameter.name: (Any, None)
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and parameter.name != "render_mode"
    }
    fields["max_episode_steps"] = (PositiveInt | None, None)
    is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    base = _AnyOptions if is_open else _AsGiven
    return Plugin(env_id, make, create_model("EnvOptions", __base__=base, **fields))
