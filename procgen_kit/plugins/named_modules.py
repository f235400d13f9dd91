"""Importing a module that an experiment names. The experiment may have come from someone else."""

import importlib
import importlib.util
import re
import site
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from procgen_kit.errors import InputError
from procgen_kit.plugins import workspace


def import_named_module(name: str, subject: str) -> ModuleType:
    """Import a plug-in file, or a module of an installed package or of one of the user's own.

    Unless it is a package, its source must match the regular expression `subject`. Importing an
    unrelated script, such as `pytest.__main__`, would run it.
    """
    parts = name.split(".")
    if not all(map(str.isidentifier, parts)):
        raise InputError(f"'{name}' is not the name of a module.")
    for depth in range(1, len(parts) + 1):
        module = ".".join(parts[:depth])
        if module in sys.modules or workspace.is_plugin_module(module):
            continue
        # This imports the parent, which has been checked by now.
        if (spec := importlib.util.find_spec(module)) and (fault := _fault(spec, subject)):
            raise InputError(f"'{name}' was not imported: {fault}")
    return importlib.import_module(name)


def _fault(spec: ModuleSpec, subject: str) -> str | None:
    if spec.submodule_search_locations is None:
        source = Path(spec.origin).read_bytes() if spec.has_location and spec.origin else b""
        if spec.name.endswith("__main__") or not re.search(subject.encode(), source, re.I):
            return f"{spec.origin} does not mention {subject.replace('|', ' or ')}."
        return None
    installed = [*site.getsitepackages(), site.getusersitepackages()]
    for folder in map(Path, spec.submodule_search_locations):
        if any(map(folder.is_relative_to, installed)):
            continue
        if run := next(workspace.run_folders(folder), None):
            return (
                f"{folder} holds the run {run}, and code that comes with a run is never imported."
                " If you trust it, copy the code to your workspace, apart from any run."
            )
        if not spec.has_location and "." not in spec.name:
            return f"{folder} is not a package. If it is your own, give it an __init__.py."
    return None
