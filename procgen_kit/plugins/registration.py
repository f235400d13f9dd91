"""The table of registered names, and how a file adds to it."""

import enum
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from procgen_kit.errors import InputError
from procgen_kit.options import Options
from procgen_kit.plugins import importer, workspace

Kind = Literal["algorithms", "models", "envs"]
FactoryT = TypeVar("FactoryT", bound=Callable[..., Any])


@dataclass(frozen=True)
class Plugin:
    name: str
    factory: Any
    options: type[Options]
    file: Path | None = None
    summary: str = ""
    source: Any = None
    """What was decorated, where that is not `factory` itself."""


class Origin(enum.IntEnum):
    """Where a name was registered. A later origin replaces an earlier one."""

    SHIPPED = enum.auto()
    WORKSPACE = enum.auto()
    PROGRAM = enum.auto()
    """A script, a notebook, or a module outside the workspace that one of them imports."""


@dataclass(frozen=True)
class Entry:
    plugin: Plugin
    module: str
    """The module whose import registered it."""


entries: dict[tuple[Origin, Kind, str], Entry] = {}


def register(kind: Kind, name: str, factory: Any, options: type[Options], source: Any) -> None:
    """Add a plug-in. Two files of one workspace may not give the same name.

    The user's replaces a shipped one. In a script or a notebook, the newest replaces all others.
    """
    if not isinstance(name, str):
        raise TypeError('the decorator needs a name, as in @register_model("my_model")')
    origin, module, file = _caller()
    rival = entries.get((origin, kind, name))
    if rival and rival.plugin.file != file and origin is not Origin.PROGRAM:
        raise InputError(f"'{name}' is also registered in {rival.plugin.file}. Rename one of them.")
    plugin = Plugin(name, factory, options, file, summary_of(source), source)
    entries[origin, kind, name] = Entry(plugin, module)


def _caller() -> tuple[Origin, str, Path | None]:
    """Return the origin, the name and the file of the module that is being run."""
    stack = traceback.walk_stack(sys._getframe())
    running = [frame for frame, _ in stack if frame.f_code.co_name == "<module>"]
    if not running:
        return Origin.PROGRAM, "", None
    module, file = running[0].f_globals.get("__name__", ""), Path(running[0].f_code.co_filename)
    if module != "__main__" and workspace.is_shipped(file):
        return Origin.SHIPPED, module, file
    loaders = (frame.f_globals.get("__loader__") for frame in running)
    is_plugin = any(isinstance(loader, importer.WorkspaceLoader) for loader in loaders)
    return Origin.WORKSPACE if is_plugin else Origin.PROGRAM, module, file


def summary_of(source: Any) -> str:
    return str(source.__doc__ or "").partition("\n")[0]


def registrar(kind: Kind, name: str, options: type[Options]) -> Callable[[FactoryT], FactoryT]:
    def decorate(factory: FactoryT) -> FactoryT:
        register(kind, name, factory, options, factory)
        return factory

    if not isinstance(name, str):
        decorate(name)
    return decorate
