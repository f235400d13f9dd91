"""Recognising, in a sequence of layers, the convolutions that fused kernels can compute."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import nn

from procgen_kit.kernels.shapes import CHANNEL_MULTIPLE, Convolution, Pair
from procgen_kit.learning.blocks import ResidualBlock

_PER_SAMPLE = (nn.ReLU, nn.Tanh, nn.Linear, nn.Flatten, nn.AdaptiveAvgPool2d, nn.Dropout)
"""What may follow the convolutions. Each treats every sample on its own."""


@dataclass(frozen=True)
class Fusion:
    shapes: tuple[Convolution, ...]
    convolutions: list[Any]
    """The `nn.Conv2d` of each shape."""
    head: list[nn.Module]
    """The layers that are left to torch."""


def fuse(layers: Sequence[nn.Module], size: Pair, pixels: tuple[float, float]) -> Fusion | None:
    """Return how to compute `layers` on images of this size, or None if a layer is unknown.

    `pixels` are the scale and the shift of the input. Only torch's own classes are known, without
    hooks, since a subclass or a hook may compute anything.
    """
    layers = _flattened(layers)
    shapes: list[Convolution] = []
    convolutions: list[Any] = []
    relu, padding, fused = False, (0, 0, 0, 0), 0

    def add(layer: Any, **roles: bool) -> bool:
        if not _is_plain(layer):
            return False
        (tall, wide), (left, right, top, bottom) = layer.padding, padding
        filters, channels, *kernel = layer.weight.shape
        if filters % CHANNEL_MULTIPLE or (shapes and channels != shapes[-1].filters):
            return False
        convolutions.append(layer)
        shapes.append(
            Convolution(
                shapes[-1].output_size if shapes else size,
                channels,
                filters,
                (kernel[0], kernel[1]),
                layer.stride,
                (left + wide, right + wide, top + tall, bottom + tall),
                None if shapes else pixels,
                **roles,
            )
        )
        return min(shapes[-1].convolved_size) > 0

    for at, layer in enumerate(layers):
        kind, is_pending = type(layer), relu or any(padding)
        if kind is nn.ReLU and shapes:
            relu = True
            continue
        if type(layer) is nn.ZeroPad2d and not any(padding) and min(layer.padding) >= 0:
            padding = layer.padding
            continue
        if kind is nn.Conv2d:
            is_added = add(layer, relu=relu)
        elif type(layer) is ResidualBlock and shapes and not is_pending and not layer.norms:
            is_added = (
                add(layer.first, relu=True, opens_block=True)
                and add(layer.second, relu=True, closes_block=True)
                and all(each.is_3x3 and each.channels == each.filters for each in shapes[-2:])
            )
        elif _is_impalas_pooling(layer) and shapes and not is_pending:
            is_added = not (shapes[-1].pool or shapes[-1].closes_block)
            shapes[-1] = replace(shapes[-1], pool=True)
        else:
            break
        if not is_added:
            return None
        relu, padding, fused = False, (0, 0, 0, 0), at + 1

    head = layers[fused:]
    if not shapes or any(type(layer) not in _PER_SAMPLE for layer in head):
        return None
    is_changed = any(map(is_customized, [*layers, *convolutions]))
    return None if is_changed else Fusion(tuple(shapes), convolutions, head)


def is_customized(layer: nn.Module) -> bool:
    """Return whether the layer has a hook or a `forward` of its own, which fusing would skip."""
    hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
    return bool(hooks or layer._backward_pre_hooks or "forward" in vars(layer))


def _flattened(layers: Sequence[nn.Module]) -> list[nn.Module]:
    flat: list[nn.Module] = []
    for layer in layers:
        is_plain = type(layer) is nn.Sequential and not is_customized(layer)
        flat += _flattened(list(cast(nn.Sequential, layer))) if is_plain else [layer]
    return flat


def _is_plain(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d:
        return False
    weight, bias = layer.weight, layer.bias
    return (
        (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and not isinstance(layer.padding, str)
        and len(layer.padding) == len(layer.stride) == 2
        and min(layer.padding) >= 0
        and type(weight) is nn.Parameter
        and type(bias) is nn.Parameter
        and weight.is_cpu
        and weight.dtype == bias.dtype == torch.float32
        and bias.shape == weight.shape[:1]
        and bias.is_contiguous()
        and (weight.is_contiguous(memory_format=torch.channels_last) or weight.is_contiguous())
    )


def _is_impalas_pooling(layer: nn.Module) -> bool:
    if type(layer) is not nn.MaxPool2d or layer.ceil_mode or layer.return_indices:
        return False
    return (layer.kernel_size, layer.stride, layer.padding, layer.dilation) == (3, 2, 1, 1)
