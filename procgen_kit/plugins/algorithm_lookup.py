"""What `run` may name: a plug-in, or else one of RLlib's own algorithms."""

import pkgutil
from typing import Any

from procgen_kit.errors import InputError
from procgen_kit.learning.algorithm import Algorithm
from procgen_kit.plugins import registry

_ONLY_IN_RLLIB = ("APPO", "DreamerV3", "IQL", "MARWIL")
_ALSO_IN_RLLIB = ("BC", "CQL", "DQN", "IMPALA", "SAC")


def find_algorithm(name: str) -> type[Algorithm[Any, Any]]:
    """Return the class of a registered algorithm, or the stand-in for one of RLlib's own."""
    if name.startswith("rllib/") or (
        name in _ONLY_IN_RLLIB and not registry.find("algorithms", name)
    ):
        # Found by name, as a plug-in is, so that Ray is imported only when a file asks for it.
        find = pkgutil.resolve_name("procgen_kit.rllib.stock:stock_algorithm")
        algorithm: type[Algorithm[Any, Any]] = find(name.removeprefix("rllib/"))
        return algorithm
    plugin = registry.find("algorithms", name)
    if plugin is None:
        stock = tuple(f"rllib/{each}" for each in _ALSO_IN_RLLIB)
        error = registry.unknown("algorithms", name, _ONLY_IN_RLLIB)
        raise (
            InputError(f"{error} RLlib's own is rllib/{name}.")
            if f"rllib/{name}" in stock
            else error
        )
    if not (isinstance(plugin.factory, type) and issubclass(plugin.factory, Algorithm)):
        place = f" in {plugin.file}" if plugin.file else ""
        raise InputError(f"'{name}'{place} should subclass procgen_kit.api.Algorithm.")
    return plugin.factory
