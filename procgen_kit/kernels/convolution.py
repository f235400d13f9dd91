"""One fused convolution on tensors: its two compiled passes, and its weights packed for them."""

import ctypes
import functools
import math
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from procgen_kit.kernels import jit
from procgen_kit.kernels.direct import Direct
from procgen_kit.kernels.integer import IntegerForward
from procgen_kit.kernels.jit import Kernel, Pointer, Value
from procgen_kit.kernels.pooling import max_pool, max_unpool
from procgen_kit.kernels.shapes import Convolution
from procgen_kit.kernels.winograd import Winograd


class _PackedWeights(threading.local):
    """One thread's packed forms of weights, each kept for as long as the weight's memory lives."""

    def __init__(self) -> None:
        self.by_storage: WeakKeyDictionary[Any, dict[Any, tuple[bytes, Tensor]]]
        self.by_storage = WeakKeyDictionary()


class FusedConvolution:
    """Computes on contiguous `[batch, height, width, channel]` tensors, which are not empty."""

    def __init__(self, shape: Convolution, target: jit.Target) -> None:
        self.shape, self._target = shape, target
        method = Winograd if shape.is_3x3 and not shape.pixels else Direct
        self._forward_method = IntegerForward if IntegerForward.suits(shape, target) else method
        self._backward_method = method
        self._output_shape = (*shape.output_size, shape.filters)
        self._input_floats = math.prod(shape.size) * shape.channels
        self._convolved_floats = math.prod(shape.convolved_size) * shape.filters
        self._output_floats = math.prod(self._output_shape)
        self._packed_weights = _PackedWeights()

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor, skip: Tensor | None, for_gradient: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output, and where pooling found its maxima, if a gradient will need that."""
        y = bias.new_empty((len(x), *self._output_shape))
        has_places = for_gradient and self.shape.pool
        places = torch.empty_like(y, dtype=torch.uint8) if has_places else None
        packed = self._packed(weight, self._forward_method.pack)
        self._forward(len(x), x, packed, bias, skip, y, places)
        return y, places

    def backward(
        self, x: Tensor, weight: Tensor, places: Tensor | None, dy: Tensor, skip: Tensor | None
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """Return the gradients of the input (None for pixels), the weight and the bias."""
        method, dx = self._backward_method, None if self.shape.pixels else torch.empty_like(x)
        dweights = dy.new_zeros(method.gradient_shape(self.shape))
        dbias = dy.new_zeros(self.shape.filters)
        packed = None if dx is None else self._packed(weight, method.pack_for_backward)
        self._backward(len(x), x, packed, places, dy, skip, dx, dweights, dbias)
        with torch.autocast("cpu", enabled=False):
            return dx, method.unpack(dweights), dbias

    def _packed(self, weight: Tensor, pack: Callable[[Convolution, Tensor], Tensor]) -> Tensor:
        """Pack dense weights again if their bytes have changed. Version counters miss `.data`."""
        cache = self._packed_weights.by_storage.setdefault(weight.untyped_storage(), {})
        key = weight.data_ptr(), weight.stride(), pack
        content = ctypes.string_at(key[0], weight.nbytes)
        if key not in cache or cache[key][0] != content:
            with torch.autocast("cpu", enabled=False):
                cache[key] = content, pack(self.shape, weight.detach().clone())
        return cache[key][1]

    @functools.cached_property
    def _forward(self) -> jit.Compiled:
        return jit.Compiled(self._emit_forward, self._target)

    @functools.cached_property
    def _backward(self) -> jit.Compiled:
        return jit.Compiled(self._emit_backward, self._target)

    def _emit_forward(
        self,
        kernel: Kernel,
        batch: Value,
        x: Pointer,
        weights: Pointer,
        bias: Pointer,
        skip: Pointer,
        y: Pointer,
        places: Pointer,
    ) -> None:
        shape, method = self.shape, self._forward_method(kernel, self.shape)
        with kernel.loop(batch, method.group_size) as first:
            count, start = (batch - first).at_most(method.group_size), first * self._output_floats
            x = (x.as_bytes() if shape.pixels else x) + first * self._input_floats
            y = y + start
            if not shape.pool:
                method.forward(count, x, weights, bias, skip + start, y)
                return
            convolved = kernel.scratch(method.group_size * self._convolved_floats)
            method.forward(count, x, weights, bias, skip, convolved)
            with kernel.builder.if_else(places.is_given().value) as (learning, acting):
                with learning:
                    max_pool(kernel, shape, count, convolved, y, places.as_bytes() + start)
                with acting:
                    max_pool(kernel, shape, count, convolved, y, None)

    def _emit_backward(
        self,
        kernel: Kernel,
        batch: Value,
        x: Pointer,
        weights: Pointer,
        places: Pointer,
        dy: Pointer,
        skip: Pointer,
        dx: Pointer,
        dweights: Pointer,
        dbias: Pointer,
    ) -> None:
        shape, method = self.shape, self._backward_method(kernel, self.shape)
        with kernel.loop(batch, method.group_size) as first:
            count = (batch - first).at_most(method.group_size)
            start, dy = first * self._input_floats, dy + first * self._output_floats
            with kernel.vectors(shape.filters) as channel:
                total = kernel.accumulator(kernel.vector(0))
                with kernel.loop(count * self._output_floats, shape.filters) as pixel:
                    total.add((dy + pixel + channel).load())
                (dbias + channel).add(total.load())
            x = (x.as_bytes() if shape.pixels else x) + start
            places = places.as_bytes() + first * self._output_floats
            if shape.pool:
                pooled, dy = dy, kernel.scratch(method.group_size * self._convolved_floats)
                max_unpool(kernel, shape, count, pooled, places, dy)
            method.backward(count, x, weights, dy, skip + start, dx + start, dweights)


@functools.cache
def fused_convolution(shape: Convolution, target: jit.Target) -> FusedConvolution:
    """Return the one kernel for this shape, which all layers and networks with it share."""
    return FusedConvolution(shape, target)
