"""Running one of the engine's modules in a process of its own."""

import ctypes
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_START = (
    "import runpy, sys; root, module = sys.argv.pop(1), sys.argv.pop(1);"
    " root in sys.path or sys.path.insert(0, root); runpy.run_module(module, run_name='__main__')"
)


def module_command(module: str) -> list[str]:
    """It runs this very engine, whichever one is installed or lies in the current folder."""
    return [sys.executable, "-P", "-c", _START, str(Path(__file__).parents[1]), module]


def end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
