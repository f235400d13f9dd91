"""Pickles that hold only data, so that loading someone else's runs none of their code.

`torch.load(weights_only=True)` cannot read pickle protocol 5, in which checkpoints store arrays.
"""

import importlib
import io
import pickle
import sys
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch

from procgen_kit.errors import InputError
from procgen_kit.learning.blocks import ResidualBlock
from procgen_kit.plugins import workspace

_DATA_TYPES = {
    "builtins": "bool bytearray bytes complex dict float frozenset int list range set slice str"
    " tuple",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "pathlib": "PosixPath PurePosixPath",
    "pathlib._local": "PosixPath PurePosixPath",
    "random": "Random",
    "types": "SimpleNamespace",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy._core.numeric": "_frombuffer",
    "numpy.random._mt19937": "MT19937",
    "numpy.random._pcg64": "PCG64 PCG64DXSM",
    "numpy.random._philox": "Philox",
    "numpy.random._sfc64": "SFC64",
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
    "torch": "Size Tensor device",
    "torch._C": "Generator",
    "torch._tensor": "_rebuild_from_type_v2",
    "torch._utils": "_rebuild_parameter _rebuild_parameter_with_state _rebuild_sparse_tensor"
    " _rebuild_tensor_v2 _rebuild_tensor_v3",
    "torch.nn.parameter": "Parameter",
    "torch.serialization": "_get_layout",
    "torch.storage": "UntypedStorage",
    "procgen_kit.learning.batch": "Batch",
}
_PACKAGES_OF_DATA_CLASSES = ("gymnasium.spaces.", "torch.nn.modules.")
_registered: dict[tuple[str, str], Any] = {}


def register_saved_types(*types: Any) -> None:
    """Let checkpoints hold objects of these classes from other packages.

    Loading a checkpoint may then call them with any arguments. Classes that the workspace's own
    files define need no registering.
    """
    _registered.update({(each.__module__, each.__qualname__): each for each in types})


def save(state: Any, stream: IO[bytes]) -> list[str]:
    """Write `state` as `torch.save` does, and return the types in it that `load` would refuse."""
    refused: set[str] = set()

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if callable(value) and (name := getattr(value, "__qualname__", None)):
                module = getattr(value, "__module__", None) or type(value).__module__
                if _allowed(module, name) is None:
                    refused.add(f"{module}.{name}")
            return NotImplemented

    module = SimpleNamespace(__name__=__name__, Pickler=Pickler)
    torch.save(state, stream, pickle_module=module, pickle_protocol=5)
    return sorted(refused)


def load(stream: IO[bytes]) -> Any:
    """Read what `save` wrote, with its tensors on the CPU."""
    # torch.load would also take its old format, or TorchScript, which is a program.
    is_zip = stream.read(4) == b"PK\x03\x04"
    stream.seek(0)
    if not is_zip or "constants.pkl" in torch._C.PyTorchFileReader(stream).get_all_records():
        raise InputError("is not a training state.")
    stream.seek(0)
    module = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
    return torch.load(stream, map_location="cpu", pickle_module=module, weights_only=False)


def loads(data: bytes) -> Any:
    """Read a plain pickle, under the same restrictions as `load`."""
    return _Unpickler(io.BytesIO(data)).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _SUBSTITUTES:
            return _SUBSTITUTES[module, name]
        if (found := _allowed(module, name)) is None:
            raise InputError(
                f"holds {f'{module}.{name}'!r:.200}, which is not plain data, so it was not loaded."
                " If your own plug-in saved it, import it in that file and pass it to"
                " `register_saved_types` (docs/extending.md#saved-state)."
            )
        return found


def _allowed(module: str, name: str) -> Any:
    """Return the class or function of this name if a pickle may refer to it, or else None."""
    if name in _DATA_TYPES.get(module, "").split():
        return getattr(importlib.import_module(module), name)
    if (module, name) in _registered:
        return _registered[module, name]
    if workspace.is_plugin_module(module):
        importlib.import_module(module)
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if module == "torch" and isinstance(found, torch.dtype):
        return found
    # A name that the module only imports, such as `Popen`, is not one of its own classes.
    if not isinstance(found, type) or found.__module__ != module:
        return None
    is_allowed = (
        (module == "numpy" and issubclass(found, np.generic))
        or (module == "torch" and issubclass(found, torch.TypedStorage))
        or module.startswith(_PACKAGES_OF_DATA_CLASSES)
        or workspace.has_imported(module)
    )
    return found if is_allowed else None


def _empty_array(kind: Any, shape: Any, dtype: Any) -> Any:
    return np.ndarray.__new__(kind or np.ndarray, shape, dtype)


def _load_storage(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


_SUBSTITUTES = {
    ("models.impala_cnn_torch", "ResidualBlock"): ResidualBlock,  # Its place in release 1.
    # Calling ndarray itself could turn a pickle's bytes into pointers.
    ("numpy", "ndarray"): None,
    ("numpy._core.multiarray", "_reconstruct"): _empty_array,
    # Tensors in a plain pickle go through this function, which unpickles without restrictions.
    ("torch.storage", "_load_from_bytes"): _load_storage,
}
