"""Hybrid actions: a discrete choice, each with continuous parameters of its own.

The space is `Tuple(Discrete(n), Tuple(n Boxes))`. A Box may be empty.
"""

from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from procgen_kit.api import ExploringPolicy, InputError, Schedule, Tree, value_at


class HybridActions(nn.Module):
    """Converts hybrid actions to and from a choice and one flat vector of all parameters."""

    owned: Tensor
    """`[choice, parameter]`: 1 where the parameter belongs to the choice."""

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        match tuple(space) if isinstance(space, spaces.Tuple) else None:
            case (spaces.Discrete() as choice, spaces.Tuple() as boxes) if len(
                boxes
            ) == choice.n and all(
                isinstance(box, spaces.Box) and box.is_bounded() for box in boxes
            ):
                self.sizes = [spaces.flatdim(box) for box in boxes]
            case _:
                raise InputError(
                    "this algorithm needs hybrid actions, Tuple(Discrete(n), Tuple(n bounded"
                    f" Boxes)), not {space}."
                )
        self.choices, self.size = len(self.sizes), sum(self.sizes)
        if not self.size:
            raise InputError("no action has any parameter. Make the space Discrete, and try DQN.")
        owned = torch.eye(self.choices).repeat_interleave(torch.tensor(self.sizes), 1)
        self.register_buffer("owned", owned, persistent=False)

    def pack(self, choices: Tensor, parameters: Tensor) -> Tree:
        return choices, parameters.split(self.sizes, -1)

    def unpack(self, actions: Tree) -> tuple[Tensor, Tensor]:
        return actions[0], torch.cat(actions[1], -1)


def exploring(policy: ExploringPolicy, epsilon: Schedule, like: Tensor) -> Tensor:
    """Draw the ε-greedy mask, in the shape of `like`: true where the action is to be random."""
    chance = 1 if policy.is_warming_up else value_at(epsilon, int(policy.timesteps))
    return torch.rand_like(like) < chance
