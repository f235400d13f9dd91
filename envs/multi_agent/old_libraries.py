"""Importing a game without the packages that only its unused parts need.

Old Gym is best left uninstalled: it would displace the kit's stand-in, on which plug-ins from 2020
rely. OpenCV is large, and brings a second Qt beside Procgen's.
"""

import sys
from types import ModuleType
from typing import Any

import numpy as np

from procgen_kit.api import import_extra

_UNUSED = ("gym", "gym.utils", "gym.envs.registration", "cv2")


class _Placeholder:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """It can be called or subclassed, which is all that happens to it during an import."""


class _Hollow(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Placeholder


def import_game(module: str, extra: str) -> Any:
    """Like `import_extra`. The rest of the process never sees the placeholders."""
    if module in sys.modules:
        return import_extra(module, extra)
    present = {name: sys.modules[name] for name in _UNUSED if name in sys.modules}
    sys.modules.update({name: _Hollow(name) for name in _UNUSED})
    try:
        with np.printoptions():  # Slime volleyball changes them.
            return import_extra(module, extra)
    finally:
        for name in _UNUSED:
            del sys.modules[name]
        sys.modules.update(present)
