"""Forked processes for envs. A fork has the workspace's plug-ins, and torch, without an import.

`multiprocessing.Process` is not used. Since Python 3.12.4 its child drops the parent's `atexit`
callbacks, which finalises objects whose threads a fork does not have, and can crash it.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import traceback
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

import psutil
import torch

from procgen_kit.subprocesses import end_with_parent

_SECONDS_TO_END = 5


class Child:
    """Runs `work(pipe)`, and dies with this process. `self.pipe` is the other end."""

    def __init__(self, work: Callable[[Connection], None]) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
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

        _flush()
        if not (pid := os.fork()):
            _run_and_exit(begin)
        self._process = psutil.Process(pid)
        theirs.close()
        self._kill = weakref.finalize(self, _kill, self._process, parent)

    def end(self, patiently: bool) -> str:
        """End the process, and return how it ended, in words."""
        try:
            with contextlib.suppress(psutil.TimeoutExpired):
                self._process.wait(_SECONDS_TO_END if patiently else 0)
        finally:
            self._kill()
            self.pipe.close()
        code = int(self._process.wait() or 0)
        return f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"


def _kill(process: psutil.Process, parent: int) -> None:
    if os.getpid() == parent:  # A later fork has a copy of this finaliser.
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()


def _run_and_exit(function: Callable[[], None]) -> NoReturn:
    """Leave with the status that Python would, but run none of the parent's clean-up."""
    status = 1
    try:
        function()
        status = 0
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            status = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(status)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # None, or closed.
            stream.flush()
