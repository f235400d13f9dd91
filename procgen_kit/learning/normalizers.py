"""Running statistics for observations, rewards and values."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from procgen_kit.environments.spaces import space_tree
from procgen_kit.trees import Tree, leaves, tree_map

_LIMIT = 10.0
"""Standardised observations and scaled rewards are clipped to this size."""


def clipped(rewards: Tensor, clip: bool | float | None) -> Tensor:
    """Return the rewards' signs if `clip` is true, or clip them to ±`clip` if it is a number."""
    if not clip:
        return rewards
    return rewards.sign() if clip is True else rewards.clamp(-clip, clip)


class RunningMoments(nn.Module):
    """The mean and variance of all samples so far, merged batch by batch."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Keep the moments in `float32` on MPS, which has no `float64`."""
        is_mps = fn(torch.zeros(())).device.type == "mps"
        convert = (lambda tensor: fn(tensor.float())) if is_mps else fn
        return super()._apply(convert, recurse)

    @property
    def deviation(self) -> Tensor:
        return (self.variance + 1e-8).sqrt().float()

    def update(self, samples: Tensor) -> None:
        """`samples` is `[sample, *shape]`."""
        if not len(samples):
            return
        for chunk in samples.split(
            max(1, 2**22 // self.mean.numel())
        ):  # Frames as doubles are big.
            variance, mean = torch.var_mean(chunk.to(self.mean.dtype), dim=0, correction=0)
            self.count += len(chunk)
            share, shift = len(chunk) / self.count, mean - self.mean
            self.mean += share * shift
            self.variance.lerp_(variance, share).add_(share * (1 - share) * shift**2)


def _all(observations: Tree) -> Tree:
    return observations


class ObservationNormalizer(nn.Module):
    """Standardises each Box of an observation. It is part of the policy, so rollout has it too."""

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        self.select: Callable[[Tree], Tree] = _all
        """From a batch of the env's observations, those that this layer is given."""
        self._spaces = space_tree(space)
        boxes = [leaf for leaf in leaves(self._spaces) if isinstance(leaf, spaces.Box)]
        self.moments = nn.ModuleList(RunningMoments(box.shape) for box in boxes)

    def forward(self, observations: Tree) -> Tree:
        def standardize(moments: RunningMoments, values: Tensor) -> Tensor:
            centred = values.float() - moments.mean.float()
            return (centred / moments.deviation).clamp(-_LIMIT, _LIMIT)

        return self._for_each_box(standardize, observations)

    def update(self, observations: Tree) -> None:
        self._for_each_box(RunningMoments.update, self.select(observations))

    def _for_each_box(self, function: Any, observations: Tree) -> Tree:
        moments = iter(self.moments)

        def visit(space: Space[Any], values: Tensor) -> Any:
            return function(next(moments), values) if isinstance(space, spaces.Box) else values

        return tree_map(visit, self._spaces, observations)


class RewardScaler(nn.Module):
    """Divides rewards by the deviation of each env's running discounted return.

    Where the envs share several games, each game has a deviation of its own.
    """

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.moments = RunningMoments()
        self.game_moments = nn.ModuleDict()
        """By game id. A game is added when it is first seen."""
        self._returns: dict[int, Tensor] = {}  # Belongs to episodes in flight, so it is not saved.

    def forward(
        self, rewards: Tensor, ended: Tensor, source: int = 0, game_ids: Tensor | None = None
    ) -> Tensor:
        """The tensors begin `[time, env]`, and continue the previous call's with this `source`."""
        ended = ended.view(*ended.shape, *[1] * (rewards.ndim - 2))
        running = self._returns.get(source)
        if running is None or running.shape != rewards.shape[1:]:
            running = torch.zeros_like(rewards[0])
        returns = torch.empty_like(rewards)
        for time, goes_on in enumerate(~ended):
            returns[time] = self.gamma * running + rewards[time]
            running = returns[time] * goes_on
        self._returns[source] = running
        if game_ids is None:
            self.moments.update(returns.flatten())
            return (rewards / self.moments.deviation).clamp(-_LIMIT, _LIMIT)
        deviations = torch.empty_like(rewards)
        for game in game_ids.unique():
            moments, is_its = self._moments_of(str(int(game))), game_ids == game
            moments.update(returns[is_its].flatten())
            deviations[is_its] = moments.deviation
        return (rewards / deviations).clamp(-_LIMIT, _LIMIT)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        self.game_moments.clear()
        for key in state_dict:
            if key.startswith("game_moments."):
                self._moments_of(key.split(".")[1])
        return super().load_state_dict(state_dict, *args, **kwargs)

    def _moments_of(self, game: str) -> RunningMoments:
        if game not in self.game_moments:
            self.game_moments[game] = RunningMoments().to(self.moments.mean.device)
        return cast(RunningMoments, self.game_moments[game])


class ValueHead(nn.Module):
    """A linear value, learnt in standard units once `rescale` has seen some targets.

    Rescaling preserves the predictions, as in PopArt (van Hasselt et al., 2016).
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, 1)
        nn.init.orthogonal_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)
        self.moments = RunningMoments()
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        """Values `[batch]`, in the units of the rewards. Divide errors by `scale`."""
        return torch.addcmul(self.mean, self.linear(features).squeeze(-1), self.scale)

    @torch.no_grad()
    def rescale(self, targets: Tensor) -> None:
        self.moments.update(targets.flatten())
        mean, scale = self.moments.mean.float(), self.moments.deviation.clamp(min=1e-2)
        self.linear.weight.mul_(self.scale / scale)
        self.linear.bias.mul_(self.scale).add_(self.mean - mean).div_(scale)
        self.mean.copy_(mean)
        self.scale.copy_(scale)
