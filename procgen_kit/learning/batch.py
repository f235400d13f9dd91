"""Experience as dense tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from procgen_kit.learning.peers import agreed
from procgen_kit.trees import Tree, take, to_arrays, tree_map


@dataclass(frozen=True)
class Batch:
    """Each env's consecutive transitions, `[time, env, ...]`. An episode's end is no gap."""

    observations: Tree
    """`[time + 1, env, ...]`. After an episode's end comes the next one's first observation."""
    actions: Tree
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    """A time-out. Never true together with `terminated`."""
    extras: dict[str, Tree]
    """What the policy recorded with each action."""
    timeout_observations: Tree
    """`[time-outs, ...]`: the last observation of each, in the order of `truncated.nonzero()`."""

    @property
    def size(self) -> int:
        return self.rewards.numel()

    @property
    def ended(self) -> Tensor:
        return self.terminated | self.truncated

    def to(self, device: torch.device) -> "Batch":
        return Batch(**tree_map(lambda tensor: tensor.to(device), vars(self)))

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
            Batch(**take(vars(self), slice(steps))),
            observations=take(self.observations, slice(steps + 1)),
            timeout_observations=take(
                self.timeout_observations, slice(int(self.truncated[:steps].sum()))
            ),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Ray moves arrays through shared memory, whereas it would pickle tensors.
        return _from_arrays, (to_arrays(vars(self)),)


def _from_arrays(arrays: Tree) -> Batch:
    return Batch(**tree_map(torch.tensor, arrays))


def join(batches: Sequence[Batch]) -> Batch:
    """Several runners' batches side by side, cut to the length of the shortest."""
    if len(batches) == 1:
        return batches[0]
    steps = min(len(batch.rewards) for batch in batches)
    parts = [dict(vars(batch._first(steps))) for batch in batches]
    last = tree_map(lambda *each: torch.cat(each), *(p.pop("timeout_observations") for p in parts))
    times = torch.cat([part["truncated"].nonzero()[:, 0] for part in parts])
    return Batch(
        **tree_map(lambda *each: torch.cat(each, dim=1), *parts),
        timeout_observations=take(last, times.argsort(stable=True)),
    )


def flatten_time(tree: Tree) -> Tree:
    """`[time, env, ...]` as `[time * env, ...]`, without a copy."""
    return tree_map(lambda tensor: tensor.flatten(0, 1), tree)


def minibatch_indices(count: int, size: int, device: torch.device) -> tuple[Tensor, ...]:
    """One shuffled pass over `count` samples, in equal parts of at most `size`."""
    return agreed(torch.randperm(count).to(device)).tensor_split(-(-count // size))
