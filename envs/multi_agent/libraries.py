"""Importing a game quietly, and without the packages that only its unused parts need."""

import contextlib
import io
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from procgen_kit.api import import_extra

GYM_AND_OPENCV = ("gym", "gym.utils", "gym.envs.registration", "cv2")
"""Best left uninstalled. Old Gym would displace the kit's stand-in, on which plug-ins from 2020
rely, and OpenCV brings a second Qt beside Procgen's."""


class _Placeholder:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """It can be called or subclassed, which is all that happens to it during an import."""


class _Hollow(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Placeholder


def import_game(module: str, extra: str, without: Sequence[str] = ()) -> Any:
    """Like `import_extra`. The game gets placeholders for `without`, which nothing else sees."""
    present = {name: sys.modules[name] for name in without if name in sys.modules}
    sys.modules.update({name: _Hollow(name) for name in without})
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            np.printoptions(),  # Slime volleyball changes them.
        ):
            return import_extra(module, extra)
    finally:
        for name in without:
            del sys.modules[name]
        sys.modules.update(present)
