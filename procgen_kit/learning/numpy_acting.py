"""Acting in NumPy, for an `ActorCritic` that is a small plain MLP with discrete actions.

Such a network spends its time in torch's dispatch and not in arithmetic. Its layers are found by
watching a forward pass, so a model that does anything else is left to torch.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from procgen_kit.learning.actor_critic import ActorCritic
from procgen_kit.learning.distributions import Categorical
from procgen_kit.learning.normalizers import ValueHead
from procgen_kit.learning.policy import Policy
from procgen_kit.trees import Tree

Array = NDArray[Any]
Act = Callable[[Array], tuple[Array, dict[str, Array]]]
_MOST_PRODUCTS = 1 << 18
"""In one layer. Beyond this, NumPy's BLAS starts threads of its own."""
_QUERIES = {"__get__", "__len__", "dim", "size"}
_RESHAPES = {"float", "reshape", "view", "flatten", "contiguous"}
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": np.tanh,
    "relu": functools.partial(np.maximum, 0),
}


def numpy_act(policy: Policy, observations: Tree, explore: bool) -> Act | None:
    """Return `policy.act` for arrays like `observations`, or None if this policy needs torch.

    It reads the parameters' own memory, and draws the random numbers that `act` would.
    """
    if not (type(policy) is ActorCritic and _is_plain(policy, observations)):
        return None
    try:
        inputs = torch.tensor(observations)
        encoder = _Layers(policy.encoder, inputs)
        critic = encoder if policy.value_encoder is None else _Layers(policy.value_encoder, inputs)
        action_head = _Layers(policy.action_head, encoder.outputs)
        value_head = _Layers(policy.value_head.linear, critic.outputs)
    except _NotPlainError:
        return None
    mean, scale = policy.value_head.mean.numpy(), policy.value_head.scale.numpy()

    def act(observations: Array) -> tuple[Array, dict[str, Array]]:
        features = encoder.apply(observations)
        logits = action_head.apply(features)
        if critic is not encoder:
            features = critic.apply(observations)
        values = mean + value_head.apply(features)[:, 0] * scale

        shifted = logits - logits.max(1, keepdims=True)
        odds = np.exp(shifted)
        scores = odds / torch.empty(odds.shape).exponential_().numpy() if explore else logits
        actions = scores.argmax(1)
        log_probs = shifted[np.arange(len(actions)), actions] - np.log(odds.sum(1))
        return actions, {"action_parameters": logits, "log_probs": log_probs, "values": values}

    return act


def _is_plain(policy: ActorCritic, observations: Tree) -> bool:
    """Return whether all that lies around the layers is as `numpy_act` assumes."""
    models = nn.ModuleList(
        [policy.encoder, policy.value_encoder or policy.encoder, policy.action_head]
    )
    return (
        isinstance(observations, np.ndarray)
        and (observations.ndim, observations.dtype) == (2, np.float32)
        and (type(policy.distribution), type(policy.value_head)) == (Categorical, ValueHead)
        and policy.value_head.scale.is_cpu
        and policy.temperature == 1
        and not (policy.memories or policy.masking.space is not None)
        and not any(map(_is_altered, policy.modules()))
        and all(map(_is_static, models.modules()))
    )


def _is_static(module: nn.Module) -> bool:
    """Return whether each forward pass is known to do the same. One trace cannot show that."""
    kind = type(module)
    return kind.__module__.startswith("torch.nn.") or bool(vars(kind).get("has_static_graph"))


def _is_altered(module: nn.Module) -> bool:
    has_own_methods = any(callable(getattr(type(module), name, None)) for name in vars(module))
    return bool(has_own_methods or module._forward_hooks or module._forward_pre_hooks)


class _NotPlainError(Exception):
    pass


class _Layers(TorchFunctionMode):
    """What a module does to `inputs`, if that is one chain of linear layers and activations."""

    def __init__(self, module: nn.Module, inputs: Tensor) -> None:
        super().__init__()
        self.outputs = inputs
        self._layers: list[Callable[[Array], Array]] = []
        with torch.no_grad(), self:
            outputs = module(inputs)
        if outputs is not self.outputs:
            raise _NotPlainError

    def apply(self, inputs: Array) -> Array:
        for layer in self._layers:
            inputs = layer(inputs)
        return inputs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, before = getattr(func, "__name__", ""), self.outputs
        if name in _QUERIES:
            return func(*args, **kwargs or {})
        if not args or args[0] is not before:
            raise _NotPlainError
        if name == "linear" and not kwargs:
            self._layers.append(_linear(len(before), *args[1:]))
        elif name in _ACTIVATIONS:
            self._layers.append(_ACTIVATIONS[name])
        elif name not in _RESHAPES:
            raise _NotPlainError
        self.outputs = func(*args, **kwargs or {})
        is_reshaped = name in _RESHAPES and self.outputs.shape != before.shape
        if is_reshaped or self.outputs.dtype != torch.float32:
            raise _NotPlainError
        return self.outputs


def _linear(rows: int, weight: Tensor, bias: Tensor | None = None) -> Callable[[Array], Array]:
    is_stored = type(weight) is nn.Parameter and type(bias) is nn.Parameter
    if bias is None or not is_stored or rows * weight.numel() > _MOST_PRODUCTS:
        raise _NotPlainError
    matrix, offset = weight.numpy(force=True).T, bias.numpy(force=True)
    return lambda inputs: inputs @ matrix + offset
