"""Random changes to batches of `uint8` frames, on whichever device they are.

Each sample gets its own change, and all the frames of a stack get the same one.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any, Literal

import torch
from gymnasium import Space
from torch import Tensor

from procgen_kit.api import InputError, Tree, is_image, leaves, space_tree, tree_map

Augmentation = Literal["crop", "translate", "cutout", "color"]
_REACH = 4


def _shifted(frames: Tensor) -> tuple[Tensor, Tensor]:
    """With the edge pixels repeated, and where the picture does not reach."""
    count, height, width, _ = frames.shape
    shifts = torch.randint(-_REACH, _REACH + 1, (2, count, 1), device=frames.device)
    rows = (torch.arange(height, device=frames.device) + shifts[0])[:, :, None]
    columns = (torch.arange(width, device=frames.device) + shifts[1])[:, None, :]
    inside = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
    samples = torch.arange(count, device=frames.device)[:, None, None]
    return frames[samples, *inside], ((inside[0] != rows) | (inside[1] != columns))[..., None]


def crop(frames: Tensor) -> Tensor:
    """Pad by repeating the edge, and cut out a window of the old size."""
    return _shifted(frames)[0]


def translate(frames: Tensor) -> Tensor:
    """Move the picture over a black ground."""
    moved, outside = _shifted(frames)
    return moved.masked_fill_(outside, 0)


def cutout(frames: Tensor) -> Tensor:
    """Cover a rectangle, of up to 0.4 of each side, in one colour."""
    count, device, covered = len(frames), frames.device, []
    for size in frames.shape[1:3]:
        side = size * (0.15 + 0.25 * torch.rand(count, 1, device=device))
        offsets = torch.arange(size, device=device) - (size - side) * torch.rand_like(side)
        covered.append((offsets >= 0) & (offsets < side))
    colour = _per_channel(torch.rand(count, 3, device=device) * 256, frames).to(torch.uint8)
    return torch.where((covered[0][:, :, None] & covered[1][:, None, :])[..., None], colour, frames)


def color(frames: Tensor) -> Tensor:
    """Change the gain and the level of each colour."""
    noise = 2 * torch.rand(2, len(frames), 3, device=frames.device) - 1
    gain, level = _per_channel(1 + 0.4 * noise[0], frames), _per_channel(25 * noise[1], frames)
    return torch.addcmul(level, frames, gain).clamp_(0, 255).to(torch.uint8)


def _per_channel(values: Tensor, frames: Tensor) -> Tensor:
    channels = frames.shape[-1]
    spread = values[:, :1].expand(-1, channels) if channels % 3 else values.tile(channels // 3)
    return spread[:, None, None]


_BY_NAME = {"crop": crop, "translate": translate, "cutout": cutout, "color": color}


def augment(observations: Tree, names: Sequence[Augmentation]) -> Tree:
    """Applies each in turn to every array of frames, which may have a time axis."""

    def change(part: Tensor) -> Tensor:
        if part.dtype != torch.uint8 or part.ndim < 4:
            return part
        frames = part.flatten(0, -4)
        for name in names:
            frames = _BY_NAME[name](frames)
        return frames.reshape(part.shape)

    return tree_map(change, observations)


def require_images(space: Space[Any], key: str) -> None:
    if not any(map(is_image, leaves(space_tree(space)))):
        raise InputError(f"config.{key}: needs observations that are images, not {space}.")


class Bandit:
    """Picks the arm with the highest upper confidence bound on its recent returns."""

    def __init__(self, arms: int, exploration: float, window: int = 10) -> None:
        self.exploration, self.counts = exploration, [0] * arms
        self.returns: list[deque[float]] = [deque(maxlen=window) for _ in range(arms)]
        self.last: int | None = None

    def choose(self, latest_return: float) -> int:
        """`latest_return` is credited to the previous choice, which shaped the policy."""
        if self.last is not None:
            self.returns[self.last].append(latest_return)

        def bound(arm: int) -> float:
            if not self.counts[arm]:
                return math.inf
            bonus = math.sqrt(math.log(sum(self.counts)) / self.counts[arm])
            return sum(self.returns[arm]) / len(self.returns[arm]) + self.exploration * bonus

        self.last = max(range(len(self.counts)), key=bound)
        self.counts[self.last] += 1
        return self.last

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self.counts, "returns": self.returns, "last": self.last}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["counts"]) == len(self.counts):
            vars(self).update(state)
