"""Loading Qt 5, which EnvPool's Procgen draws with but does not bring."""

import ctypes
import functools
import importlib.metadata
import os
import platform
import tempfile
from pathlib import Path

from procgen_kit.errors import RunError

_LIBRARIES = ("libQt5Core.so.5", "libQt5Gui.so.5")
_UNUSED_DEPENDENCIES = (b"libGL.so.1", b"libglib-2.0.so.0", b"libgthread-2.0.so.0")
"""Qt calls these for OpenGL and for an event loop. Procgen only paints on an image in memory."""
_HOMEBREW = "/opt/homebrew/opt/qt@5/lib/QtGui.framework/Versions/5/QtGui"
"""EnvPool's wheel for macOS links to this very path."""
_FIX_ON_LINUX = """\
  Debian, Ubuntu: sudo apt-get install libqt5gui5
  Fedora, RHEL:   sudo dnf install qt5-qtbase-gui
  Without root:   conda create -p ~/qt -c conda-forge qt-main=5
                  export LD_LIBRARY_PATH=~/qt/lib"""


@functools.cache
def load_qt() -> None:
    """Load Qt from the PyQt5-Qt5 wheel, which needs no root, or else from the system."""
    is_mac = platform.system() == "Darwin"
    try:
        if is_mac:
            ctypes.CDLL(_HOMEBREW)
        elif folder := _wheel_folder():
            for name in _LIBRARIES:
                _load_from_wheel(folder / name)
        else:
            for name in _LIBRARIES:
                ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
    except OSError as error:
        fix = "  brew install qt@5" if is_mac else _FIX_ON_LINUX
        raise RunError(f"Procgen draws with Qt 5, which did not load ({error}).\n{fix}") from None


def _wheel_folder() -> Path | None:
    """Return the folder of the wheel's libraries. Linux on ARM has no such wheel."""
    try:
        wheel = importlib.metadata.distribution("PyQt5-Qt5")
    except importlib.metadata.PackageNotFoundError:
        return None
    return Path(str(wheel.locate_file("PyQt5/Qt5/lib")))


def _load_from_wheel(library: Path) -> None:
    # The whole library comes first, since a Qt window in this process would use it too.
    try:
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    except OSError:
        _load_headless(library)


def _load_headless(library: Path) -> None:
    """Load a temporary copy of the library that does not depend on libGL or glib.

    Where the copy's ELF string table named those, it names libc. Their functions stay undefined,
    which lazy binding allows as long as nothing calls them.
    """
    os.environ["QT_NO_GLIB"] = "1"  # Each of Qt's threads would start an event loop with glib.
    for icu in sorted(library.parent.glob("libicu*")):  # The copy has no ICU beside it.
        ctypes.CDLL(str(icu))
    content = library.read_bytes()
    for name in _UNUSED_DEPENDENCIES:
        content = content.replace(name + b"\0", b"libc.so.6".ljust(len(name) + 1, b"\0"))
    libc = ctypes.CDLL(None)  # Its dlopen can bind lazily, and ctypes.CDLL cannot.
    libc.dlopen.restype, libc.dlerror.restype = ctypes.c_void_p, ctypes.c_char_p
    with tempfile.NamedTemporaryFile(suffix=f"-{library.name}") as copy:
        copy.write(content)
        copy.flush()
        if not libc.dlopen(os.fsencode(copy.name), os.RTLD_LAZY | os.RTLD_GLOBAL):
            raise OSError(os.fsdecode(libc.dlerror()))
