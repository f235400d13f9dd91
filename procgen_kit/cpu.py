"""How this process uses the processor."""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_threads: int | None = None


def threads() -> int:
    """How many cores this process may keep busy."""
    return _threads or torch.get_num_threads()


def configure(count: int) -> None:
    global _threads
    _threads = count
    torch.set_num_threads(count)
    if platform.libc_ver()[0] == "glibc":
        # Left alone, malloc hands each freed activation back to the kernel, and the next
        # micro-batch pays a page fault for every page of it.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
