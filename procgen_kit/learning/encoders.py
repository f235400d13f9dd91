"""Encoders for observations that hold images in any layout, alone or beside other parts."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from procgen_kit.environments.images import has_range, holds_pixels, image_axes, image_shape
from procgen_kit.environments.spaces import examples, space_tree
from procgen_kit.learning.blocks import dense_layers
from procgen_kit.trees import Tree, leaves, to_tensors, tree_map

FactoryT = TypeVar("FactoryT", bound=Callable[..., Any])
_JOINT_WIDTH = 256


def image_model(factory: FactoryT) -> FactoryT:
    """Mark a model that reads one `[height, width, channel]` image.

    It then gets images of other layouts in that one, and in a Dict or Tuple each gets a copy of it.
    """
    factory.is_image_model = True  # type: ignore[attr-defined]
    return factory


class ChannelsLast(nn.Module):
    """Brings a batch of images to `[batch, height, width, channel]`, with frames as channels."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.axes = (0, *(axis + 1 for axis in image_axes(space)))
        self.shape = image_shape(space)
        self.divides = space.low.dtype.kind == "f" and has_range(space, 0, 255)

    def forward(self, images: Tensor) -> Tensor:
        images = images.permute(self.axes).reshape(-1, *self.shape).contiguous()
        return images / 255 if self.divides else images


class CombinedEncoder(nn.Module):
    """Encodes each image apart and the other parts together, then joins them in one dense layer."""

    def __init__(
        self, space: Space[Any], images: dict[int, nn.Module], rest: nn.Module | None
    ) -> None:
        """`images` has the encoder of each image, by its place among the space's leaves."""
        super().__init__()
        self.structure = tree_map(lambda _: None, space_tree(space))
        self.places, self.images, self.rest = list(images), nn.ModuleList(images.values()), rest
        with torch.no_grad():
            width = self.eval()._features(to_tensors(examples(space, 2))).shape[1]
        is_alone = len(images) == 1 and rest is None
        self.joint = nn.Sequential(*dense_layers(width, [] if is_alone else [_JOINT_WIDTH], "relu"))
        self.train()

    def _features(self, observations: Tree) -> Tensor:
        parts = leaves(tree_map(lambda _, part: part, self.structure, observations))
        features = [image(parts[at]) for at, image in zip(self.places, self.images, strict=True)]
        if self.rest is not None:
            features.append(
                self.rest(tuple(p for at, p in enumerate(parts) if at not in self.places))
            )
        return torch.cat(features, 1)

    def forward(self, observations: Tree) -> Tensor:
        features: Tensor = self.joint(self._features(observations))
        return features


def is_convolvable(space: Space[Any]) -> bool:
    """Return whether a model that was chosen for images should read this part as one."""
    return holds_pixels(space) or (isinstance(space, spaces.Box) and len(space.shape) in (3, 4))


def encoder_per_image(
    space: Space[Any],
    make_image_model: Callable[[spaces.Box], nn.Module],
    make_mlp: Callable[[Space[Any]], nn.Module],
    is_image: Callable[[Space[Any]], bool] = is_convolvable,
) -> nn.Module:
    """Return a model with an image model for each image in `space`, and one MLP for the rest."""
    parts = leaves(space_tree(space))
    images = {
        at: _in_any_layout(part, make_image_model)
        for at, part in enumerate(parts)
        if is_image(part)
    }
    if not images:
        return make_mlp(space)
    if isinstance(space, spaces.Box):
        return images[0]
    rest = [part for at, part in enumerate(parts) if at not in images]
    return CombinedEncoder(space, images, make_mlp(spaces.Tuple(rest)) if rest else None)


def _in_any_layout(space: spaces.Box, make: Callable[[spaces.Box], nn.Module]) -> nn.Module:
    arrange = ChannelsLast(space)
    if arrange.axes == (0, 1, 2, 3) and not arrange.divides:
        return make(space)
    dtype: Any = space.dtype
    low, high = (0, 1) if arrange.divides else (np.min(space.low), np.max(space.high))
    return nn.Sequential(arrange, make(spaces.Box(low, high, arrange.shape, dtype)))
