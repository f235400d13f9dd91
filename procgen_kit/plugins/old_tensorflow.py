"""TensorFlow as Ray 0.8 gave it to a model: `tf.compat.v1` with Keras 2, imported on first use."""

import importlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from procgen_kit.errors import InputError
from procgen_kit.plugins.extras import import_extra
from procgen_kit.plugins.keras_models import prefer_tf_keras

_BUILDING_BLOCKS = ("tf_modelv2", "misc", "fcnet", "visionnet")
"""The modules of `ray.rllib.models.tf` that custom models were built from."""


def import_tensorflow() -> Any:
    """Return TensorFlow 2, with Keras 2 as `tf.keras`. The `keras` package is left alone."""
    prefer_tf_keras()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # As Ray did. Failures still raise.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Torch shares the GPU.
    import_extra("tf_keras", "tensorflow")
    tf = import_extra("tensorflow", "tensorflow")
    if not tf.keras.Model.__module__.startswith("tf_keras."):
        raise InputError(
            "a TFModelV2 needs tf.keras to be Keras 2, but this process has already used it as"
            " Keras 3. Set TF_USE_LEGACY_KERAS=1 before TensorFlow is imported."
        )
    tf.get_logger().setLevel("ERROR")  # It warns of each use of `tf.compat.v1`.
    return tf


class _LazyTensorFlow:
    """Stands for `tf.compat.v1` or for `tf`, and imports it when an attribute is read."""

    def __init__(self, is_v1: bool) -> None:
        self._is_v1 = is_v1

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name != "__version__":  # As `inspect` and `pickle` ask.
            raise AttributeError(name)
        tf = import_tensorflow()
        return getattr(tf.compat.v1 if self._is_v1 else tf, name)

    def __iter__(self) -> Iterator[Any]:
        """Serve `tf1, tf, tfv = try_import_tf()`, which later versions of Ray wrote."""
        return iter((_TF1, _TF2, 2))


_TF1, _TF2 = _LazyTensorFlow(is_v1=True), _LazyTensorFlow(is_v1=False)


def redirect_tensorflow() -> None:
    """Give plug-ins Ray 0.8's `try_import_tf`, and its other names for TensorFlow models."""
    import ray.rllib.models.utils as model_utils
    import ray.rllib.utils
    from ray.rllib.utils import framework

    prefer_tf_keras()  # For a file that imports TensorFlow itself.
    rays_own = framework.try_import_tf

    def try_import_tf(error: bool = False) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return rays_own(error) if caller.startswith("ray.") else _TF1

    ray.rllib.utils.try_import_tf = framework.try_import_tf = try_import_tf
    model_utils.try_import_tf = lambda: _TF1
    blocks = {n: importlib.import_module(f"ray.rllib.models.tf.{n}") for n in _BUILDING_BLOCKS}
    for module in blocks.values():
        vars(module).update(tf1=_TF1, tf=_TF2)
    vars(blocks["tf_modelv2"]).update(log_once=lambda _: False)  # register_variables is deprecated.
    for module in (framework, blocks["misc"]):
        vars(module).update(get_activation_fn=model_utils.get_activation_fn)
    old_modules = {
        "fcnet_v2": {"FullyConnectedNetwork": blocks["fcnet"].FullyConnectedNetwork},
        "visionnet_v2": {"VisionNetwork": blocks["visionnet"].VisionNetwork},
        "visionnet_v1": {"_get_filter_config": model_utils.get_filter_config},
    }
    for name, contents in old_modules.items():
        module = ModuleType(f"ray.rllib.models.tf.{name}")
        vars(module).update(contents)
        sys.modules[module.__name__] = module
