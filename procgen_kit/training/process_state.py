"""Keeping apart what is global to a process, so that two trainers do not disturb each other."""

import contextlib
import math
from collections.abc import Iterator

from procgen_kit import cpu, interruption
from procgen_kit.plugins import registry
from procgen_kit.plugins.objects import Objects
from procgen_kit.seeding import random_state, set_random_state


class ProcessState:
    """One trainer's random generators, thread counts, deadline and plug-ins given as objects."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._random, self._threads = random_state(), cpu.thread_counts()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Put this state in force within the block, and the caller's back afterwards."""
        callers_random, callers_threads = random_state(), cpu.thread_counts()
        registry.define(self._objects)
        set_random_state(self._random)
        cpu.set_thread_counts(self._threads)
        try:
            yield
        finally:
            self._random, self._threads = random_state(), cpu.thread_counts()
            set_random_state(callers_random)
            cpu.set_thread_counts(callers_threads)
            interruption.allow_seconds(math.inf)
