"""A policy with a Keras model or a `TFModelV2` as a SavedModel, from observations to logits."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from procgen_kit.environments.spaces import examples
from procgen_kit.errors import InputError, RunError
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.learning.actor_critic import ActorCritic
from procgen_kit.plugins.extras import import_extra
from procgen_kit.plugins.keras_models import KerasEncoder, import_keras
from procgen_kit.plugins.tensorflow_models import TensorFlowModel
from procgen_kit.trees import Tree, leaves, tree_map


def export_saved_model(rollout: Rollout, out: Path) -> None:
    """Write the folder `out`, whose `serve` function gives the action distribution's parameters."""
    policy = rollout.policy.cpu()
    kinds = KerasEncoder | TensorFlowModel
    if not isinstance(policy, ActorCritic) or not isinstance(policy.encoder, kinds):
        raise InputError(
            "a SavedModel needs a Keras model or a TFModelV2, and no observation filter. Any other"
            " model in torch exports to .onnx."
        )
    if policy.memories or policy.masking.space:
        raise InputError("a SavedModel takes no memory and no action masks. Export to .onnx.")
    example = examples(rollout.env.observation_space, 1)
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(policy.encoder, TensorFlowModel):
            _write_tensorflow_model(policy.encoder, example, folder)
        else:
            _write_keras_model(policy, example, folder)
        shutil.move(f"{folder}/exported", out)


def _write_tensorflow_model(model: TensorFlowModel, example: Tree, folder: str) -> None:
    model.assign_variables()
    traced, tf = model.traced, model.traced.tf

    def serve(observations: Tree) -> Any:
        return traced(observations, is_training=False)[:, :-1]

    signature = tree_map(lambda part: tf.TensorSpec((None, *part.shape[1:]), part.dtype), example)
    module = tf.Module()
    module.weights = traced.variables
    module.serve = tf.function(serve, input_signature=[signature], autograph=False)
    tf.saved_model.save(module, f"{folder}/exported")


def _write_keras_model(policy: ActorCritic, example: Tree, folder: str) -> None:
    keras, encoder, head = import_keras(), vars(policy.encoder)["model"], policy.action_head
    if not importlib.util.find_spec("tensorflow"):
        import_extra("tensorflow", "tensorflow")
    weight, bias = head.weight.detach(), head.bias.detach()
    if policy.log_std is not None:  # As outputs that no feature affects.
        weight, bias = torch.cat([weight, 0 * weight]), torch.cat([bias, policy.log_std.detach()])
    (example,) = leaves(example)
    observations = keras.Input(example.shape[1:], dtype=example.dtype.name, name="observations")
    dense = keras.layers.Dense(len(bias), name="logits")
    whole = keras.Model(observations, dense(encoder(observations)))
    dense.set_weights([weight.T.numpy(), bias.numpy()])

    # One process has one Keras backend, and only TensorFlow's writes a SavedModel that works.
    whole.save(saved := f"{folder}/policy.keras")
    script = "import keras, sys; keras.saving.load_model(sys.argv[1]).export(sys.argv[2])"
    process = subprocess.run(
        [sys.executable, "-c", script, saved, f"{folder}/exported"],
        env=os.environ | {"KERAS_BACKEND": "tensorflow", "TF_USE_LEGACY_KERAS": "0"},
        capture_output=True,
        text=True,
        check=False,
    )
    if process.returncode:
        raise RunError(
            f"TensorFlow cannot load this model. Does it have custom layers?\n"
            f"{process.stderr[-1500:]}"
        )
