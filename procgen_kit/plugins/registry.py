"""Names for algorithms, models and envs. A file is imported only when its name is wanted."""

import importlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from procgen_kit.compat.old_plugins import advice_for, prepare_for
from procgen_kit.errors import InputError, describe, suggest
from procgen_kit.options import Options
from procgen_kit.plugins import workspace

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


OBJECT_PREFIX = "python/"
"""It begins the name of a plug-in that was given as an object."""
_objects: dict[tuple[Kind, str], Plugin] = {}
_plugins: dict[tuple[Kind, str], Plugin] = {}
_broken: dict[Path, str] = {}


def use_workspace(folder: str | os.PathLike[str]) -> None:
    """Find algorithms, models, envs and callbacks in this folder, before the shipped ones."""
    if not (folder := Path(folder).expanduser()).is_dir():
        raise InputError(f"{folder}: there is no such folder, so it cannot be a workspace.")
    if workspace.activate(folder):
        _plugins.clear()
        _broken.clear()


def ensure_workspace() -> None:
    """Use the workspace around the current folder, unless one has been chosen."""
    if not workspace.is_active():
        workspace.activate(workspace.around(Path.cwd()))


def define(objects: Mapping[tuple[Kind, str], Plugin]) -> None:
    """Make these names mean these objects, until others are defined under them."""
    _objects.update(
        {key: each for key, each in objects.items() if key[1].startswith(OBJECT_PREFIX)}
    )


def registered(kind: Kind, source: Any) -> Plugin | None:
    """Return the plug-in that a class or a function has been registered as, if any."""
    own = (plugin for (its_kind, _), plugin in _plugins.items() if its_kind == kind)
    return next((each for each in own if source in (each.factory, each.source)), None)


def register(kind: Kind, name: str, factory: Any, options: type[Options], source: Any) -> None:
    """Add a plug-in. The user's replaces a default one; two of the user's are an error."""
    if not isinstance(name, str):
        raise TypeError('the decorator needs a name, as in @register_model("my_model")')
    stack = traceback.walk_stack(sys._getframe())
    importing = next(frame for frame, _ in stack if frame.f_code.co_name == "<module>")
    file = Path(importing.f_code.co_filename)
    rival = _plugins.get((kind, name))
    if rival and rival.file and rival.file != file:
        if workspace.is_users(rival.file) == workspace.is_users(file):
            raise InputError(f"'{name}' is also registered in {rival.file}. Rename one of them.")
        if workspace.is_users(rival.file):
            return
    summary = (source.__doc__ or "").partition("\n")[0]
    _plugins[kind, name] = Plugin(name, factory, options, file, summary, source)


def registrar(kind: Kind, name: str, options: type[Options]) -> Callable[[FactoryT], FactoryT]:
    def decorate(factory: FactoryT) -> FactoryT:
        register(kind, name, factory, options, factory)
        return factory

    if not isinstance(name, str):
        decorate(name)
    return decorate


def find(kind: Kind, name: str) -> Plugin | None:
    if name.startswith(OBJECT_PREFIX):
        if (kind, name) not in _objects:
            raise InputError(
                f"'{name}' was given to a Trainer as a Python object, and a checkpoint holds no"
                " code. In Python, pass it again in `overrides`. For the commands, register it in"
                f" the workspace's {kind}/ and train under that name."
            )
        return _objects[kind, name]
    declaration = re.compile(rf"register\w*\(\s*(name\s*=\s*)?[\"']{re.escape(name)}[\"']".encode())
    for module, file in _files(kind, declaration).items():
        if not _load(module, file):
            raise InputError(f"'{name}' is in {file}, which fails to load: {_broken[file]}")
    if kind == "algorithms":
        _load_custom_algorithms(name)
    if (kind, name) not in _plugins:
        load_all(kind)  # The name may be computed rather than spelled out.
    return _plugins.get((kind, name))


def require(kind: Kind, name: str) -> Plugin:
    if plugin := find(kind, name):
        return plugin
    raise unknown(kind, name)


def unknown(kind: Kind, name: str, more_names: tuple[str, ...] = ()) -> InputError:
    hint = suggest(name, [*load_all(kind), *more_names])
    message = f"there is no {kind[:-1]} called '{name}' in {workspace.root() / kind}.{hint}"
    message += f" `procgen-kit list {kind}` shows the names."
    return InputError("\n".join([message, *broken_files()]))


def load_all(kind: Kind) -> dict[str, Plugin]:
    for module, file in _files(kind, re.compile(b"register")).items():
        _load(module, file)
    if kind == "algorithms":
        _load_custom_algorithms(None)
    return {name: plugin for (its_kind, name), plugin in _plugins.items() if its_kind == kind}


def broken_files() -> list[str]:
    return [f"{file} fails to load: {cause}" for file, cause in _broken.items()]


def _files(kind: Kind, pattern: re.Pattern[bytes]) -> dict[str, Path]:
    modules = workspace.modules(kind).items()
    return {module: file for module, file in modules if pattern.search(file.read_bytes())}


def _load(module: str, file: Path) -> bool:
    if file not in _broken:
        try:
            prepare_for(file)
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            cause = str(error) if isinstance(error, InputError) else describe(error)
            _broken[file] = cause + advice_for(file)
    return file not in _broken


def _load_custom_algorithms(wanted: str | None) -> None:
    """Read CUSTOM_ALGORITHMS, which maps a name to a function that imports the class."""
    file = workspace.find_file("algorithms/registry.py")
    if not file or not _load("algorithms.registry", file):
        return
    for name, load in getattr(sys.modules["algorithms.registry"], "CUSTOM_ALGORITHMS", {}).items():
        if wanted not in (name, None):
            continue
        try:
            algorithm = load if isinstance(load, type) else load()
        except Exception as error:
            if wanted:
                files = (
                    Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)
                )
                advice = "".join({advice_for(f) for f in files if f.is_relative_to(file.parent)})
                raise InputError(
                    f"'{name}' in {file} fails to load: {describe(error)}{advice}"
                ) from None
            _broken[Path(f"{file}: {name}")] = describe(error)
        else:
            summary = (algorithm.__doc__ or "").partition("\n")[0]
            _plugins["algorithms", name] = Plugin(name, algorithm, Options, file, summary)
