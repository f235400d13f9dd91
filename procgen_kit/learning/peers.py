"""Data-parallel learners. Each holds the whole batch and computes its share of each gradient."""

from collections.abc import Callable

import torch
from torch import Tensor, distributed

from procgen_kit.interruption import Interrupted
from procgen_kit.learning.gradients import ERRORS

Sums = tuple[list[Tensor], dict[str, Tensor]]
"""A gradient, and the means that its loss reports."""


def have_peers() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def agreed(tensor: Tensor) -> Tensor:
    """The first learner's `tensor`."""
    if have_peers():
        distributed.broadcast(tensor, 0)
    return tensor


def shared_out(compute: Callable[[Tensor], Sums], rows: Tensor) -> Sums:
    """`compute(rows)`, with the work split among the learners. If one is interrupted, all are."""
    if not have_peers():
        return compute(rows)
    rank = distributed.get_rank()
    mine = rows.tensor_split(distributed.get_world_size())[rank]
    interrupted = torch.zeros((), device=rows.device)
    try:
        gradients, means = compute(mine if len(mine) else rows[:1])
    except Interrupted:
        interrupted += 1
    distributed.all_reduce(interrupted)
    if interrupted:
        raise Interrupted
    if ERRORS in means:  # Each puts its own in their place, and the sum below gathers them.
        sizes = [len(part) for part in rows.tensor_split(distributed.get_world_size())]
        errors, first = rows.new_zeros(len(rows), dtype=torch.float32), sum(sizes[:rank])
        errors[first : first + len(mine)] = (
            means[ERRORS][: len(mine)] * len(rows) / max(1, len(mine))
        )
        means[ERRORS] = errors
    parts = [*gradients, *means.values()]
    flat = torch.cat([part.reshape(-1) for part in parts]) * (len(mine) / len(rows))
    distributed.all_reduce(flat)
    for part, total in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
        part.copy_(total.view(part.shape))
    return gradients, means
