"""What the command line shows as a message, without a traceback: errors and notices."""

import difflib
import functools
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path


class InputError(Exception):
    """Something that the user wrote or named is wrong. Exit status 2."""


class RunError(Exception):
    """The input is fine but the work cannot go on, for a known cause. Exit status 1."""


_notices: ContextVar[list[str] | None] = ContextVar("notices", default=None)


def notify(text: str) -> None:
    """Tell the user, once and before training, about an option that has no effect."""
    if (notices := _notices.get()) is not None and text not in notices:
        notices.append(text)


def print_notice(text: str) -> None:
    """Show a notice where there is no command line to show it."""
    print(f"Note: {text}", file=sys.stderr)


@contextmanager
def collecting_notices() -> Iterator[list[str]]:
    notices: list[str] = []
    token = _notices.set(notices)
    try:
        yield notices
    finally:
        _notices.reset(token)


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put `place`, such as a file or a key, in front of any InputError from the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def suggest(word: str, known: Iterable[str], *, list_up_to: int = 20) -> str:
    """A sentence, with a leading space, that offers the closest known name or lists them all."""
    by_lower = {name.lower(): name for name in sorted(known)}
    if close := difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.7):
        return f" Did you mean '{by_lower[close[0]]}'?"
    if 0 < len(by_lower) <= list_up_to:
        return f" Choose from: {', '.join(by_lower.values())}."
    return ""


def describe(error: BaseException) -> str:
    """One line for an exception, with the innermost line of the user's own code that led to it."""
    engine = Path(__file__).parent
    summary = f"{type(error).__name__}: {error}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if file.is_absolute() and not file.is_relative_to(engine) and "lib" not in file.parts:
            return f"{summary} ({file}, line {frame.lineno})"
    return summary


def short_traceback(error: BaseException) -> str:
    """Return the last few frames outside the engine and installed packages, and the message."""
    hidden = [Path(__file__).parent, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))]
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        each
        for each in frames
        if not any(Path(each.filename).is_relative_to(str(place)) for place in hidden)
    ]
    lines = traceback.format_list((own or frames)[-4:]) + traceback.format_exception_only(error)
    return "".join(lines).rstrip()


@contextmanager
def skipping_breakpoints() -> Iterator[None]:
    """Make `breakpoint()` print a notice, once, where no debugger can open."""
    before, sys.breakpointhook = sys.breakpointhook, lambda *_, **__: _note_breakpoint()
    try:
        yield
    finally:
        sys.breakpointhook = before


@functools.cache
def _note_breakpoint() -> None:
    print_notice("breakpoint() is skipped here. It opens under `train --in-process`.")


def report(error: BaseException) -> str:
    """The message of one of our own errors, and the whole traceback of any other."""
    if isinstance(error, InputError | RunError):
        return str(error)
    return "".join(traceback.format_exception(error)).rstrip()
