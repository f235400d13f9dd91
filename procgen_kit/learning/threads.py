"""Threads that each take a share of a batch, and compute it on a core of their own."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch

from procgen_kit import cpu

ShareT = TypeVar("ShareT")
ResultT = TypeVar("ResultT")
_MOST_THREADS = 8
"""More would queue for Python's lock, so each gets more of torch's own threads instead."""
_local = threading.local()


def available() -> int:
    """Return how many shares can be computed at once. A share is not divided again."""
    return 1 if getattr(_local, "has_share", False) else min(cpu.threads(), _MOST_THREADS)


def in_threads(function: Callable[[ShareT], ResultT], shares: Sequence[ShareT]) -> list[ResultT]:
    """Return `function` of each share, in order. Other threads have their own gradient mode."""
    if len(shares) == 1:
        return [function(shares[0])]
    threads_each = max(1, cpu.threads() // len(shares))
    takes_part = torch.get_num_threads() == threads_each  # That saves waking one thread.
    pool = _pool(len(shares) - takes_part, threads_each)
    futures = [pool.submit(function, share) for share in shares[takes_part:]]
    _local.has_share = True
    try:
        own = [function(share) for share in shares[:takes_part]]
    finally:
        _local.has_share = False
        wait(futures)
    return own + [future.result() for future in futures]


@functools.cache
def _pool(threads: int, threads_each: int) -> ThreadPoolExecutor:
    def start() -> None:
        _local.has_share = True
        torch.get_num_threads()  # A thread's first call resets its count, so make that call first.
        torch.set_num_threads(threads_each)

    return ThreadPoolExecutor(threads, "share", start)


os.register_at_fork(after_in_child=_pool.cache_clear)
