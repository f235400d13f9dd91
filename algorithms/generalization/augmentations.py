"""Data augmentation of `uint8` frames on their own device, and UCB-DrAC's choice among them.

An augmentation maps `[sample, height, width, channel]` to the same shape. The channels are one or
more RGB frames. Each sample gets its own random draw, which all of its frames share.
"""

import functools
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from gymnasium import Space
from torch import Tensor
from torch.nn import functional

from procgen_kit.api import (
    InputError,
    Tree,
    holds_pixels,
    image_shape,
    is_image,
    leaves,
    space_tree,
    tree_map,
)

Augmentation = Literal[
    "crop",
    "translate",
    "cutout",
    "cutout_black",
    "color",
    "color_jitter",
    "grayscale",
    "random_conv",
    "flip",
    "rotate",
]
PAD = 4
_LUMA = (0.299, 0.587, 0.114)


def _shifted(frames: Tensor, pad: int) -> tuple[Tensor, Tensor]:
    """Return the shifted frames with their edge repeated, and the mask of that padding."""
    count, height, width, _ = frames.shape
    shifts = torch.randint(-pad, pad + 1, (2, count, 1), device=frames.device)
    rows = (torch.arange(height, device=frames.device) + shifts[0])[:, :, None]
    columns = (torch.arange(width, device=frames.device) + shifts[1])[:, None, :]
    inside = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
    samples = torch.arange(count, device=frames.device)[:, None, None]
    return frames[samples, *inside], ((inside[0] != rows) | (inside[1] != columns))[..., None]


def crop(frames: Tensor, pad: int = PAD) -> Tensor:
    """Pad each side by repeating the edge, and take a random window of the original size."""
    return _shifted(frames, pad)[0]


def translate(frames: Tensor, pad: int = PAD) -> Tensor:
    """Pad each side with black, and take a random window of the original size."""
    moved, outside = _shifted(frames, pad)
    return moved.masked_fill_(outside, 0)


def _rectangles(frames: Tensor) -> Tensor:
    """Return a mask `[sample, height, width, 1]` that spans 0.15 to 0.4 of each side."""
    covered = []
    for size in frames.shape[1:3]:
        side = size * (0.15 + 0.25 * torch.rand(len(frames), 1, device=frames.device))
        offsets = torch.arange(size, device=frames.device) - (size - side) * torch.rand_like(side)
        covered.append((offsets >= 0) & (offsets < side))
    return (covered[0][:, :, None] & covered[1][:, None, :])[..., None]


def cutout(frames: Tensor) -> Tensor:
    """Cover a random rectangle in a random colour. DrAC's paper calls this cutout-color."""
    covered, rgb = _rectangles(frames), torch.rand(len(frames), 3, device=frames.device) * 256
    return torch.where(covered, _per_channel(rgb, frames).to(torch.uint8), frames)


def cutout_black(frames: Tensor) -> Tensor:
    """Cover a random rectangle in black. DrAC's paper calls this cutout."""
    return frames.masked_fill(_rectangles(frames), 0)


def color(frames: Tensor) -> Tensor:
    """Scale red, green and blue by 0.6 to 1.4 each, and shift each by up to 25."""
    noise = 2 * torch.rand(2, len(frames), 3, device=frames.device) - 1
    gain, level = _per_channel(1 + 0.4 * noise[0], frames), _per_channel(25 * noise[1], frames)
    return torch.addcmul(level, frames, gain).clamp_(0, 255).to(torch.uint8)


def color_jitter(frames: Tensor) -> Tensor:
    """Scale contrast, brightness and saturation by 0.6 to 1.4 each, and turn the hue."""
    draws = torch.rand(4, len(frames), 1, 1, 1, 1, device=frames.device)
    (contrast, brightness, saturation), turn = 0.6 + 0.8 * draws[:3], draws[3]
    rgb = _rgb(frames)
    rgb = rgb.mean((1, 2, 3), keepdim=True).lerp(rgb, contrast).clamp_(0, 255)

    value, largest = rgb.max(-1, keepdim=True)
    chroma = value - rgb.amin(-1, keepdim=True)
    lean = rgb.gather(-1, (largest + 1) % 3) - rgb.gather(-1, (largest + 2) % 3)
    hue = 2 * largest + lean / chroma.clamp(min=1e-6) + 6 * turn  # In sixths of the circle.
    saturation = (saturation * chroma / value.clamp(min=1e-6)).clamp(max=1)
    value = (brightness * value).clamp(max=255)

    sector = (hue + hue.new_tensor([5, 3, 1])) % 6
    return _pixels(value * (1 - saturation * torch.minimum(sector, 4 - sector).clamp_(0, 1)))


def grayscale(frames: Tensor) -> Tensor:
    """Replace red, green and blue by their luma."""
    rgb = _rgb(frames)
    return _pixels((rgb @ rgb.new_tensor(_LUMA))[..., None].expand_as(rgb))


def random_conv(frames: Tensor) -> Tensor:
    """Apply a 3 × 3 convolution with normal weights, and stretch the result over 0 to 255."""
    count, kernels = len(frames), torch.randn(len(frames) * 3, 3, 3, 3, device=frames.device)
    images = _rgb(frames).permute(3, 0, 4, 1, 2).flatten(1, 2)  # One group for each sample.
    mixed = functional.conv2d(images, kernels, padding=1, groups=count)
    mixed = mixed.unflatten(1, (count, 3)).permute(1, 3, 4, 0, 2)
    mixed = mixed - mixed.amin((1, 2, 3, 4), keepdim=True)
    return _pixels(mixed * (255 / mixed.amax((1, 2, 3, 4), keepdim=True).clamp(min=1e-6)))


