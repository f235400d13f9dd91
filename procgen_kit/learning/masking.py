"""Invalid action masking (Huang and Ontañón, 2022) for logits and Q-values."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from procgen_kit.environments.masks import MaskedSpace, action_sizes, at_path, legal_flags
from procgen_kit.errors import InputError
from procgen_kit.trees import Tree, leaves, tree_map

ILLEGAL_LOGIT = -1e8
"""Its probability is exactly 0. Unlike -inf, it leaves entropies and KL divergences finite."""


class Masking:
    """Applies the masks in a batch of observations. Without masks it changes nothing."""

    def __init__(self, observation_space: Space[Any]) -> None:
        self.space = observation_space if isinstance(observation_space, MaskedSpace) else None

    def logits(self, logits: Tensor, observations: Tree) -> Tensor:
        """Return logits `[..., option]` that give each illegal option no probability."""
        if self.space is None:
            return logits
        if observations is None:
            raise InputError(
                "this env has action masks, so call action_parameters(features, observations)."
            )
        return logits.masked_fill(~self._legal(observations, logits.ndim - 1), ILLEGAL_LOGIT)

    def q_values(self, q: Tensor, observations: Tree) -> Tensor:
        """Return Q-values `[..., branch, option]` with -inf for each illegal option."""
        if self.space is None:
            return q
        sizes = action_sizes(self.space.action_space)
        illegal = (~self._legal(observations, q.ndim - 2)).float().split(sizes, -1)
        padded = [
            nn.functional.pad(part, (0, max(sizes) - size))
            for part, size in zip(illegal, sizes, strict=True)
        ]
        is_barred = torch.stack(padded, -2) > 0
        # The last observation of a time-out may allow nothing, and still needs a finite value.
        return q.masked_fill(is_barred & ~(is_barred | (q == -torch.inf)).all(-1, True), -torch.inf)

    def _legal(self, observations: Tree, leading_axes: int) -> Tensor:
        assert self.space is not None
        masks = at_path(observations, self.space.path)
        rows = tree_map(lambda part: part.flatten(0, leading_axes - 1), masks)
        legal: Tensor = legal_flags(rows, self.space.action_space)
        return legal.reshape(*leaves(masks)[0].shape[:leading_axes], -1)
