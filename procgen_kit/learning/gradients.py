"""The gradient of a mean loss, computed in pieces that suit the processor.

On a CPU, a whole minibatch of activations overflows the cache, and threads that share one
convolution wait for each other. So the minibatch is cut into micro-batches, and each core works
through its own share of them in a thread. For a loss that `planner` has cleared, the sum is the
same gradient, up to rounding.
"""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from procgen_kit import interruption
from procgen_kit.learning.devices import InBfloat16
from procgen_kit.learning.threads import available, in_threads
from procgen_kit.trees import Tree, take

Loss: TypeAlias = Callable[[Any, Tree], tuple[Tensor, dict[str, Tensor]]]
"""`loss(module, samples)` returns the loss, a scalar, and scalar metrics."""

ERRORS = "errors"
"""A loss may report this for each sample, `[sample]`, instead of as a mean."""
_ACTIVATION_BYTES = 40 << 20
"""A micro-batch keeps at most this much for its backward pass."""
_BYTES_WORTH_A_THREAD = 4 << 20


@dataclass(frozen=True)
class Plan:
    micro_batch_size: int
    threads: int

    def is_whole(self, count: int) -> bool:
        """Whether `count` samples are computed in one piece."""
        return self.threads == 1 and self.micro_batch_size >= count


@dataclass(frozen=True)
class Footprint:
    bytes_per_sample: int
    """What the backward pass keeps."""
    is_random: bool


def make_plan(footprint: Footprint, count: int, size: int | None) -> Plan:
    """Plan for `count` samples from sizes, never timings, so that a seed gives the same sums."""
    each = footprint.bytes_per_sample
    threads = min(available(), each * count // _BYTES_WORTH_A_THREAD)
    fits = 1 << max(3, (_ACTIVATION_BYTES // each).bit_length() - 1)
    # Threads would draw from the one generator in no fixed order.
    return Plan(size or fits, 1 if footprint.is_random else max(1, threads))


def compute(
    module: nn.Module,
    parameters: list[Tensor],
    loss: Loss,
    data: Tree,
    rows: Tensor,
    plan: Plan,
    reached: set[Tensor] | None = None,
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Return the gradient of `loss` over `data[rows]`, and its metrics."""

    def work(replica: nn.Module, share: Tensor) -> tuple[list[Tensor], dict[str, Tensor]]:
        total: tuple[list[Tensor], dict[str, Tensor]] | None = None
        for piece in share.tensor_split(-(-len(share) // plan.micro_batch_size)):
            gradients, report = of_whole(
                replica, parameters, loss, take(data, piece), len(piece) / len(rows), reached
            )
            total = _add(
                total, (own(gradients, parameters) if total is None else gradients, report)
            )
        assert total is not None
        return total

    shares = rows.tensor_split(min(plan.threads, len(rows)))
    if len(shares) == 1:
        return work(module, rows)
    return functools.reduce(_add, in_threads(lambda share: work(replica_of(module), share), shares))


def of_whole(
    module: nn.Module,
    parameters: list[Tensor],
    loss: Loss,
    samples: Tree,
    share: float = 1,
    reached: set[Tensor] | None = None,
) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
    """Return the gradient and metrics of one piece, weighted by its `share` of the minibatch.

    Each tensor that the loss is differentiable in is added to `reached`, if that is given.
    """
    interruption.check()
    value, report = loss(module, samples)
    if reached is not None:
        reached.update(_graph_leaves(value))
    report = {name: mean.detach() for name, mean in {"total_loss": value, **report}.items()}
    if share != 1:
        value = value * share
        report = {name: each if name == ERRORS else each * share for name, each in report.items()}
    return torch.autograd.grad(value, parameters, materialize_grads=True), report


def own(gradients: Sequence[Tensor], parameters: list[Tensor]) -> list[Tensor]:
    """Return gradients that are safe to change in place, and laid out as the parameters are.

    Autograd may return a tensor in another layout, or the same memory twice.
    """
    places = Counter(gradient.untyped_storage().data_ptr() for gradient in gradients)
    return [
        g
        if g.stride() == p.stride() and places[g.untyped_storage().data_ptr()] == 1
        else torch.empty_like(p).copy_(g)
        for g, p in zip(gradients, parameters, strict=True)
    ]


def _add(total: Any, part: Any) -> tuple[list[Tensor], dict[str, Tensor]]:
    if total is None:
        return part[0], part[1]
    torch._foreach_add_(total[0], list(part[0]))
    return total[0], {
        name: torch.cat([value, part[1][name]]) if name == ERRORS else value + part[1][name]
        for name, value in total[1].items()
    }


def _graph_leaves(value: Tensor) -> list[Tensor]:
    seen: set[Any] = set()
    waiting: list[Any] = [value.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def replica_of(module: nn.Module) -> nn.Module:
    """Return a copy that shares the parameters, but not attributes that a forward pass may set."""
    replica = copy.copy(module)
    replica._modules = {
        name: None if child is None else replica_of(child)
        for name, child in module._modules.items()
    }
    if isinstance(forward := vars(module).get("forward"), InBfloat16):
        vars(replica)["forward"] = forward.for_replica(module, replica)
    return replica
