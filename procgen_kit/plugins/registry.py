"""Names for algorithms, models and envs. A file is imported only when its name is wanted."""

import contextlib
import os
import re
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from procgen_kit.errors import InputError, describe, suggest
from procgen_kit.options import Options
from procgen_kit.plugins import importer, workspace
from procgen_kit.plugins.old_plugins import advice_for, prepare_for
from procgen_kit.plugins.registration import (
    Entry,
    Kind,
    Origin,
    Plugin,
    entries,
    summary_of,
)

OBJECT_PREFIX = "python/"
"""It begins the name of a plug-in that was given as an object."""
_PLAIN_USES = re.compile(rb'register\w*\(\s*"[^"]*"\s*[,)]|import \(?(\s*\w+,)*\s*\w*\)?$', re.M)
"""A call that spells its name out, or an import without `as`."""
_objects: dict[tuple[Kind, str], Plugin] = {}
_broken: dict[Path, str] = {}


def use_workspace(folder: str | os.PathLike[str]) -> None:
    """Find algorithms, models, envs and callbacks in this folder, before the shipped ones.

    The previous workspace's files are unloaded. What a script or a notebook has registered stays.
    """
    if not (folder := Path(folder).expanduser()).is_dir():
        raise InputError(f"{folder}: there is no such folder, so it cannot be a workspace.")
    if workspace.activate(folder):
        unloaded = importer.unload_stale_modules()
        for key, entry in list(entries.items()):
            if key[0] is Origin.WORKSPACE or entry.module in unloaded:
                del entries[key]
        _broken.clear()


def define(objects: Mapping[tuple[Kind, str], Plugin]) -> None:
    """Make these names mean these objects, until others are defined under them."""
    _objects.update(
        {key: each for key, each in objects.items() if key[1].startswith(OBJECT_PREFIX)}
    )


@contextlib.contextmanager
def preserving_objects() -> Iterator[None]:
    """Give the objects' names their present meanings back when the block ends."""
    before = dict(_objects)
    try:
        yield
    finally:
        define(before)


def missing_object(kind: Kind, name: str) -> InputError:
    return InputError(
        f"'{name}' was given to a Trainer as a Python object, and a checkpoint holds no"
        " code. In Python, pass it again in `overrides`. For the commands, register it in"
        f" the workspace's {kind}/ and train under that name."
    )


def registered(kind: Kind, source: Any) -> Plugin | None:
    """Return the plug-in that a class or a function has been registered as, if any."""
    own = _loaded(kind).values()
    return next((each for each in own if source in (each.factory, each.source)), None)


def find(kind: Kind, name: str) -> Plugin | None:
    if name.startswith(OBJECT_PREFIX):
        if (kind, name) not in _objects:
            raise missing_object(kind, name)
        return _objects[kind, name]
    if (Origin.PROGRAM, kind, name) in entries:
        return _loaded(kind)[name]
    declaration = re.compile(rf"register\w*\(\s*(name\s*=\s*)?[\"']{re.escape(name)}[\"']".encode())
    for file in _files(kind, declaration):
        if not _load(file):
            raise InputError(f"'{name}' is in {file}, which fails to load: {_broken[file]}")
        if workspace.is_shipped(file):  # A file in its place may give the name by a variable.
            own = workspace.root() / file.relative_to(workspace.DEFAULT)
            if own.is_file() and b"register" in own.read_bytes():
                _load(own)
    if kind == "algorithms":
        _load_custom_algorithms(name)
    if name not in _loaded(kind):  # It may be computed rather than spelled out.
        for file in _files(kind, re.compile(b"register")):
            if b"register" in _PLAIN_USES.sub(b"", file.read_bytes()):
                _load(file)
    return _loaded(kind).get(name)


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
    """Import every file of this kind that registers something, and return the plug-ins by name."""
    for file in _files(kind, re.compile(b"register")):
        _load(file)
    if kind == "algorithms":
        _load_custom_algorithms(None)
    return _loaded(kind)


def shipped(kind: Kind) -> dict[str, Plugin]:
    """Return the shipped plug-ins by name, even those that the user has replaced."""
    load_all(kind)
    return {
        key[2]: each.plugin for key, each in entries.items() if key[:2] == (Origin.SHIPPED, kind)
    }


def broken_files() -> list[str]:
    return [f"{file} fails to load: {cause}" for file, cause in _broken.items()]


def _loaded(kind: Kind) -> dict[str, Plugin]:
    keys = sorted((key for key in entries if key[1] == kind), key=lambda key: key[0])
    return {key[2]: entries[key].plugin for key in keys}


def _files(kind: Kind, pattern: re.Pattern[bytes]) -> list[Path]:
    """Return the workspace's files that match, and then the shipped ones, hidden or not."""
    files = (f for layer in workspace.layers() for f in workspace.modules_in(layer, kind).values())
    return [file for file in files if pattern.search(file.read_bytes())]


def _load(file: Path) -> bool:
    if file not in _broken:
        try:
            prepare_for(file)
            importer.import_file(file)
        except (Exception, SystemExit) as error:
            cause = str(error) if isinstance(error, InputError) else describe(error)
            _broken[file] = cause + advice_for(file)
    return file not in _broken


def _load_custom_algorithms(wanted: str | None) -> None:
    """Read each CUSTOM_ALGORITHMS, which maps a name to a function that imports the class."""
    for file in (layer / "algorithms/registry.py" for layer in workspace.layers()):
        if not file.is_file() or not _load(file):
            continue
        module = importer.import_file(file)
        table = getattr(module, "CUSTOM_ALGORITHMS", {})
        if not isinstance(table, Mapping):
            _broken[file] = "CUSTOM_ALGORITHMS should be a dict."
            continue
        origin = Origin.SHIPPED if workspace.is_shipped(file) else Origin.WORKSPACE
        for name, load in table.items():
            if wanted not in (name, None):
                continue
            try:
                algorithm = load if isinstance(load, type) else load()
            except Exception as error:
                if wanted:
                    raise _failure_in_table(name, file, error) from None
                _broken[Path(f"{file}: {name}")] = describe(error)
            else:
                plugin = Plugin(name, algorithm, Options, file, summary_of(algorithm))
                entries[origin, "algorithms", name] = Entry(plugin, module.__name__)


def _failure_in_table(name: str, table: Path, error: Exception) -> InputError:
    files = (Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__))
    advice = "".join({advice_for(file) for file in files if file.is_relative_to(table.parent)})
    return InputError(f"'{name}' in {table} fails to load: {describe(error)}{advice}")
