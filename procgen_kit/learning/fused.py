"""A `Sequential` over frames whose convolutions run as fused kernels on a CPU."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from procgen_kit import cpu
from procgen_kit.kernels.shapes import CHANNEL_MULTIPLE, Convolution
from procgen_kit.learning import threads
from procgen_kit.learning.fusion import Fusion, fuse, is_customized
from procgen_kit.learning.policy import frames_to_float

_SAMPLES_WORTH_A_THREAD = 8
_ANY_SIZE = (1024, 1024)


class FusedSequential(nn.Sequential):
    """An `nn.Sequential` whose `encode` is several times faster while it trains on a CPU.

    That holds if it is made of `Conv2d` with a multiple of 16 filters, `ZeroPad2d`, `ReLU`,
    `MaxPool2d(3, 2, padding=1)` and `ResidualBlock`, and then a head of `Flatten`, `Linear`,
    `ReLU`, `Tanh`, `Dropout` and `AdaptiveAvgPool2d`. With any other layer, or with a hook, torch
    computes it.
    """

    is_fused = False
    _has_seen_floats = False

    def encode(self, frames: Tensor, mean: float = 0, std: float = 1) -> Tensor:
        """Apply the layers to `(frames_to_float(frames) - mean) / std`.

        `frames` is `[batch, height, width, channel]`.
        """
        if not self.is_fused or not (fusion := self._fusion(frames, mean, std)):
            if frames.dtype != torch.uint8 and not (self.is_fused or self._has_seen_floats):
                self._has_seen_floats = True
            images = frames_to_float(frames)
            features: Tensor = self(images if (mean, std) == (0, 1) else (images - mean).div_(std))
            return features
        frames = frames.contiguous()
        parameters = [each for conv in fusion.convolutions for each in (conv.weight, conv.bias)]
        may_draw = any(layer.training for layer in fusion.head)  # Threads draw in no fixed order.
        if torch.is_grad_enabled() or may_draw:
            return _head(fusion, _Convolutions.apply(fusion.shapes, frames, *parameters))

        @torch.no_grad()
        def infer(share: Tensor) -> Tensor:
            return _head(fusion, _forward(fusion.shapes, share, parameters, False)[0])

        return torch.cat(threads.in_threads(infer, _shares(frames)))

    def _fusion(self, frames: Tensor, mean: float, std: float) -> Fusion | None:
        is_traced = torch.compiler.is_compiling() or torch._C._is_tracing()
        if is_traced or torch._C._are_functorch_transforms_active() or _has_global_hooks():
            return None
        if type(frames) is not Tensor or not frames.is_cpu or frames.dtype != torch.uint8:
            return None
        if frames.ndim != 4 or not len(frames) or _is_overridden(self):
            return None
        if isinstance(mean, Tensor) or isinstance(std, Tensor):  # Kernels hold them as constants.
            return None
        if not cpu.has_avx2():  # A pickled model may have come from another machine.
            return None
        _, height, width, channels = frames.shape
        fusion = fuse(list(self), (height, width), (1 / (255 * std), -mean / std))
        fits = fusion and fusion.shapes[0].channels == channels
        return fusion if fits and width * channels >= CHANNEL_MULTIPLE else None


def enable_fusion(networks: nn.Module) -> set[Tensor]:
    """Turn fused kernels on wherever they apply, and return the parameters of those models.

    A model that has been given floats, as when its width was measured, is left to torch.
    """
    parameters: set[Tensor] = set()
    for layers in networks.modules() if cpu.has_avx2() else ():
        if not isinstance(layers, FusedSequential) or layers._has_seen_floats:
            continue
        if not _is_overridden(layers) and fuse(list(layers), _ANY_SIZE, (1, 0)):
            layers.is_fused = True
            parameters.update(layers.parameters())
    return parameters


def _is_overridden(layers: nn.Sequential) -> bool:
    return type(layers).forward is not nn.Sequential.forward or is_customized(layers)


def _has_global_hooks() -> bool:
    forward = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    backward = torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks
    return bool(forward or backward)


def _shares(batch: Tensor) -> Sequence[Tensor]:
    count = min(threads.available(), len(batch) // _SAMPLES_WORTH_A_THREAD)
    return batch.tensor_split(count) if count > 1 else [batch]


def _head(fusion: Fusion, images: Tensor) -> Tensor:
    features = images.permute(0, 3, 1, 2)
    with torch.autocast("cpu", enabled=False):
        for layer in fusion.head:
            features = layer(features)
    return features


@functools.cache
def _kernels(shapes: tuple[Convolution, ...]) -> list[Any]:
    from procgen_kit.kernels import convolution, jit  # Only fused models pay for loading LLVM.

    return [convolution.fused_convolution(shape, jit.host()) for shape in shapes]


def _forward(
    shapes: tuple[Convolution, ...], x: Tensor, parameters: Sequence[Tensor], for_gradient: bool
) -> tuple[Tensor, list[Any]]:
    """Return the last output, and each convolution's input and pooling indices, in turn."""
    saved, skip = [], None
    for at, kernel in enumerate(_kernels(shapes)):
        skip = x if kernel.shape.opens_block else skip
        y, places = kernel.forward(x, *parameters[2 * at : 2 * at + 2], skip, for_gradient)
        saved += [x, places] if for_gradient else []
        x = y
    return x, saved


