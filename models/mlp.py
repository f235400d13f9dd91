"""Fully connected layers over any observation."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from pydantic import PositiveInt
from torch import Tensor, nn

from procgen_kit.api import (
    Activation,
    Options,
    Tree,
    dense_layers,
    is_image,
    leaves,
    register_model,
    space_tree,
    tree_map,
)


class MLPOptions(Options):
    fcnet_hiddens: list[PositiveInt] = [256, 256]
    """The width of each layer."""
    fcnet_activation: Activation = "tanh"
    """What follows each layer."""


def as_vector(space: Any, values: Tensor) -> Tensor:
    """`[batch, size]`: discrete values one-hot, pixels from 0 to 1, and the rest as they are."""
    flat = values.reshape(values.shape[0], -1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        starts = np.ravel(space.start).tolist()
        columns = [each - at for each, at in zip(flat.long().unbind(1), starts, strict=True)]
        one_hot = list(map(nn.functional.one_hot, columns, np.ravel(sizes).tolist()))
        return torch.cat(one_hot, 1).float()
    return flat / 255 if flat.dtype == torch.uint8 and is_image(space) else flat.float()


@register_model("mlp", MLPOptions)
class MLP(nn.Module):
    """A multi-layer perceptron. It flattens and joins the parts of an observation."""

    has_static_graph = True
    """`forward` has no side effect and no branch that varies, so one trace can stand for it."""

    def __init__(self, observation_space: Space[Any], options: MLPOptions) -> None:
        super().__init__()
        self.spaces = space_tree(observation_space)
        width = spaces.flatdim(observation_space)
        self.layers = nn.Sequential(
            *dense_layers(width, options.fcnet_hiddens, options.fcnet_activation)
        )

    def forward(self, observations: Tree) -> Tensor:
        parts = leaves(tree_map(as_vector, self.spaces, observations))
        features: Tensor = self.layers(parts[0] if len(parts) == 1 else torch.cat(parts, 1))
        return features
