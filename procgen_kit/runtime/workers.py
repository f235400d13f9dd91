"""What each of a launch's Ray processes sets up: quiet logs, and an ear for interruption."""

import contextlib
import functools
import logging
import sys
import threading
import time
import warnings
from typing import Any

from procgen_kit import interruption
from procgen_kit.environments.faults import exit_when_an_env_is_stuck
from procgen_kit.runtime.ray_internals import get_value, put_value

_POLL_SECONDS = 0.2


def silence_ray() -> None:
    """The kit reports failures itself. A plug-in's own prints and warnings still show."""
    for name in ("ray", *logging.root.manager.loggerDict):
        if name.partition(".")[0] == "ray":
            logging.getLogger(name).disabled = True
    for name in ("ray", "ray.data", "ray.rllib", "ray.train", "ray.tune"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module=r"ray(\.|$)")
    warnings.filterwarnings("ignore", message=".*Overriding environment rllib-")


def interrupt_launch(launch: str) -> None:
    put_value(launch, "interrupted")


def share_value(launch: str, key: str, value: str) -> None:
    """Leave a value for a launch's processes in Ray's key-value store, which is in memory."""
    put_value(f"{launch}/{key}", value)


def shared_value(launch: str, key: str) -> str | None:
    return get_value(f"{launch}/{key}")


@functools.cache
def join_launch(launch: str) -> None:
    """An actor that is busy takes no calls, so it watches a flag in Ray's key-value store."""

    def watch() -> None:
        with contextlib.suppress(AttributeError):  # A worker that is ending has dropped its client.
            while not get_value(launch):
                time.sleep(_POLL_SECONDS)
            interruption.request()

    def report_unraisable(event: Any) -> None:
        if event.exc_type is not SystemExit:  # Ray's shutdown, arriving inside a __del__.
            sys.__unraisablehook__(event)

    silence_ray()
    exit_when_an_env_is_stuck()
    sys.unraisablehook = report_unraisable
    threading.Thread(target=watch, name="interruption", daemon=True).start()
