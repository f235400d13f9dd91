"""Keeping a GPU busy. This needs only torch and NumPy, and on a CPU computes the same."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from procgen_kit import cpu
from procgen_kit.errors import RunError
from procgen_kit.trees import Tree, to_tensors, tree_map

IS_MODEL = "_is_model"
"""An attribute that marks the network that an experiment names, apart from its heads."""
_WARM_UPS = 3


def pinned(arrays: Tree, device: torch.device) -> Tree:
    """Return uninitialised arrays like these in pinned memory, or these if `device` is not CUDA."""
    if device.type != "cuda":
        return arrays
    return tree_map(lambda tensor: _staging(tensor, device).numpy(), to_tensors(arrays))


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to `device` without waiting for the GPU. It may be reused at once."""
    if device.type != "cuda":
        return tensor.to(device)
    # `pin_memory` would return a pinned tensor itself, which the caller may then overwrite.
    return _staging(tensor, device).copy_(tensor).to(device, non_blocking=True)


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` computes in `bfloat16` natively, as GPUs do from Ampere on."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and cpu.has_bfloat16()


def speed_up(
    modules: Iterable[nn.Module], device: torch.device, bfloat16: bool, compiled: bool
) -> None:
    """Autocast or compile the models within these modules. Their weights stay as they are."""
    for model in nn.ModuleList(modules).modules():
        if IS_MODEL in vars(model) and "forward" not in vars(model):
            forward: Any = InBfloat16(model.forward, device.type) if bfloat16 else model.forward
            if bfloat16 or compiled:
                vars(model)["forward"] = torch.compile(forward) if compiled else forward


@dataclass(frozen=True)
class InBfloat16:
    """A model's `forward`, run under autocast and returning `float32`."""

    forward: Callable[..., Tensor]
    device_type: str

    def __call__(self, *inputs: Tree, **named: Tree) -> Tensor:
        # A recorded graph cannot use the cache.
        with torch.autocast(self.device_type, torch.bfloat16, cache_enabled=False):
            return self.forward(*inputs, **named).float()

    def for_replica(self, model: nn.Module, replica: nn.Module) -> "InBfloat16":
        if not isinstance(self.forward, MethodType) or self.forward.__self__ is not model:
            return self
        return replace(self, forward=MethodType(self.forward.__func__, replica))


def _staging(like: Tensor, device: torch.device) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, pin_memory=device.type == "cuda")


class Inference:
    """A function of arrays of fixed shapes. The host is free between `start` and `finish`.

    If `graphed`, a GPU records its kernels once and replays them. The function must then depend on
    tensors alone, and never read one on the host.
    """

    def __init__(self, function: Callable[[Tree], Tree], device: torch.device, graphed: bool):
        self._function, self._device = function, device
        self._is_graphed = graphed and device.type == "cuda"
        self._done = torch.cuda.Event() if device.type == "cuda" else None
        self._staged: Tree = None
        self._results: Tree = None
        self.is_started = False

    @torch.no_grad()
    def start(self, arrays: Tree) -> None:
        given, device = to_tensors(arrays), self._device
        if self._staged is None:
            self._staged = tree_map(lambda each: _staging(each, device), given)
            self._inputs = tree_map(lambda each: each.to(device, copy=True), given)
            if self._is_graphed:
                self._record()
        if self._done:  # If the last start was not finished, its copy may still read the buffers.
            self._done.synchronize()
        tree_map(Tensor.copy_, self._staged, given)
        try:
            self._enqueue()
        finally:
            if self._done:
                self._done.record(torch.cuda.current_stream(device))
        self.is_started = True

    def _enqueue(self) -> None:
        tree_map(self._copy, self._inputs, self._staged)
        if self._is_graphed:
            self._graph.replay()
        else:
            self._outputs = self._function(self._inputs)
        if self._results is None or not self._is_graphed:  # What a policy records may change.
            self._results = tree_map(lambda each: _staging(each, self._device), self._outputs)
        tree_map(self._copy, self._results, self._outputs)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        """Copy asynchronously only where there is an event to wait for."""
        target.copy_(source, non_blocking=self._done is not None)

    def finish(self) -> Tree:
        if self._done:
            self._done.synchronize()
        self.is_started = False
        return tree_map(lambda each: each.numpy().copy(), self._results)

    def _record(self) -> None:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # Libraries choose their kernels in the first calls.
            for _ in range(_WARM_UPS):
                self._function(self._inputs)
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._outputs = self._function(self._inputs)
        except RuntimeError as error:
            raise RunError(f"config.cuda_graphs: this model cannot be recorded: {error}") from None
