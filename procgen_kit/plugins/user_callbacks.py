"""Loading `CustomCallbacks` from the workspace's callbacks.py."""

import importlib.util
import sys

from procgen_kit.compat.old_plugins import prepare_for
from procgen_kit.errors import InputError, describe, suggest
from procgen_kit.plugins import workspace
from procgen_kit.sampling.callbacks import HOOKS, Callbacks


def load_callbacks() -> Callbacks:
    file = workspace.find_file("callbacks.py")
    spec = file and importlib.util.spec_from_file_location("callbacks", file)
    if not file or not spec or not spec.loader:
        return Callbacks()
    try:
        prepare_for(file)
        module = sys.modules["callbacks"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        callbacks = module.CustomCallbacks()
        if hasattr(callbacks, "_adapted"):
            callbacks = callbacks._adapted()
    except Exception as error:
        raise InputError(f"{file} fails to load: {describe(error)}") from None
    if not isinstance(callbacks, Callbacks):
        raise InputError(f"{file}: CustomCallbacks should subclass procgen_kit.api.Callbacks.")
    for name in dir(callbacks):
        if name.startswith("on_") and not hasattr(Callbacks, name):
            raise InputError(f"{file}: no hook is called '{name}'.{suggest(name, HOOKS)}")
    return callbacks