def flip(frames: Tensor) -> Tensor:
    """Mirror half of the samples top to bottom, as DrAC's authors' code does."""
    is_flipped = torch.rand(len(frames), 1, 1, 1, device=frames.device) < 0.5
    return torch.where(is_flipped, frames.flip(1), frames)


def rotate(frames: Tensor) -> Tensor:
    """Rotate square frames by 0, 90, 180 or 270 degrees."""
    turns, rotated = torch.randint(4, (len(frames), 1, 1, 1), device=frames.device), frames
    for each in range(1, 4):
        rotated = torch.where(turns == each, frames.rot90(each, (1, 2)), rotated)
    return rotated


def _rgb(frames: Tensor) -> Tensor:
    """Return floats `[sample, height, width, frame, 3]`. `_pixels` is the inverse."""
    return torch.unflatten(frames, -1, (-1, 3)).float()


def _pixels(rgb: Tensor) -> Tensor:
    return rgb.round().to(torch.uint8).flatten(-2)


def _per_channel(rgb: Tensor, frames: Tensor) -> Tensor:
    return rgb.tile(frames.shape[-1] // 3)[:, None, None]


def _by_name(pad: int) -> dict[str, Callable[[Tensor], Tensor]]:
    unpadded = (cutout, cutout_black, color, color_jitter, grayscale, random_conv, flip, rotate)
    return {each.__name__: each for each in unpadded} | {
        each.__name__: functools.partial(each, pad=pad) for each in (crop, translate)
    }


def augment(
    observations: Tree,
    names: Sequence[Augmentation],
    space: Space[Any] | None = None,
    pad: int = PAD,
) -> Tree:
    """Apply the named augmentations in turn to each array of images in `observations`.

    Images are `[sample, height, width, channel]`, or sequences `[sample, time, ...]`, each of
    which gets one draw. `space` is the env's observation space. Pass it for stacked frames: frame
    differences then remain the differences of the augmented frames.
    """
    by_name = _by_name(pad)

    def augmented(part: Tensor, part_space: Any = None) -> Tensor:
        if part_space is None:
            is_picture = part.dtype == torch.uint8 and part.ndim >= 4
        else:
            is_picture = is_image(part_space)
        if not (is_picture and names):
            return part
        has_differences = hasattr(part_space, "to_frames")
        stacks = part_space.to_frames(part) if has_differences else part
        frame_channels = part.shape[-1] // getattr(part_space, "frames", 1)
        is_gray = getattr(part_space, "frame_channels", frame_channels) % 3 != 0
        folded = stacks.reshape(len(part), -1, *part.shape[-3:]).movedim(1, 3)
        frames = folded.flatten(3)  # The steps of a sequence become more frames of one stack.
        frames = frames.repeat_interleave(3, -1) if is_gray else frames
        for name in names:
            frames = by_name[name](frames)
        frames = frames[..., ::3] if is_gray else frames
        stacks = frames.reshape(folded.shape).movedim(3, 1).reshape(part.shape).contiguous()
        return part_space.to_differences(stacks) if has_differences else stacks

    return tree_map(augmented, observations, *([] if space is None else [space_tree(space)]))


def require_images(space: Space[Any], key: str, names: Sequence[Augmentation] = ()) -> None:
    """Raise an InputError about `config.<key>` unless these augmentations suit the space."""
    images = [part for part in leaves(space_tree(space)) if is_image(part)]
    if not images:
        raise InputError(f"config.{key}: needs observations that are images, not {space}.")
    for part in filter(holds_pixels, leaves(space_tree(space))):
        if image_shape(part) != part.shape or not is_image(part):
            raise InputError(
                f"config.{key}: needs uint8 images that are [height, width, channel], not {part}."
            )
    if "rotate" in names and any(image.shape[0] != image.shape[1] for image in images):
        raise InputError(f"config.{key}: rotate needs square images, not {space}. Leave it out.")


class Bandit:
    """Picks the arm with the highest upper confidence bound on its last `window` returns.

    With `try_all_first` each arm is pulled once before any is repeated. Without it, each arm
    starts with a count of 1 and a value of 0, as in UCB-DrAC's authors' code.
    """

    def __init__(
        self, arms: int, exploration: float, window: int = 10, try_all_first: bool = True
    ) -> None:
        self.exploration, self.counts = exploration, [0] * arms
        self.returns: list[deque[float]] = [deque(maxlen=window) for _ in range(arms)]
        self.last: int | None = None
        self.prior_count = 0 if try_all_first else 1

    def choose(self, latest_return: float) -> int:
        """`latest_return` is credited to the previous choice, which shaped the policy."""
        if self.last is not None:
            self.returns[self.last].append(latest_return)

        def bound(arm: int) -> float:
            count, returns = self.counts[arm] + self.prior_count, self.returns[arm]
            if not count:
                return math.inf
            bonus = math.sqrt(math.log(sum(self.counts) + self.prior_count) / count)
            return (sum(returns) / len(returns) if returns else 0) + self.exploration * bonus

        self.last = max(range(len(self.counts)), key=bound)
        self.counts[self.last] += 1
        return self.last

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self.counts, "returns": list(map(list, self.returns)), "last": self.last}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["counts"]) == len(self.counts):
            self.counts, self.last = list(state["counts"]), state["last"]
            self.returns = [deque(each, self.returns[0].maxlen) for each in state["returns"]]
