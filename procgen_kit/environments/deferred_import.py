"""Importing one module of a package without waiting for the rest of it."""

import importlib.util
import sys
from typing import Any


def defer_init(package: str) -> None:
    """Put off running a package's `__init__.py` until a name that it may define is asked for.

    Its modules can be imported meanwhile, and other users of the package see no difference.
    `importlib.util.LazyLoader` would not do: it runs the file as soon as a module is imported.
    """
    spec = None if package in sys.modules else importlib.util.find_spec(package)
    if not spec or not (loader := spec.loader):
        return
    module = sys.modules[package] = importlib.util.module_from_spec(spec)

    def run_init(name: str) -> Any:
        del vars(module)["__getattr__"]
        loader.exec_module(module)
        return getattr(module, name)

    vars(module)["__getattr__"] = run_init
