"""A `TFModelV2` as a torch module.

Torch owns the weights, so optimizers, checkpoints and remote runners treat them as any others.
TensorFlow computes the forward pass and, from the loss's gradient in its outputs, the backward one.
"""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from procgen_kit.plugins.tensorflow_graph import TracedModel
from procgen_kit.trees import Tree, leaves, to_arrays


class TensorFlowModel(nn.Module):
    """Holds the variables by position, as `variable_0` and so on, since their names may vary."""

    has_heads = True

    def __init__(self, traced: TracedModel) -> None:
        super().__init__()
        self.traced = traced
        self.needs_whole_minibatch = traced.is_random  # TensorFlow's generators cannot be rewound.
        self._names = [f"variable_{index}" for index in range(len(traced.variables))]
        for index, name in enumerate(self._names):
            value = _to_torch(traced.variables[index])
            if traced.is_trained[index]:
                self.register_parameter(name, nn.Parameter(value))
            else:
                self.register_buffer(name, value)

    def forward(self, observations: Tree) -> Tensor:
        """Return `[batch, outputs + 1]`: the action distribution's parameters, then the value."""
        self.assign_variables()
        parameters, arrays = list(self.parameters()), to_arrays(observations)
        if torch.is_grad_enabled() and any(each.requires_grad for each in parameters):
            outputs: Tensor = _Differentiable.apply(self.traced, arrays, self.training, *parameters)
        else:
            outputs = _to_torch(self.traced(arrays, self.training))
        self._read_buffers()
        return outputs.to(leaves(observations)[0].device)

    def assign_variables(self) -> None:
        """Give TensorFlow each weight that has changed since it last had it."""
        traced = self.traced
        with traced.lock:  # Micro-batches run in threads.
            for index, name in enumerate(self._names):
                value, known = getattr(self, name).detach(), traced.assigned.get(index)
                if known is None or known.device != value.device or not torch.equal(value, known):
                    traced.assigned[index] = value = value.clone()
                    traced.variables[index].assign(value.cpu().numpy(), read_value=False)

    def _read_buffers(self) -> None:
        """Fetch what the forward pass has changed, such as batch normalisation's averages."""
        traced = self.traced
        with traced.lock:
            for index, name in enumerate(self._names):
                if not traced.is_trained[index]:
                    buffer = getattr(self, name)
                    traced.assigned[index] = _to_torch(traced.variables[index]).to(buffer.device)
                    buffer.copy_(traced.assigned[index])


class _Differentiable(torch.autograd.Function):
    """Runs the graph under a `tf.GradientTape`, which then serves torch's backward pass."""

    @staticmethod
    def forward(
        context: Any, traced: TracedModel, arrays: Tree, is_training: bool, *parameters: Tensor
    ) -> Tensor:
        variables = list(itertools.compress(traced.variables, traced.is_trained))
        with traced.tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(variables)
            outputs = traced(arrays, is_training)
        context.recorded = traced.tf, tape, outputs, variables, parameters[0].device
        # The planner sizes micro-batches by what is saved. This takes no memory, but has that size.
        size = traced.bytes_per_sample * len(outputs)
        context.save_for_backward(torch.empty(1, dtype=torch.uint8).expand(size))
        return _to_torch(outputs)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tf, tape, outputs, variables, device = context.recorded
        gradients = tape.gradient(
            outputs, variables, tf.constant(gradient.numpy()), unconnected_gradients="zero"
        )
        dense = (_to_torch(tf.convert_to_tensor(each)).to(device) for each in gradients)
        return None, None, None, *dense


def _to_torch(tensor: Any) -> Tensor:
    return torch.from_numpy(np.asarray(tensor.numpy()))
