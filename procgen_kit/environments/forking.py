"""Forked processes for envs. A fork has the workspace's plug-ins, and torch, without an import."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from procgen_kit.subprocesses import end_with_parent

FORK = multiprocessing.get_context("fork")
_SECONDS_TO_END = 5


class Child:
    """Runs `work(pipe)`, and dies with this process. `self.pipe` is the other end."""

    def __init__(self, work: Callable[[Connection], None], daemon: bool) -> None:
        """A daemon is ended when this process exits, but cannot use `multiprocessing` itself."""
        self.pipe, theirs = FORK.Pipe()
        parent = os.getpid()

        def begin() -> None:
            end_with_parent()
            gc.freeze()  # The parent's garbage may own threads, which a fork does not have.
            torch.set_num_threads(1)
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C does.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            self.pipe.close()
            if os.getppid() == parent:
                work(theirs)

        self._process = FORK.Process(target=begin, daemon=daemon)
        self._process.start()
        theirs.close()

    def end(self, patiently: bool) -> str:
        """Returns how it ended, in words."""
        try:
            self._process.join(_SECONDS_TO_END if patiently else 0)
        finally:
            self._process.kill()
            self._process.join()
            self.pipe.close()
        code = self._process.exitcode or 0
        return f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"
