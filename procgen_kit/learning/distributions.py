"""Action distributions, each made from one tensor of parameters `[batch, width]`.

torch.distributions costs more per call than a small policy's whole forward pass.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from procgen_kit.errors import InputError


class ActionDistribution(ABC):
    """A family of distributions over one action space. Results are `[batch]`, or actions."""

    width: int
    deviations = 0
    """How many of the parameters, at their end, are the logs of deviations."""

    def tempered(self, parameters: Tensor, temperature: float) -> Tensor:
        """The density to the power of one over `temperature`."""
        return parameters / temperature

    @abstractmethod
    def sample(self, parameters: Tensor) -> Tensor: ...

    @abstractmethod
    def mode(self, parameters: Tensor) -> Tensor: ...

    @abstractmethod
    def log_prob(self, parameters: Tensor, actions: Tensor) -> Tensor: ...

    @abstractmethod
    def entropy(self, parameters: Tensor) -> Tensor: ...

    @abstractmethod
    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        """KL(old ‖ new)."""


class Categorical(ActionDistribution):
    """The parameters are logits."""

    def __init__(self, choices: int) -> None:
        self.width = choices

    def sample(self, parameters: Tensor) -> Tensor:
        noise = torch.empty_like(parameters).exponential_()
        return (parameters.softmax(-1) / noise).argmax(-1)

    def mode(self, parameters: Tensor) -> Tensor:
        return parameters.argmax(-1)

    def log_prob(self, parameters: Tensor, actions: Tensor) -> Tensor:
        return parameters.log_softmax(-1).gather(-1, actions[..., None]).squeeze(-1)

    def entropy(self, parameters: Tensor) -> Tensor:
        logs = parameters.log_softmax(-1)
        return -(logs.exp() * logs).sum(-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        logs = old.log_softmax(-1)
        return (logs.exp() * (logs - new.log_softmax(-1))).sum(-1)


class MultiCategorical(Categorical):
    """Independent choices. The parameters are their logits, end to end."""

    def __init__(self, choices: list[int]) -> None:
        super().__init__(sum(choices))
        self._choices = choices

    def _table(self, parameters: Tensor) -> Tensor:
        """`[batch, choice, option]`, with impossible options where a choice has fewer."""
        most = max(self._choices)
        parts = parameters.split(self._choices, -1)
        pad = torch.nn.functional.pad
        return torch.stack(
            [pad(part, (0, most - part.shape[-1]), value=-1e9) for part in parts], -2
        )

    def sample(self, parameters: Tensor) -> Tensor:
        return super().sample(self._table(parameters))

    def mode(self, parameters: Tensor) -> Tensor:
        return super().mode(self._table(parameters))

    def log_prob(self, parameters: Tensor, actions: Tensor) -> Tensor:
        return super().log_prob(self._table(parameters), actions).sum(-1)

    def entropy(self, parameters: Tensor) -> Tensor:
        return super().entropy(self._table(parameters)).sum(-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        return super().kl(self._table(old), self._table(new)).sum(-1)


class Gaussian(ActionDistribution):
    """Independent normals. The parameters are the means, then the logs of the deviations."""

    def __init__(self, size: int) -> None:
        self.width, self.deviations = 2 * size, size

    def tempered(self, parameters: Tensor, temperature: float) -> Tensor:
        mean, log_std = parameters.chunk(2, -1)
        return torch.cat([mean, log_std + math.log(temperature) / 2], -1)

    def sample(self, parameters: Tensor) -> Tensor:
        mean, log_std = parameters.chunk(2, -1)
        return mean + log_std.exp() * torch.randn_like(mean)

    def mode(self, parameters: Tensor) -> Tensor:
        return parameters.chunk(2, -1)[0]

    def log_prob(self, parameters: Tensor, actions: Tensor) -> Tensor:
        mean, log_std = parameters.chunk(2, -1)
        distance = (actions - mean) / log_std.exp()
        return -(0.5 * distance**2 + log_std + 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self, parameters: Tensor) -> Tensor:
        return (parameters.chunk(2, -1)[1] + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        (old_mean, old_log_std), (mean, log_std) = old.chunk(2, -1), new.chunk(2, -1)
        spread = ((2 * old_log_std).exp() + (old_mean - mean) ** 2) / (2 * log_std).exp()
        return (log_std - old_log_std + 0.5 * (spread - 1)).sum(-1)


def distribution_for(space: Space[Any]) -> ActionDistribution:
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return MultiCategorical(space.nvec.flatten().tolist())
    if isinstance(space, spaces.MultiBinary):
        return MultiCategorical([2] * math.prod(space.shape))
    if isinstance(space, spaces.Box):
        return Gaussian(math.prod(space.shape))
    raise InputError(
        f"this algorithm needs Discrete, MultiDiscrete, MultiBinary or Box actions, not {space}."
    )