def _backward(
    shapes: tuple[Convolution, ...], dy: Tensor, parameters: Sequence[Tensor], saved: Sequence[Any]
) -> list[Tensor]:
    """Return the gradient of each parameter."""
    gradients: list[Tensor] = []
    skip = None
    for at, kernel in reversed(list(enumerate(_kernels(shapes)))):
        skip = dy if kernel.shape.closes_block else skip
        x, places = saved[2 * at : 2 * at + 2]
        dy, *gradients[:0] = kernel.backward(x, parameters[2 * at], places, dy, skip)
    return gradients


def _in_torch(
    shapes: Sequence[Convolution], frames: Tensor, parameters: Sequence[Tensor]
) -> Tensor:
    """Return what `_forward` does, with a gradient that can itself be differentiated."""
    x = skip = frames.permute(0, 3, 1, 2).float()
    for at, shape in enumerate(shapes):
        skip = x if shape.opens_block else skip
        x = x * shape.pixels[0] + shape.pixels[1] if shape.pixels else x
        x = nn.functional.pad(x.relu() if shape.relu else x, shape.padding)
        x = torch.conv2d(x, parameters[2 * at], parameters[2 * at + 1], shape.stride)
        x = torch.max_pool2d(x, 3, 2, 1) if shape.pool else x
        x = x + skip if shape.closes_block else x
    return x.permute(0, 2, 3, 1)


class _Convolutions(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shapes: tuple[Convolution, ...], frames: Tensor, *parameters: Tensor
    ) -> Tensor:
        results = threads.in_threads(
            lambda share: _forward(shapes, share, parameters, True), _shares(frames)
        )
        ctx.shapes, ctx.shares = shapes, len(results)
        ctx.save_for_backward(*parameters, *(each for _, saved in results for each in saved))
        return torch.cat([output for output, _ in results])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        tensors, size = ctx.saved_tensors, 2 * len(ctx.shapes)
        parameters, *saved = (tensors[at : at + size] for at in range(0, len(tensors), size))
        create_graph, is_batched = torch.is_grad_enabled(), not torch._C._has_storage(dy)
        if create_graph or is_batched:
            with torch.enable_grad():
                # Each use gets a view, or a tied weight would get its whole gradient at each.
                uses = [each.view_as(each) for each in parameters]
                output = _in_torch(ctx.shapes, torch.cat([each[0] for each in saved]), uses)
            trained = [each for each in uses if each.requires_grad]
            found = iter(torch.autograd.grad(output, trained, dy, create_graph=create_graph))
            return None, None, *(next(found) if each.requires_grad else None for each in uses)
        shares = list(zip(dy.contiguous().tensor_split(ctx.shares), saved, strict=True))
        parts = threads.in_threads(
            lambda share: _backward(ctx.shapes, share[0], parameters, share[1]), shares
        )
        return (
            None,
            None,
            *(functools.reduce(operator.add, each) for each in zip(*parts, strict=True)),
        )
