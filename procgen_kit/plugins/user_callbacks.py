"""Loading `CustomCallbacks` from the workspace's callbacks.py."""

import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType

from procgen_kit.errors import InputError, describe, suggest
from procgen_kit.plugins import workspace
from procgen_kit.plugins.importer import WorkspaceLoader
from procgen_kit.plugins.old_plugins import prepare_for
from procgen_kit.sampling.callbacks import EPISODE_HOOKS, HOOKS, Callbacks, overrides

_IS_LOADED = "_is_from_workspace"


def load_callbacks() -> Callbacks:
    """Return the workspace's callbacks, or the shipped ones if its callbacks.py is unrelated."""
    file = workspace.find_file("callbacks.py")
    if not file or not re.search(
        rb"CustomCallbacks|DefaultCallbacks|procgen_kit", file.read_bytes()
    ):
        file = workspace.DEFAULT / "callbacks.py"
    try:
        prepare_for(file)
        callbacks = _run(file).CustomCallbacks()
        if hasattr(callbacks, "_adapted"):
            callbacks = callbacks._adapted()
    except Exception as error:
        raise InputError(f"{file} fails to load: {describe(error)}") from None
    if not isinstance(callbacks, Callbacks):
        raise InputError(f"{file}: CustomCallbacks should subclass procgen_kit.api.Callbacks.")
    _require_known_hooks(callbacks, str(file))
    vars(callbacks)[_IS_LOADED] = True
    return callbacks


def given_or_loaded(callbacks: object) -> Callbacks:
    """Return the callbacks that a script handed over, checked, or for None the workspace's."""
    if callbacks is None:
        return load_callbacks()
    if not isinstance(callbacks, Callbacks):
        raise InputError(
            "callbacks: should be one instance of a subclass of procgen_kit.api.Callbacks, such as"
            f" MyCallbacks(), but is {callbacks!r:.60}."
        )
    _require_known_hooks(callbacks, "callbacks")
    return callbacks


def _require_known_hooks(callbacks: Callbacks, place: str) -> None:
    for name in dir(callbacks):
        is_method = name.startswith("on_") and callable(getattr(callbacks, name))
        if is_method and not hasattr(Callbacks, name):
            raise InputError(f"{place}: no hook is called '{name}'.{suggest(name, HOOKS)}")


def for_evaluation(callbacks: Callbacks) -> Callbacks:
    """Return another instance of the workspace's callbacks, so that their state stays training's.

    An object that a script handed over cannot be made again, and is returned as it is.
    """
    has_hooks = any(overrides(callbacks, hook) for hook in EPISODE_HOOKS)
    return load_callbacks() if has_hooks and _IS_LOADED in vars(callbacks) else callbacks


def _run(file: Path) -> ModuleType:
    """Run the file afresh, as `callbacks` unless the program has its own module of that name."""
    if loaded := sys.modules.get("callbacks"):
        is_free = isinstance(getattr(loaded, "__loader__", None), WorkspaceLoader)
        if not is_free and Path(getattr(loaded, "__file__", None) or "").resolve() == file:
            return loaded
    else:
        found = importlib.util.find_spec("callbacks")
        is_free = found is not None and Path(found.origin or "").resolve() == file.resolve()
    is_own = is_free and file.parent == workspace.root()
    name = "callbacks" if is_own else f"{workspace.WORKSPACE_ROOT}.callbacks"
    loader = WorkspaceLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec, "it is given a loader"
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
