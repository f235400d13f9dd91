"""Letting plug-ins written for Ray 0.8 load and register as they did."""

import functools
import logging
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

_USES_RAY = re.compile(rb"^\s*(from|import)\s+ray\b", re.MULTILINE)
_PORTS = {
    b"build_trainer": "build_trainer is gone from Ray. See docs/migration.md#port-a-trainer.",
    b"TFModelV2": "See docs/migration.md#tensorflow-models for what a TFModelV2 needs.",
    b"procgen.env": "Delete this file of the 2020 kit: the kit's own takes its place.",
    b"ray.rllib.agents": "Ray 0.8's agents are gone. See docs/migration.md#port-a-trainer.",
    b"ray.rllib.contrib": "Ray 0.8's agents are gone. See docs/migration.md#port-a-trainer.",
}


def prepare_for(file: Path) -> None:
    """Call this before importing a plug-in file. It costs nothing unless the file is an old one."""
    source = file.read_bytes()
    if re.search(rb"\bgym\b", source) or _USES_RAY.search(source):
        from procgen_kit.environments.old_gym import provide_gym

        provide_gym()
    if _USES_RAY.search(source):
        _redirect_ray()


def advice_for(file: Path) -> str:
    """Return advice on the old API that a file uses, to add to the error if it fails to load."""
    source = file.read_bytes()
    return next((f"\n{advice}" for name, advice in _PORTS.items() if name in source), "")


@functools.cache
def _redirect_ray() -> None:
    # Otherwise RLlib imports TensorFlow wherever it is installed, and turns off eager execution.
    os.environ["RLLIB_TEST_NO_TF_IMPORT"] = "1"
    logging.getLogger("ray.rllib.utils.framework").disabled = True
    import ray.rllib.evaluation
    import ray.tune.registry
    from ray.rllib.models import ModelCatalog

    from procgen_kit.plugins import old_classes
    from procgen_kit.plugins.old_tensorflow import redirect_tensorflow

    redirect_tensorflow()
    ModelCatalog.register_custom_model = staticmethod(_register_model)
    ray.tune.register_env = ray.tune.registry.register_env = _register_env
    ray.rllib.evaluation.MultiAgentEpisode = old_classes.OldEpisode
    agents, callbacks = ModuleType("ray.rllib.agents"), ModuleType("ray.rllib.agents.callbacks")
    vars(agents).update(__path__=[], callbacks=callbacks)
    vars(callbacks).update(DefaultCallbacks=old_classes.DefaultCallbacks)
    sys.modules.update({agents.__name__: agents, callbacks.__name__: callbacks})


def _register_model(name: str, model_class: Any) -> None:
    from ray.rllib.models.tf.tf_modelv2 import TFModelV2
    from torch import nn

    from procgen_kit.options import AnyOptions
    from procgen_kit.plugins.old_classes import OldModelFactory
    from procgen_kit.plugins.registration import register

    if not issubclass(model_class, nn.Module | TFModelV2):
        raise TypeError(f"'{name}' is neither a torch.nn.Module nor a TFModelV2")
    register("models", name, OldModelFactory(model_class), AnyOptions, model_class)


def _register_env(name: str, creator: Any) -> None:
    import gymnasium
    from ray.rllib.env.env_context import EnvContext

    from procgen_kit.environments.old_gym import FromOldGym
    from procgen_kit.environments.python_envs import PythonEnvs, current_slot
    from procgen_kit.options import AnyOptions
    from procgen_kit.plugins.registration import register

    def make_one(options: AnyOptions) -> gymnasium.Env[Any, Any]:
        slot = current_slot.get()
        env = creator(EnvContext(options.model_dump(), 0, slot.row if slot else 0))
        return env if isinstance(env, gymnasium.Env) else FromOldGym(env)

    def make(options: AnyOptions, seeds: Sequence[int]) -> PythonEnvs:
        return PythonEnvs(lambda: make_one(options), seeds)

    register("envs", name, make, AnyOptions, creator)
