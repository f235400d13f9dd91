"""What one fused kernel computes."""

from dataclasses import dataclass
from typing import TypeAlias

Pair: TypeAlias = tuple[int, int]
CHANNEL_MULTIPLE = 16
"""Filters must fill whole vectors, of which the widest hold so many floats."""


@dataclass(frozen=True)
class Convolution:
    """A convolution with what comes just before and after it, on channels-last images."""

    size: Pair
    """The input's height and width."""
    channels: int
    filters: int
    kernel: Pair
    stride: Pair
    padding: tuple[int, int, int, int]
    """Left, right, top and bottom, as in `nn.ZeroPad2d`."""
    pixels: tuple[float, float] | None = None
    """If the input is `uint8`, the scale and then the shift that turn it into floats."""
    relu: bool = False
    """Whether a ReLU is applied to the input."""
    pool: bool = False
    """Whether IMPALA's max-pooling follows: 3 by 3, with a stride of 2 and a padding of 1."""
    opens_block: bool = False
    """Whether its input is also a residual block's skip connection."""
    closes_block: bool = False
    """Whether a skip connection is added to its output."""

    @property
    def is_3x3(self) -> bool:
        """Whether it is the 3 by 3 convolution that keeps the height and width."""
        return (self.kernel, self.stride, self.padding) == ((3, 3), (1, 1), (1, 1, 1, 1))

    @property
    def padded_size(self) -> Pair:
        left, right, top, bottom = self.padding
        return self.size[0] + top + bottom, self.size[1] + left + right

    @property
    def convolved_size(self) -> Pair:
        """The height and width before any pooling."""
        axes = zip(self.padded_size, self.kernel, self.stride, strict=True)
        height, width = ((size - kernel) // stride + 1 for size, kernel, stride in axes)
        return height, width

    @property
    def output_size(self) -> Pair:
        height, width = self.convolved_size
        return ((height + 1) // 2, (width + 1) // 2) if self.pool else (height, width)
