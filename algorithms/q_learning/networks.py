"""Heads that give a value, or a distribution of values, to each discrete action."""

import math
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from procgen_kit.api import InputError


def choices_in(space: Space[Any]) -> list[int]:
    """How many options each branch of the action has."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return list(space.nvec.flatten().tolist())
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    raise InputError(f"Q-learning needs Discrete or MultiDiscrete actions, not {space}. Try SAC.")


class NoisyLinear(nn.Linear):
    """With factorised noise of a learnt size on its weights (Fortunato et al., 2018)."""

    noise_in: Tensor
    noise_out: Tensor

    def __init__(self, inputs: int, outputs: int, sigma0: float) -> None:
        super().__init__(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, sigma0 / inputs**0.5))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, sigma0 / inputs**0.5))
        self.register_buffer("noise_in", torch.zeros(inputs), persistent=False)
        self.register_buffer("noise_out", torch.zeros(outputs), persistent=False)

    def draw_noise(self, is_on: bool) -> None:
        for noise in (self.noise_in, self.noise_out):
            if is_on:
                noise.copy_(noise.normal_().sign() * noise.abs().sqrt())
            else:
                noise.zero_()

    def forward(self, input: Tensor) -> Tensor:
        spread = nn.functional.linear(input * self.noise_in, self.weight_sigma, self.bias_sigma)
        return torch.addcmul(super().forward(input), spread, self.noise_out)


class QHead(nn.Module):
    """From features to `[..., branch, option, atom]`. A short branch is padded with options."""

    is_option: Tensor

    def __init__(
        self,
        width: int,
        choices: list[int],
        hiddens: list[int],
        dueling: bool,
        atoms: int = 1,
        sigma0: float | None = None,
    ) -> None:
        super().__init__()

        def stream(outputs: int) -> nn.Module:
            layers: list[nn.Module] = []
            for sizes in zip([width, *hiddens], [*hiddens, outputs], strict=True):
                layers += [nn.ReLU(), NoisyLinear(*sizes, sigma0) if sigma0 else nn.Linear(*sizes)]
            return nn.Sequential(*layers[1:])

        self.shape, self.is_padded = (len(choices), max(choices), atoms), len(set(choices)) > 1
        self.advantages = stream(math.prod(self.shape))
        self.value = stream(atoms) if dueling else None
        is_option = torch.arange(max(choices)) < torch.tensor(choices)[:, None]
        self.register_buffer("is_option", is_option, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        outputs: Tensor = self.advantages(features).unflatten(-1, self.shape)
        if self.value is None:
            return outputs
        if self.is_padded:
            shares = (self.is_option / self.is_option.sum(1, keepdim=True))[..., None]
            mean = (outputs * shares).sum(-2, keepdim=True)
        else:
            mean = outputs.mean(-2, keepdim=True)
        return outputs + (self.value(features)[..., None, None, :] - mean)  # type: ignore[no-any-return]

    def masked(self, q: Tensor) -> Tensor:
        """Values `[..., branch, option]` in which no padding can be the best."""
        return q.masked_fill(~self.is_option, -torch.inf) if self.is_padded else q


def of_actions(outputs: Tensor, actions: Tensor) -> Tensor:
    """`[..., branch, atom]` of `QHead`'s outputs, for actions `[..., branch]`."""
    index = actions[..., None, None].expand(*actions.shape, 1, outputs.shape[-1])
    return outputs.gather(-2, index).squeeze(-2)


def project(chances: Tensor, support: Tensor, rewards: Tensor, discounts: Tensor) -> Tensor:
    """The distribution of reward plus discounted value, on `support` (Bellemare et al., 2017).

    Each atom's mass is split between the two nearest atoms. `chances` is `[batch, atom]`.
    """
    moved = torch.addcmul(rewards[:, None], discounts[:, None], support)
    last = len(support) - 1
    place = ((moved - support[0]) * (last / (support[-1] - support[0]))).clamp(0, last)
    lower = place.long().clamp(0, last - 1)
    upper_mass = chances * (place - lower)
    projected = torch.zeros_like(chances).scatter_add_(1, lower, chances - upper_mass)
    return projected.scatter_add_(1, lower + 1, upper_mass)
