"""Running a session against the clock, for one connection."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from procgen_kit.errors import InputError, RunError, describe
from procgen_kit.viewer.session import COMMANDS, Session
from procgen_kit.viewer.view import View

_SHORTEST_FRAME = 1 / 60
"""Faster playback skips frames."""
_SLICE = 0.02
"""Background work gives way to commands and other tabs after this many seconds."""
_LONGEST_CATCH_UP = 0.25
_PROGRESS_INTERVAL = 0.1


class Playback:
    def __init__(self, session: Session, clock: Callable[[], float] = time.monotonic) -> None:
        self._session, self._view, self._clock = session, View(session), clock
        self._due: float | None = None
        """When the next step is to be shown."""
        self._reported = -_PROGRESS_INTERVAL

    def update(self, commands: Sequence[str]) -> tuple[dict[str, Any], float | None]:
        """Obey the page's commands and do what is due.

        Returns the message for the page, and the seconds until more is due, or None if nothing is.
        """
        session, has_moved, is_busy = self._session, False, False
        for command in commands:
            with self._reporting():
                self._obey(command)
        with self._reporting(stop=True):
            has_moved = self._keep_time()
            is_busy = has_moved or bool(commands) or self._work()
        message: dict[str, Any] = {}
        now = self._clock()
        if commands or has_moved or not is_busy or now >= self._reported + _PROGRESS_INTERVAL:
            self._reported = now
            with self._reporting(stop=True):
                message = self._view.changes()
        if commands:
            message["obeyed"] = len(commands)
        if is_busy or session.messages:
            return message, 0
        return message, None if self._due is None else max(self._due - self._clock(), 0)

    def _obey(self, text: str) -> None:
        try:
            arguments = json.loads(text)
            name = arguments.pop("do")
            is_known = name in COMMANDS
        except (ValueError, LookupError, TypeError, AttributeError):
            is_known = False
        if not is_known:
            raise InputError(f"There is no such command: {text:.80}")
        getattr(self._session, name)(**arguments)

    def _keep_time(self) -> bool:
        """Take the steps that are due, and return whether there were any."""
        session, now = self._session, self._clock()
        if not session.is_playing:
            self._due = None
            return False
        period = 1 / (session.episodes[0].player.frames_per_second * session.speed)
        if self._due is None:
            self._due = now if session.is_live else now + period
        self._due = min(self._due, now + max(period, _SHORTEST_FRAME))
        if now < self._due:
            return False
        # A human is shown every frame, so a slow machine slows the game and never skips.
        self._due = max(self._due, now - (period / 2 if session.is_live else _LONGEST_CATCH_UP))
        until = now if session.is_live or period >= _SHORTEST_FRAME else now + _SHORTEST_FRAME
        while session.is_playing and self._due <= until and self._clock() < now + _LONGEST_CATCH_UP:
            session.advance()
            self._due += period
        return True

    def _work(self) -> bool:
        """Do a slice of background work, and return whether there may be more."""
        end = min(self._clock() + _SLICE, self._due or float("inf"))
        while self._session.work():
            if self._clock() >= end:
                return True
        return False

    @contextmanager
    def _reporting(self, stop: bool = False) -> Iterator[None]:
        """Show an error on the page. With `stop`, end whatever would raise it again."""
        session = self._session
        try:
            yield
            return
        except (InputError, RunError) as error:
            text = str(error)
        except ValidationError as error:
            text = "; ".join(f"{each['loc'][0]}: {each['msg']}" for each in error.errors())
        except Exception as error:  # A user's env or model may raise anything.
            text = describe(error)
        session.tell(text, "error")
        if stop:
            session.pause()
            session.evaluate(0)
            session.saliency, self._due = None, None
