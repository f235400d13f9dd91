"""A second device for machines that have none. It computes on the CPU, by a GPU's rules."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

DEVICE = torch.device("mps", 0)
_CPU = torch.device("cpu")
_TENSOR_TYPES = {Tensor, torch.nn.Parameter, torch.nn.UninitializedParameter}
_FACTORIES = {"arange", "empty", "eye", "full", "linspace", "ones", "rand", "randint", "randn"}
_FACTORIES |= {"randperm", "zeros"}
_CONVERSIONS = {"as_tensor", "asarray", "tensor"}
_FOLLOW_THEIR_FIRST = {"copy_", "expand_as", "new_tensor", "reshape_as", "tensor_split", "view_as"}
_FOLLOW_THEIR_FIRST |= {"_has_compatible_shallow_copy_type", "__deepcopy__", "new_full"}
_PASSED_THROUGH = {"device", "_parse_to", "__set__data", "__len__", "dim", "size", "stride"}
_PASSED_THROUGH |= {f"__get__{name}" for name in ("dtype", "ndim", "requires_grad", "shape")}
_TAKE_NO_CPU_SCALARS = {"cat", "stack", "equal", "clamp", "index_select", "gather"}


def is_on_device(tensor):
    is_lazy = type(tensor) is torch.nn.UninitializedParameter
    return not is_lazy and "is_on_device" in tensor.untyped_storage().__dict__


def _tensors(value):
    found = []
    for each in value if isinstance(value, (list, tuple)) else (value,):
        if type(each) in _TENSOR_TYPES:
            found.append(each)
        elif isinstance(each, (list, tuple)):
            found += _tensors(each)
    return found


class StandInDevice(TorchFunctionMode):
    """Within this mode, tensors can be moved to `DEVICE`. A mark on their storage says so.

    As on a GPU, they mix with no CPU tensor but a scalar or an index, and NumPy cannot read them.
    As on MPS, none can be `float64`.
    """

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = function.__name__, keywords or {}
        if name in ("__get__", "__set__"):
            name += function.__self__.__name__
        if name in ("__get__device", "__get__is_cpu") and is_on_device(arguments[0]):
            return DEVICE if name == "__get__device" else False
        if name in ("to", "cpu", "type_as"):
            return self._move(name, *arguments, **keywords)
        if name in _PASSED_THROUGH:
            return function(*arguments, **keywords)
        if name == "numpy" and keywords.get("force"):
            return self._move("cpu", arguments[0].detach()).numpy()
        given = _tensors((*arguments, *keywords.values()))
        if keywords.get("device") is not None:
            there = torch.device(keywords["device"]).type == DEVICE.type
            result = function(*arguments, **keywords | {"device": _CPU})
            is_there = any(result is each for each in given) and is_on_device(result)
            if name in _CONVERSIONS and there != is_there:
                result = result.clone()
        else:
            there = any(map(is_on_device, given)) and self._judge(name, given, arguments)
            result = function(*arguments, **keywords)
        if there and keywords.get("generator") is not None:
            raise RuntimeError(f"{name}: a CPU generator cannot fill a tensor on {DEVICE}")
        return self._marked(result) if there else result

    def _judge(self, name, given, arguments):
        """Raise where a GPU would. Otherwise return whether the result is on the device."""
        if name in ("numpy", "__array__"):
            raise TypeError(f"a tensor on {DEVICE} cannot be converted to NumPy")
        if name in _FACTORIES or name in _CONVERSIONS:
            return name in _CONVERSIONS and isinstance(arguments[0], Tensor)
        there = is_on_device(given[0])
        if name in _FOLLOW_THEIR_FIRST:
            return there
        if name in ("__getitem__", "__setitem__"):
            indices = [each for each in _tensors(arguments[1]) if each.ndim]
            parts = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            is_copy = not any(isinstance(each, list) or getattr(each, "ndim", 0) for each in parts)
            values = [] if is_copy else [each for each in _tensors(arguments[2:]) if each.ndim]
            is_mixed = any(is_on_device(each) != there for each in values)
            is_mixed |= not there and any(map(is_on_device, indices))
        else:
            is_in_place = name.endswith("_") and not name.endswith("__")
            is_in_place |= name in ("__iadd__", "__isub__", "__imul__", "__itruediv__")
            is_strict = name in _TAKE_NO_CPU_SCALARS
            is_mixed = any((each.ndim or is_strict) and not is_on_device(each) for each in given)
            is_mixed, there = is_mixed or (is_in_place and not there), True
        if is_mixed:
            raise RuntimeError(f"{name}: expected one device, but found {DEVICE} and cpu")
        return there

    def _move(self, name, tensor, *arguments, **keywords):
        target, arguments = keywords.pop("device", None), list(arguments)
        if name == "cpu":
            target = _CPU
        elif arguments and isinstance(arguments[0], Tensor):
            target = DEVICE if is_on_device(arguments[0]) else _CPU
            arguments[0] = arguments[0].dtype
        elif arguments and not isinstance(arguments[0], torch.dtype):
            target = arguments.pop(0)
        was_there = is_on_device(tensor)
        there = was_there if target is None else torch.device(target).type == DEVICE.type
        result = tensor.to(_CPU, *arguments, **keywords)
        if there != was_there and result is tensor:
            result = tensor.clone()
        return self._marked(result) if there else result

    def _marked(self, result):
        for tensor in _tensors(result):
            if tensor.dtype == torch.float64:
                raise TypeError(f"{DEVICE} has no float64")
            tensor.untyped_storage().is_on_device = True
        return result
