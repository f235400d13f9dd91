"""Data-parallel learners. Each holds the whole batch and computes its share of each gradient."""

from collections.abc import Callable

import torch
from torch import Tensor, distributed

from procgen_kit.interruption import Interrupted
from procgen_kit.learning.gradients import ERRORS

Sums = tuple[list[Tensor], dict[str, Tensor]]
"""A gradient, and the metrics of its loss."""


def have_peers() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def agreed(tensor: Tensor) -> Tensor:
    """Return the first learner's `tensor`."""
    if have_peers():
        distributed.broadcast(tensor, 0)
    return tensor


def on_any(holds: bool, device: torch.device) -> bool:
    """Return whether `holds` is true on any of the learners, all of which must call this."""
    count = torch.tensor(float(holds), device=device)
    distributed.all_reduce(count)
    return bool(count)


def shared_out(compute: Callable[[Tensor], Sums], rows: Tensor, may_split: bool) -> Sums:
    """Return `compute(rows)`, the same on all learners. If one is interrupted, all are.

    With `may_split` each computes a share. Without, each computes all, and the first one's counts.
    """
    if not have_peers():
        return compute(rows)
    rank = distributed.get_rank()
    mine = rows.tensor_split(distributed.get_world_size())[rank] if may_split else rows
    is_interrupted = False
    try:
        gradients, means = compute(mine if len(mine) else rows[:1])
    except Interrupted:
        is_interrupted = True
    if on_any(is_interrupted, rows.device):
        raise Interrupted
    if may_split and ERRORS in means:  # Each fills its own places, and the sum gathers them.
        sizes = [len(part) for part in rows.tensor_split(distributed.get_world_size())]
        errors, first = rows.new_zeros(len(rows), dtype=torch.float32), sum(sizes[:rank])
        errors[first : first + len(mine)] = (
            means[ERRORS][: len(mine)] * len(rows) / max(1, len(mine))
        )
        means[ERRORS] = errors
    parts = [*gradients, *means.values()]
    flat = torch.cat([part.reshape(-1) for part in parts])
    if may_split:
        distributed.all_reduce(flat.mul_(len(mine) / len(rows)))
    else:
        agreed(flat)
    for part, total in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
        part.copy_(total.view(part.shape))
    return gradients, means
