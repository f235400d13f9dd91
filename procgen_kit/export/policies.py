"""A checkpoint's policy as a function from observations to logits, in ONNX or as a SavedModel."""

import importlib.util
import io
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from procgen_kit.environments.spaces import examples
from procgen_kit.errors import InputError, RunError
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.learning.actor_critic import ActorCritic
from procgen_kit.learning.policy import Policy
from procgen_kit.plugins.extras import import_extra
from procgen_kit.plugins.keras_models import KerasEncoder, import_keras
from procgen_kit.trees import leaves, to_tensors, tree_map


class Logits(nn.Module):
    """Takes each array of an observation as one argument."""

    def __init__(self, rollout: Rollout) -> None:
        super().__init__()
        self.policy, space = rollout.policy.cpu(), rollout.env.observation_space
        if rollout.trial.config.is_stock:
            space = self.policy.observation_space  # type: ignore[assignment]
            if self.policy.is_stateful() or rollout.trial.config.observation_filter != "NoFilter":  # type: ignore[operator, attr-defined]
                raise InputError("RLlib's policies export only without memory or a filter.")
        elif rollout.trial.config.is_multi_agent:
            raise InputError("a multi-agent policy cannot be exported.")
        elif type(self.policy).forward is nn.Module.forward:
            raise InputError(f"{rollout.trial.experiment.run} has no network to export.")
        elif rollout.trial.config.model.get("use_lstm") or hasattr(self.policy, "memory"):  # type: ignore[attr-defined]
            raise InputError("a policy with memory cannot be exported.")
        elif rollout.env.action_space.shape is None:
            raise InputError("a policy with hybrid actions cannot be exported.")
        self.example = to_tensors(examples(space, 2))

    def forward(self, *arrays: Tensor) -> Any:
        parts, policy = iter(arrays), self.policy
        observations = tree_map(lambda _: next(parts), self.example)
        if isinstance(policy, Policy):
            outputs = policy(observations)
            return outputs[0] if isinstance(outputs, tuple) else outputs
        module: Any = policy
        if hasattr(module, "compute_q_values"):
            return module.compute_q_values({"obs": observations})["qf_preds"]
        return module._forward({"obs": observations})["action_dist_inputs"]


def export_onnx(rollout: Rollout, out: Path) -> None:
    import_extra("onnx", "onnx")
    runtime, graph = import_extra("onnxruntime", "onnx"), io.BytesIO()
    logits = Logits(rollout).eval()
    arrays = tuple(leaves(logits.example))
    inputs = (
        ["observations"] if len(arrays) == 1 else [f"observations_{i}" for i in range(len(arrays))]
    )
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            logits,
            arrays,
            graph,  # type: ignore[arg-type]
            input_names=inputs,
            output_names=["logits"],
            dynamic_axes={name: {0: "batch"} for name in (*inputs, "logits")},
            dynamo=False,  # Tracing also follows Keras layers.
        )
    # A trace fixes whatever the model works out in Python, so try it on another batch size.
    arrays = tuple(torch.cat([array, array[:1]]) for array in arrays)
    try:
        feed = {name: array.numpy() for name, array in zip(inputs, arrays, strict=True)}
        (found,) = runtime.InferenceSession(graph.getvalue()).run(None, feed)
        torch.testing.assert_close(torch.tensor(found), logits(*arrays), atol=1e-3, rtol=1e-3)
    except Exception as error:
        raise RunError(
            "the exported graph does not match the policy. In the model, write x.shape[0] for"
            f" len(x), and branch on no tensor's value. {error}"
        ) from None
    out.write_bytes(graph.getvalue())


def export_saved_model(rollout: Rollout, out: Path) -> None:
    policy = rollout.policy.cpu()
    if not isinstance(policy, ActorCritic) or not isinstance(policy.encoder, KerasEncoder):
        raise InputError(
            "a SavedModel needs a Keras model and no observation filter. Export to .onnx."
        )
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
