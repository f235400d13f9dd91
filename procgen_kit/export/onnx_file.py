"""Writing a policy as ONNX, once ONNX Runtime has played as the policy does."""

import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from procgen_kit.errors import RunError
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.export.metadata import METADATA_KEY, describe_export
from procgen_kit.export.network import ExportedPolicy
from procgen_kit.learning.masking import ILLEGAL_LOGIT
from procgen_kit.plugins.extras import import_extra
from procgen_kit.sampling.actions import action_converter
from procgen_kit.sampling.callbacks import Callbacks
from procgen_kit.sampling.player import EpisodeTracker
from procgen_kit.trees import leaves, to_tensors

OPSET = 17
_TRACED_ROWS, _VERIFIED_ROWS, _VERIFIED_STEPS = 2, 3, 16
"""A trace fixes whatever a model works out in Python, so the two batch sizes differ."""
_TOLERANCE: dict[str, Any] = {"atol": 1e-3, "rtol": 1e-3}


def export_onnx(rollout: Rollout, out: Path) -> None:
    onnx, runtime = import_extra("onnx", "onnx"), import_extra("onnxruntime", "onnx")
    network, graph = ExportedPolicy(rollout).eval(), io.BytesIO()
    play = EpisodeTracker(rollout.env, rollout.trial.config, Callbacks())
    play.begin(np.arange(rollout.env.num_envs))
    names = network.input_names + network.output_names
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            network,
            (*_observed(play, _TRACED_ROWS), *_initial_memory(network, _TRACED_ROWS)),
            graph,  # type: ignore[arg-type]
            input_names=network.input_names,
            output_names=network.output_names,
            dynamic_axes={name: {0: "batch"} for name in names},
            opset_version=OPSET,
            dynamo=False,  # Tracing also follows Keras layers.
        )
    model = onnx.load_from_string(graph.getvalue())
    _declare_unused_inputs(onnx, model, network)
    onnx.helper.set_model_props(model, {METADATA_KEY: describe_export(rollout, network)})
    data = model.SerializeToString()
    _verify(runtime.InferenceSession(data), network, play, rollout)
    out.write_bytes(data)


def _observed(play: EpisodeTracker, count: int) -> list[torch.Tensor]:
    rows = np.arange(count) % play.env.num_envs
    return [to_tensors(part[rows]) for part in leaves(play.observations)]


def _initial_memory(network: ExportedPolicy, count: int) -> list[torch.Tensor]:
    return [part.repeat_interleave(count, 0) for part in network.initial_memory]


def _declare_unused_inputs(onnx: Any, model: Any, network: ExportedPolicy) -> None:
    """Torch drops an input that the model ignores, and feeding it would then be an error."""
    present = {each.name for each in model.graph.input}
    for name, part in zip(network.observation_names, leaves(network.example), strict=True):
        if name not in present:
            kind = onnx.helper.np_dtype_to_tensor_dtype(part.numpy().dtype)
            shape = ["batch", *part.shape[1:]]
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, shape))


@torch.no_grad()
def _verify(session: Any, network: ExportedPolicy, play: EpisodeTracker, rollout: Rollout) -> None:
    """Play some steps, and raise RunError if the graph's outputs ever differ from the policy's."""
    env, table = play.env, network.env_actions.table
    convert = action_converter(env.action_space, rollout.trial.config)
    memory, rows = _initial_memory(network, _VERIFIED_ROWS), np.arange(env.num_envs)
    for _ in range(_VERIFIED_STEPS):
        inputs = [*_observed(play, _VERIFIED_ROWS), *memory]
        logits, chosen, memory = network.choose(*inputs)
        actions = convert(chosen.numpy())
        wanted = np.array(table)[chosen.numpy().ravel()] if table else actions
        try:
            feed = {n: part.numpy() for n, part in zip(network.input_names, inputs, strict=True)}
            found_logits, found_actions, *found_memory = session.run(None, feed)
            for found, part in zip([found_logits, *found_memory], [logits, *memory], strict=True):
                np.testing.assert_allclose(found, part.numpy(), **_TOLERANCE)
            clear = slice(None) if chosen.is_floating_point() else ~_has_tie(logits)
            np.testing.assert_allclose(found_actions[clear], wanted[clear], **_TOLERANCE)
        except Exception as error:
            raise RunError(
                "the exported graph does not match the policy. In the model, write x.shape[0] for"
                f" len(x), and branch on no tensor's value. {error}"
            ) from None
        if len(ended := play.apply(actions[rows % _VERIFIED_ROWS], rows)[1]):
            play.begin(ended)


def _has_tie(logits: torch.Tensor) -> Any:
    """Return the rows in which two legal logits are so close that rounding may swap them."""
    ranked = logits.flatten(1).sort(-1).values
    is_close = torch.isclose(ranked[:, 1:], ranked[:, :-1], rtol=1e-4, atol=1e-5)
    return (is_close & (ranked[:, 1:] > ILLEGAL_LOGIT)).any(-1).numpy()
