"""Ending an iteration early, for a signal or a time limit.

The sampler and the optimiser look here between small pieces of work, so that any algorithm built
on them stops within moments and in a state that is fit to save.
"""

import math
import time

_deadline = math.inf
_requested = False


class Interrupted(BaseException):
    """Unwinds an update. Not an Exception, so that a plug-in's `except Exception` lets it by."""


def request() -> None:
    global _requested
    _requested = True


def withdraw() -> None:
    """Forget a request that has been served, so that training can go on."""
    global _requested
    _requested = False


def requested() -> bool:
    return _requested


def allow_seconds(seconds: float) -> None:
    global _deadline
    _deadline = time.monotonic() + seconds


def due() -> bool:
    return _requested or time.monotonic() >= _deadline


def check() -> None:
    if due():
        raise Interrupted
