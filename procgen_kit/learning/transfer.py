"""Moving the tensors inside any object, such as an algorithm's state, between devices."""

import io
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle
import torch
from torch import Tensor, nn

T = TypeVar("T")


def moved(value: T, device: torch.device) -> T:
    """Return a copy of `value` whose tensors are on `device`.

    Contiguous arrays, and tensors that are there already, share their memory with the original's.
    """

    def move(tensor: Tensor) -> Tensor:
        data = tensor.detach().to(device)
        return nn.Parameter(data, tensor.requires_grad) if type(tensor) is nn.Parameter else data

    tensors: dict[int, Tensor] = {}
    buffers: list[pickle.PickleBuffer] = []
    stream = _pickled(value, tensors, buffers.append)
    copies = {key: move(tensor) for key, tensor in tensors.items()}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> Tensor:
            return copies[key]

    copy: T = Unpickler(stream, buffers=buffers).load()
    return copy


def is_off_cpu(value: Any) -> bool:
    """Return whether `value` holds tensors, none of which is on the CPU."""
    tensors: dict[int, Tensor] = {}
    _pickled(value, tensors, lambda buffer: None)
    return bool(tensors) and not any(tensor.is_cpu for tensor in tensors.values())


def _pickled(
    value: Any, tensors: dict[int, Tensor], on_buffer: Callable[[pickle.PickleBuffer], None]
) -> io.BytesIO:
    """Pickle `value` without its arrays' data, and put its tensors into `tensors` by their ids."""

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, each: Any) -> int | None:
            if not isinstance(each, Tensor):
                return None
            tensors[id(each)] = each
            return id(each)

    Pickler(stream := io.BytesIO(), 5, on_buffer).dump(value)
    stream.seek(0)
    return stream
