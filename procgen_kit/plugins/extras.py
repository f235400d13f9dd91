"""Packages that only some models and envs need."""

import importlib
import sys
from typing import Any

from procgen_kit.errors import InputError

_PACKAGES = {
    "tensorflow": "'keras>=3.10' tensorflow",
    "onnx": "onnx onnxruntime",
    "bsuite": "'bsuite>=0.3.6,<0.4'",
    "slime-volleyball": "--no-deps slimevolleygym==0.1.0",
}


def import_extra(module: str, extra: str) -> Any:
    """`extra` is one of the kit's extras, or else the name under which pip knows `module`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"this needs the '{extra}' extra ({error}). Install it with:\n"
            f"  {sys.executable} -m pip install {_PACKAGES.get(extra, extra)}"
        ) from None
