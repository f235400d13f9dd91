"""Experience as dense tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from procgen_kit.learning.devices import send
from procgen_kit.learning.peers import agreed
from procgen_kit.trees import Tree, take, to_arrays, tree_map


@dataclass(frozen=True)
class Batch:
    """Each env's consecutive transitions, `[time, env, ...]`. An episode's end is no gap."""

    observations: Tree
    """`[time + 1, env, ...]`. After an episode's end comes the next one's first observation."""
    actions: Tree
    rewards: Tensor
    """With an `AgentSpace`, `[time, env, agent]`."""
    terminated: Tensor
    truncated: Tensor
    """A time-out. Never true together with `terminated`."""
    extras: dict[str, Tree]
    """What the policy recorded with each action."""
    timeout_observations: Tree
    """`[time-outs, ...]`: the last observation of each, in the order of `truncated.nonzero()`."""
    source: int = 0
    """Where runners deliver one by one: which it is, and so which batch it continues."""
    game_ids: Tensor | None = None
    """Where the envs share several Procgen games: each step's, as its index among the 16."""

    @property
    def size(self) -> int:
        return self.terminated.numel()

    @property
    def ended(self) -> Tensor:
        return self.terminated | self.truncated

    def to(self, device: torch.device) -> "Batch":
        """Return the batch on `device`. On MPS, which lacks `float64`, that becomes `float32`."""
        if self.rewards.device == device:
            return self

        def move(tensor: Tensor) -> Tensor:
            is_too_wide = device.type == "mps" and tensor.dtype == torch.float64
            return (tensor.float() if is_too_wide else tensor).to(device)

        return replace(self, **tree_map(move, self._tensors()))

    def _tensors(self) -> dict[str, Tree]:
        return {k: value for k, value in vars(self).items() if k != "source" and value is not None}

    def next_observations(self) -> Tree:
        """Return the observation that each transition led to, `[time, env, ...]`.

        The one after a terminal step is not recorded, so the step's own stands in. Mask those
        with `terminated` before a model of the dynamics is trained on them.
        """

        def following(observations: Tensor, at_timeouts: Tensor) -> Tensor:
            after = observations[1:].clone()
            after[self.terminated] = observations[:-1][self.terminated]
            after[self.truncated] = at_timeouts
            return after

        return tree_map(following, self.observations, self.timeout_observations)

    def next_values(self, values: Tensor, value_of: Callable[[Tree], Tensor]) -> Tensor:
        """The value of the state that each transition led to, given `values` of those it left.

        That is 0 at a true end, and the value of the episode's last observation at a time-out.
        """
        following = torch.cat([values[1:], value_of(take(self.observations, -1))[None]])
        if self.truncated.any():
            following[self.truncated] = value_of(self.timeout_observations)
        return following.masked_fill(self.terminated, 0)

    def _first(self, steps: int) -> "Batch":
        return replace(
            Batch(**take(self._tensors(), slice(steps))),
            observations=take(self.observations, slice(steps + 1)),
            timeout_observations=take(
                self.timeout_observations, slice(int(self.truncated[:steps].sum()))
            ),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Ray moves arrays through shared memory, whereas it would pickle tensors.
        return _from_arrays, (to_arrays(self._tensors()), self.source)


def _from_arrays(arrays: Tree, source: int) -> Batch:
    return Batch(**tree_map(torch.tensor, arrays), source=source)


def join(batches: Sequence[Batch]) -> Batch:
    """Put several runners' batches side by side, cut to the length of the shortest."""
    if len(batches) == 1:
        return batches[0]
    steps = min(len(batch.rewards) for batch in batches)
    parts = [batch._first(steps)._tensors() for batch in batches]
    last = tree_map(lambda *each: torch.cat(each), *(p.pop("timeout_observations") for p in parts))
    times = torch.cat([part["truncated"].nonzero()[:, 0] for part in parts])
    return Batch(
        **tree_map(lambda *each: torch.cat(each, dim=1), *parts),
        timeout_observations=take(last, times.argsort(stable=True)),
    )


def chain(batches: Sequence[Batch]) -> Batch:
    """Put several runners' columns of whole episodes end to end."""
    parts = [batch._tensors() for batch in batches]
    for part in parts[:-1]:
        part["observations"] = take(part["observations"], slice(-1))
    return Batch(**tree_map(lambda *each: torch.cat(each), *parts))


def flatten_time(tree: Tree) -> Tree:
    """`[time, env, ...]` as `[time * env, ...]`, without a copy."""
    return tree_map(lambda tensor: tensor.flatten(0, 1), tree)


def minibatch_indices(count: int, size: int, device: torch.device) -> tuple[Tensor, ...]:
    """One shuffled pass over `count` samples, in equal parts of at most `size`."""
    return agreed(send(torch.randperm(count), device)).tensor_split(-(-count // size))
