"""Packages that only some models and envs need."""

import importlib
import sys
from typing import Any

from procgen_kit.errors import InputError

_PACKAGES = {
    "tensorflow": "'keras>=3.10' tensorflow tf-keras",
    "onnx": "onnx onnxruntime",
    "bsuite": "'bsuite>=0.3.6,<0.4'",
    "particle-world": "'mpe2>=1.2,<1.3'",
    "multi-agent-mujoco": "'gymnasium-robotics>=1.4.2,<1.5' 'mujoco>=4.2,<4.3'",
    "overcooked": "'cogrid>=0.3.2,<0.4'",
    "smax": "'jaxmarl>=0.2,<0.3'",
    # These ask for old Gym, and the last two for a pygame that would overwrite pygame-ce.
    "slime-volleyball": "--no-deps slimevolleygym==0.1.0",
    "go-bigger": "--no-deps gobigger==0.2.1 easydict pygame-ce",
    "football": "--no-deps --no-build-isolation gfootball==2.10.2 six",
}


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or say how to install `extra`: one of the kit's, or a package's name."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"this needs the '{extra}' extra ({error}). Install it with:\n"
            f"  {sys.executable} -m pip install {_PACKAGES.get(extra, extra)}"
        ) from None
