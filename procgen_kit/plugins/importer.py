"""The import hook behind `algorithms`, `models`, `envs` and `preprocessors`.

These names import the workspace's file, or else the shipped one. Two cases need another name:

- A shipped file that a workspace's file hides is imported below `workspace.SHIPPED_ROOT`. The
  `from ... import` statements of shipped files go there, so no file of a user's changes them.
- Where the program has an unrelated module called `models`, say, it keeps that name, and the
  workspace's models are imported below `workspace.WORKSPACE_ROOT`.
"""

import builtins
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from procgen_kit.plugins import workspace
from procgen_kit.plugins.workspace import DEFAULT, PACKAGES, SHIPPED_ROOT, WORKSPACE_ROOT


class WorkspaceLoader(SourceFileLoader):
    """Marks a module as a workspace's, so that it is unloaded when the workspace changes."""


class _ShippedLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_from_shipped}
        super().exec_module(module)


class _FolderLoader:
    """Makes a package of a folder, without running its `__init__.py`, which might fail."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if (package := module.__name__) in PACKAGES:
            vars(module)["__getattr__"] = lambda name: _attribute_of_init(package, name)


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        root, relative = workspace.split_root(name)
        package = relative.partition(".")[0]
        if package not in PACKAGES and name != root:
            return None
        workspace.ensure_active()
        if not root and _is_taken(package):
            return None
        file, folders = _locate(name)
        if file:
            loader = (_ShippedLoader if workspace.is_shipped(file) else WorkspaceLoader)(
                name, str(file)
            )
            return importlib.util.spec_from_file_location(
                name, file, loader=loader, submodule_search_locations=folders or None
            )
        if not folders:
            return None
        spec = ModuleSpec(name, _FolderLoader(), is_package=True)  # type: ignore[arg-type]
        spec.submodule_search_locations = folders
        return spec


_FINDER = _Finder()


def install() -> None:
    """Add the hook to `sys.meta_path`. It reads no file until one of its names is imported."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def import_file(file: Path) -> ModuleType:
    """Import a plug-in file, shipped or the workspace's, under the name that it can have."""
    is_shipped = workspace.is_shipped(file)
    parts = file.relative_to(DEFAULT if is_shipped else workspace.root()).with_suffix("").parts
    name = ".".join(parts)
    if is_shipped:
        name = _shipped_name(name)
    elif _is_taken(parts[0]):
        name = f"{WORKSPACE_ROOT}.{name}"
    elif isinstance(getattr(sys.modules.get(name), "__loader__", None), _ShippedLoader):
        del sys.modules[name]  # The file was written after the one that it hides was imported.
    return importlib.import_module(name)


def unload_stale_modules() -> set[str]:
    """After a change of workspace, unload the modules that now mean another file, and name them."""
    shipped, stale = set[str](), set[str]()
    for name, module in list(sys.modules.items()):
        relative = workspace.split_root(name)[1]
        if relative.partition(".")[0] not in (*PACKAGES, "callbacks"):
            continue
        loader, file = getattr(module, "__loader__", None), getattr(module, "__file__", None)
        if isinstance(loader, WorkspaceLoader):
            stale.add(name)
        elif isinstance(loader, _FolderLoader):
            init, module.__path__ = _locate(name)
            if init or not module.__path__:
                stale.add(name)
        elif file and workspace.is_shipped(Path(file)):
            shipped.add(name)
    if any(name != _shipped_name(workspace.split_root(name)[1]) for name in shipped):
        stale |= shipped  # They hold each other's classes.
    for name in stale:
        parent, _, child = name.rpartition(".")
        getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)
        del sys.modules[name]
    return stale


def _locate(name: str) -> tuple[Path | None, list[str]]:
    """Return the file to run for this module, if any, and its folders if it is a package."""
    root, relative = workspace.split_root(name)
    layers = [DEFAULT] if root == SHIPPED_ROOT else workspace.layers()
    places = [layer.joinpath(*relative.split(".")) for layer in layers]
    folders = [str(place) for place in places if place.is_dir()]
    for place in places if "." in relative else []:
        if (file := place / "__init__.py").is_file():
            return file, folders
        if (file := place.with_suffix(".py")).is_file():
            return file, []
    return None, folders


def _shipped_name(name: str) -> str:
    is_reachable = not _is_taken(name.partition(".")[0]) and not workspace.file_that_hides(name)
    return name if is_reachable else f"{SHIPPED_ROOT}.{name}"


def _is_taken(package: str) -> bool:
    """Return whether the program has a module of this name that is no folder of the workspace."""
    ours = {layer / package for layer in workspace.layers()}
    if module := sys.modules.get(package):
        return ours.isdisjoint(_resolved(getattr(module, "__path__", []))) and not isinstance(
            getattr(module, "__loader__", None), _FolderLoader
        )
    if (workspace.root() / package).is_dir():
        return False
    others = (finder.find_spec(package, None) for finder in sys.meta_path if finder is not _FINDER)
    if not (spec := next(filter(None, others), None)):
        return False
    folders = _resolved(spec.submodule_search_locations or [])
    has_code = spec.has_location or any(any(folder.glob("*.py")) for folder in folders)
    return has_code and ours.isdisjoint(folders)


def _resolved(folders: Sequence[str]) -> list[Path]:
    return [Path(folder).parent.resolve() / Path(folder).name for folder in folders]


def _import_from_shipped(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    is_plugin = fromlist and not level and name.partition(".")[0] in PACKAGES
    return __import__(_shipped_name(name) if is_plugin else name, globals, locals, fromlist, level)


def _attribute_of_init(package: str, name: str) -> Any:
    """Run the package's `__init__.py` only when a name that it may define is asked for."""
    is_submodule = any(_locate(f"{package}.{name}"))
    is_special = name.startswith("__") and name != "__all__"
    if is_submodule or is_special or not workspace.find_file(f"{package}/__init__.py"):
        raise AttributeError(f"module '{package}' has no attribute '{name}'")
    return getattr(importlib.import_module(f"{package}.__init__"), name)
