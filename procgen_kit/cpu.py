"""How this process uses the processor."""

import ctypes
import platform

import torch
from torch import nn

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_FEW_WEIGHTS = 30_000
_threads: int | None = None


def threads() -> int:
    """Return how many cores this process may keep busy."""
    return _threads or torch.get_num_threads()


def has_bfloat16() -> bool:
    """Return whether the CPU has `bfloat16` instructions. Emulation is slower than `float32`."""
    return torch.cpu._is_avx512_bf16_supported()


def configure(count: int) -> None:
    """Give this process `count` threads, and have glibc's malloc keep freed memory."""
    global _threads
    _threads = count
    torch.set_num_threads(count)
    if platform.libc_ver()[0] == "glibc":
        # Left alone, malloc hands each freed activation back to the kernel, and the next
        # micro-batch pays a page fault for every page of it.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def thread_counts() -> tuple[int | None, int]:
    """Return this process's share of the cores, and the threads that torch uses now."""
    return _threads, torch.get_num_threads()


def set_thread_counts(counts: tuple[int | None, int]) -> None:
    """Go back to what `thread_counts` returned."""
    global _threads
    _threads = counts[0]
    if counts[1] != torch.get_num_threads():
        torch.set_num_threads(counts[1])


def suit_threads_to(networks: nn.Module) -> None:
    """Use one torch thread for a small dense network, whose step ends before a second wakes up.

    `threads` stays as it is, for the envs and for the micro-batches of a large minibatch.
    """
    weights = list(networks.parameters())
    is_dense = all(weight.ndim <= 2 for weight in weights)
    if _threads and is_dense and sum(map(torch.numel, weights)) <= _FEW_WEIGHTS:
        torch.set_num_threads(1)
