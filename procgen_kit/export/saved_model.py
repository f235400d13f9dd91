"""A policy with a Keras model as a TensorFlow SavedModel, from observations to logits."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from procgen_kit.environments.spaces import examples
from procgen_kit.errors import InputError, RunError
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.learning.actor_critic import ActorCritic
from procgen_kit.plugins.extras import import_extra
from procgen_kit.plugins.keras_models import KerasEncoder, import_keras
from procgen_kit.trees import leaves


def export_saved_model(rollout: Rollout, out: Path) -> None:
    policy = rollout.policy.cpu()
    if not isinstance(policy, ActorCritic) or not isinstance(policy.encoder, KerasEncoder):
        raise InputError(
            "a SavedModel needs a Keras model and no observation filter. Export to .onnx."
        )
    if policy.memories or policy.masking.space:
        raise InputError("a SavedModel takes no memory and no action masks. Export to .onnx.")
    keras, encoder, head = import_keras(), vars(policy.encoder)["model"], policy.action_head
    if not importlib.util.find_spec("tensorflow"):
        import_extra("tensorflow", "tensorflow")
    weight, bias = head.weight.detach(), head.bias.detach()
    if policy.log_std is not None:  # As outputs that no feature affects.
        weight, bias = torch.cat([weight, 0 * weight]), torch.cat([bias, policy.log_std.detach()])
    (example,) = leaves(examples(rollout.env.observation_space, 1))
    observations = keras.Input(example.shape[1:], dtype=example.dtype.name, name="observations")
    dense = keras.layers.Dense(len(bias), name="logits")
    whole = keras.Model(observations, dense(encoder(observations)))
    dense.set_weights([weight.T.numpy(), bias.numpy()])

    # One process has one Keras backend, and only TensorFlow's writes a SavedModel that works.
    with tempfile.TemporaryDirectory() as folder:
        whole.save(saved := f"{folder}/policy.keras")
        script = "import keras, sys; keras.saving.load_model(sys.argv[1]).export(sys.argv[2])"
        process = subprocess.run(
            [sys.executable, "-c", script, saved, f"{folder}/exported"],
            env=os.environ | {"KERAS_BACKEND": "tensorflow"},
            capture_output=True,
            text=True,
            check=False,
        )
        if process.returncode:
            raise RunError(
                f"TensorFlow cannot load this model. Does it have custom layers?\n"
                f"{process.stderr[-1500:]}"
            )
        shutil.move(f"{folder}/exported", out)
