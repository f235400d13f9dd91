"""One seed for a run, and independent streams derived from it."""

import contextlib
import random
import secrets
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def fresh_seed() -> int:
    return secrets.randbelow(2**31)


def derive_seed(seed: int, stream: str, *position: int) -> int:
    """Return a 31-bit seed that is unrelated to that of any other seed, stream or position."""
    key = (zlib.crc32(stream.encode()), *position)
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0] >> 1)


def seed_process(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def random_state() -> dict[str, Any]:
    """Return the state of this process's global generators, as tensors and plain values."""
    name, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])


@contextlib.contextmanager
def preserving_random_state() -> Iterator[None]:
    """Put the global generators back as they were when the block ends."""
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)
