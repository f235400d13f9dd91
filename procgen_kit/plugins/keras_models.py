"""Keras 3 models as torch modules."""

import importlib.util
import os
from typing import Any

from torch import Tensor, nn

from procgen_kit.plugins.extras import import_extra
from procgen_kit.trees import Tree, leaves


def import_keras() -> Any:
    """Return Keras 3, on the torch backend."""
    os.environ["KERAS_BACKEND"] = "torch"
    prefer_tf_keras()  # Keras 3 may import TensorFlow, which a TFModelV2 may need later.
    return import_extra("keras", "tensorflow")


def prefer_tf_keras() -> None:
    """Make `tf.keras` mean Keras 2, if that is installed. Call this before TensorFlow's import."""
    if importlib.util.find_spec("tf_keras"):
        os.environ["TF_USE_LEGACY_KERAS"] = "1"


def is_keras(model: object) -> bool:
    return any(base.__module__.startswith("keras.") for base in type(model).__mro__)


class KerasEncoder(nn.Module):
    """Holds the weights by position. Keras numbers its layers' names anew in each process."""

    def __init__(self, model: Any, example: Tree) -> None:
        super().__init__()
        self._keras = import_keras()
        vars(self)["model"] = model  # Not as a submodule, which would bring those names in.
        if not model.built:
            self.forward(example)
        self.weights = nn.ParameterList(variable.value for variable in model.variables)
        # Such variables, as in BatchNormalization and Dropout, change in a forward pass.
        self.needs_whole_minibatch = bool(model.non_trainable_variables)

    def forward(self, observations: Tree) -> Tensor:
        with self._keras.device(str(leaves(observations)[0].device)):
            features: Tensor = vars(self)["model"](observations, training=self.training)
        return features
