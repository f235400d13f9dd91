"""SIGINT and SIGTERM as a request to save and stop."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any

_HANDLED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SECONDS_OF_ECHO = 1.0
"""`timeout` and the like signal both the process and its group. That is one request, not two."""


class Signals:
    """Within the block the first signal is only noted. A second one ends the command at once."""

    received: int | None = None

    def __init__(self, on_signal: Callable[[], None] = lambda: None) -> None:
        self._on_signal = on_signal

    def __enter__(self) -> "Signals":
        is_main = threading.current_thread() is threading.main_thread()
        self._previous = {number: signal.getsignal(number) for number in _HANDLED if is_main}
        if self._previous.get(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup.
            del self._previous[signal.SIGHUP]
        for number in self._previous:
            signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, frame: Any) -> None:
        if self.received is None:
            self.received, self._time = number, time.monotonic()
            self._on_signal()
        elif time.monotonic() - self._time > _SECONDS_OF_ECHO:
            raise SystemExit(128 + number)
