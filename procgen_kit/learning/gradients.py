"""The gradient of a mean loss, computed in pieces that suit the processor.

On a CPU, a whole minibatch of activations overflows the cache, and threads that share one
convolution wait for each other. So the minibatch is cut into micro-batches, and each core works
through its own *lane* of them. The sum is the same gradient, up to rounding.
"""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from procgen_kit import cpu, interruption
from procgen_kit.learning.devices import InBfloat16
from procgen_kit.trees import Tree, take

Loss: TypeAlias = Callable[[Any, Tree], tuple[Tensor, dict[str, Tensor]]]
"""`loss(module, samples)` returns the mean loss over the samples, and means to report."""

ERRORS = "errors"
"""A loss may report this for each sample, `[sample]`, instead of as a mean."""
_ACTIVATION_BYTES = 40 << 20
"""A micro-batch keeps at most this much for its backward pass."""
_BYTES_WORTH_A_LANE = 4 << 20
_MOST_LANES = 8
"""Beyond this the lanes would queue for Python's lock, so each gets more threads instead."""


@dataclass(frozen=True)
class Plan:
    micro_batch_size: int
    lanes: int


def make_plan(module: nn.Module, loss: Loss, data: Tree, rows: Tensor, size: int | None) -> Plan:
    """Decided from sizes and never from timings, so that a seed always gives the same sums."""
    for layer in module.modules():
        is_batch_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm)
        if is_batch_norm or getattr(layer, "needs_whole_minibatch", False):
            return Plan(size or len(rows), 1)  # Its samples depend on each other.
    if rows.device.type != "cpu" or len(rows) < 4:
        return Plan(size or len(rows), 1)
    with torch.random.fork_rng(devices=[]):
        before = torch.get_rng_state()
        few, more = (_saved_bytes(module, loss, take(data, rows[:count])) for count in (2, 4))
        # Lanes would draw from the one generator in no fixed order.
        is_random = not torch.equal(before, torch.get_rng_state())
    per_sample = max(1, (more - few) // 2)
    lanes = min(cpu.threads(), _MOST_LANES, per_sample * len(rows) // _BYTES_WORTH_A_LANE)
    fits = 1 << max(3, (_ACTIVATION_BYTES // per_sample).bit_length() - 1)
    return Plan(size or fits, 1 if is_random else max(1, lanes))


def compute(
    module: nn.Module, parameters: list[Tensor], loss: Loss, data: Tree, rows: Tensor, plan: Plan
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """The gradient of `loss` over `data[rows]`, and the means that it reports."""

    def work(replica: nn.Module, lane: Tensor) -> tuple[list[Tensor], dict[str, Tensor]]:
        total: tuple[list[Tensor], dict[str, Tensor]] | None = None
        for piece in lane.tensor_split(-(-len(lane) // plan.micro_batch_size)):
            gradients, report = of_whole(
                replica, parameters, loss, take(data, piece), len(piece) / len(rows)
            )
            total = _add(
                total, (own(gradients, parameters) if total is None else gradients, report)
            )
        assert total is not None
        return total

    lanes = rows.tensor_split(min(plan.lanes, len(rows)))
    if len(lanes) == 1:
        return work(module, rows)
    pool = _pool(plan.lanes, max(1, cpu.threads() // plan.lanes))
    futures = [pool.submit(work, _replica(module), lane) for lane in lanes]
    wait(futures)
    return functools.reduce(_add, (future.result() for future in futures))


def of_whole(
    module: nn.Module, parameters: list[Tensor], loss: Loss, samples: Tree, share: float = 1
) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
    """In one piece, which is this share of the minibatch."""
    interruption.check()
    value, report = loss(module, samples)
    report = {name: mean.detach() for name, mean in {"total_loss": value, **report}.items()}
    if share != 1:
        value = value * share
        report = {name: each if name == ERRORS else each * share for name, each in report.items()}
    return torch.autograd.grad(value, parameters, materialize_grads=True), report


def own(gradients: Sequence[Tensor], parameters: list[Tensor]) -> list[Tensor]:
    """Safe to change in place, and laid out as the parameters are.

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


def _saved_bytes(module: nn.Module, loss: Loss, samples: Tree) -> int:
    kept: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.data_ptr()] = tensor
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss(module, samples)
    return sum(tensor.nbytes for tensor in kept.values())


def _replica(module: nn.Module) -> nn.Module:
    """Shares the parameters, but not attributes that a forward pass may set."""
    replica = copy.copy(module)
    replica._modules = {
        name: None if child is None else _replica(child) for name, child in module._modules.items()
    }
    if isinstance(forward := vars(module).get("forward"), InBfloat16):
        vars(replica)["forward"] = forward.for_replica(module, replica)
    return replica


@functools.cache
def _pool(lanes: int, threads_each: int) -> ThreadPoolExecutor:
    def limit_threads() -> None:
        torch.get_num_threads()  # A thread's first call resets its count, so make that call first.
        torch.set_num_threads(threads_each)

    return ThreadPoolExecutor(lanes, "lane", limit_threads)
