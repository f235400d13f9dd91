"""Each fused kernel against torch in float64, on this processor's instructions and on AVX2's."""

import threading
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional

from procgen_kit import cpu
from procgen_kit.api import concatenate_channels
from procgen_kit.kernels import jit
from procgen_kit.kernels.convolution import FusedConvolution
from procgen_kit.kernels.shapes import Convolution

pytestmark = pytest.mark.skipif(not cpu.has_avx2(), reason="the fused kernels need AVX2")

SAME = {"kernel": (3, 3), "stride": (1, 1), "padding": (1, 1, 1, 1)}
CENTRED = (4 / 255, -1.6)
SHAPES = {
    "strided pixels": Convolution((12, 14), 6, 16, (4, 4), (2, 2), (1,) * 4, CENTRED, pool=True),
    "odd pixels": Convolution((9, 7), 3, 32, **SAME, pixels=(1 / 255, 0), pool=True),
    "no pixel is 0": Convolution((5, 17), 1, 16, (2, 3), (1, 2), (0, 1, 2, 0), (0.01, 0.1)),
    "unpooled pixels": Convolution((16, 16), 3, 32, (8, 8), (4, 4), (0,) * 4, CENTRED),
    "long rows": Convolution((2, 101), 11, 16, (1, 2), (1, 1), (1, 0, 0, 1), CENTRED),
    "strided": Convolution((11, 8), 16, 48, (4, 3), (2, 3), (1, 0, 0, 1), relu=True),
    "ragged tiles": Convolution((11, 21), 16, 32, **SAME, pool=True),
    "part of a tile": Convolution((1, 2), 32, 16, **SAME, relu=True, pool=True),
    "block": Convolution((8, 8), 16, 16, **SAME, relu=True, opens_block=True, closes_block=True),
}


def in_float64(shape, x, weight, bias, skip):
    images = x.permute(0, 3, 1, 2)
    if shape.pixels:
        images = images * shape.pixels[0] + shape.pixels[1]
    images = functional.pad(images.relu() if shape.relu else images, shape.padding)
    y = functional.conv2d(images, weight, bias, shape.stride)
    y = functional.max_pool2d(y, 3, 2, 1) if shape.pool else y
    return y.permute(0, 2, 3, 1) + skip * shape.closes_block


def assert_close(found, wanted, tolerance):
    assert found.shape == wanted.shape
    assert (found - wanted).abs().max() <= tolerance * wanted.abs().max()


@pytest.mark.parametrize("instructions", ["host", "AVX2"])
@pytest.mark.parametrize("name", SHAPES)
def test_outputs_and_gradients_are_torchs(name, instructions):
    shape = SHAPES[name]
    target = jit.host() if instructions == "host" else jit.Target("haswell", "", 8, 16)
    kernel = FusedConvolution(shape, target)
    torch.manual_seed(0)
    weight = torch.randn(shape.filters, shape.channels, *shape.kernel)
    bias = torch.randn(shape.filters)
    if shape.pixels and shape.pool:  # Weights that 16 bits hold, so that no maximum moves.
        weight = (weight * 4096).round() / 4096
        weight[:, 0, 0, 0] = 127 * 256 / 4096
    for batch in (1, 19):  # 19 leaves the last group of images and the last block part full.
        size = (batch, *shape.size, shape.channels)
        x = torch.randint(256, size, dtype=torch.uint8) if shape.pixels else torch.randn(size)
        skip, dy = torch.randn(2, batch, *shape.output_size, shape.filters)
        dskip = torch.randn(size)
        exact = [each.double().requires_grad_() for each in (x, weight, bias)]
        wanted = in_float64(shape, *exact, skip)
        wanted.backward(dy.double())

        y, places = kernel.forward(x, weight, bias, skip, for_gradient=True)
        dx, dweight, dbias = kernel.backward(x, weight, places, dy, dskip)
        assert_close(y, wanted, 5e-5)
        assert torch.equal(y, kernel.forward(x, weight, bias, skip, for_gradient=False)[0])
        assert torch.equal(y[-1:], kernel.forward(x[-1:], weight, bias, skip[-1:], False)[0])
        assert_close(dweight, exact[1].grad, 5e-5)
        assert_close(dbias, exact[2].grad, 5e-5)
        if not shape.pixels:
            assert_close(dx, exact[0].grad + dskip * shape.opens_block, 5e-5)

    weight.data[3, 0, 0, 0] = torch.nan  # Through `.data`, which no version counter sees.
    y = kernel.forward(x, weight, bias, skip, for_gradient=True)[0]
    assert y[..., 3].isnan().any()
    assert y[..., :3].isfinite().all()


def test_a_huge_first_kernel_does_not_overflow():
    shape = Convolution((84, 84), 12, 16, (84, 84), (1, 1), (0,) * 4, (1 / 255, 0))
    x, weight = torch.full((1, 84, 84, 12), 255, dtype=torch.uint8), torch.ones(16, 12, 84, 84)
    y = FusedConvolution(shape, jit.host()).forward(x, weight, torch.zeros(16), None, False)[0]
    assert y.flatten().tolist() == pytest.approx([84 * 84 * 12] * 16, rel=1e-3)


def test_scratch_memory_is_allocated_again_after_an_interruption(monkeypatch):
    monkeypatch.setattr(jit, "_local", threading.local())
    small, large = (
        jit.Compiled(lambda kernel, count: kernel.scratch(size), jit.host())  # noqa: B023
        for size in (16, 1024)
    )
    small(1)
    with mock.patch("torch.zeros", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        large(1)
    large(1)
    assert len(jit._local.scratch) == 1024


@pytest.mark.parametrize(
    ("count", "shape"),
    [
        *((2, (3, 8, 8, 3)), (4, (2, 4, 4, 1)), (1, (4, 4, 3))),
        *((3, (1, 5, 5, 3)), (2, (0, 4, 4, 3)), (2, (4, 4, 0)), (128, (4, 4, 3))),
    ],
)
def test_concatenating_channels_is_numpys(count, shape):
    frames = list(np.random.default_rng(0).integers(256, size=(count, *shape), dtype=np.uint8))
    frames[0] = frames[0][..., ::-1]
    assert np.array_equal(concatenate_channels(frames), np.concatenate(frames, -1))
