"""How this process uses the processor."""

import ctypes
import functools
import platform

import torch
from torch import Tensor, nn

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_FEW_WEIGHTS = 30_000
_threads: int | None = None


def threads() -> int:
    """Return how many cores this process may keep busy."""
    return _threads or torch.get_num_threads()


def has_bfloat16() -> bool:
    """Return whether the CPU has `bfloat16` instructions. Emulation is slower than `float32`."""
    return torch.cpu._is_avx512_bf16_supported()


@functools.cache
def has_avx2() -> bool:
    """Whether it is an x86 processor with AVX2, which the fused kernels need."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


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


def suit_threads_to(networks: nn.Module, fused: set[Tensor]) -> None:
    """Give torch one thread if the networks, apart from the `fused` parameters, are small MLPs.

    One step of those is over before a second thread has woken up to share it, and torch's idle
    threads spin on cores that others need. `threads` stays as it is, for the envs, the fused
    kernels and the micro-batches of a large minibatch.
    """
    weights = [weight for weight in networks.parameters() if weight not in fused]
    is_dense = all(weight.ndim <= 2 for weight in weights)
    if _threads and is_dense and sum(map(torch.numel, weights)) <= _FEW_WEIGHTS:
        torch.set_num_threads(1)
