"""Calling a marked loss on a few samples, to measure it and to test the model under it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from procgen_kit.learning.gradients import Footprint, Loss, replica_of
from procgen_kit.seeding import preserving_random_state
from procgen_kit.trees import Tree, take

_SWAPPED = (False, True, True, False, True, False, False, True)
"""Thue-Morse order, which parts neighbours, mirror images, and samples half a batch apart."""
_SIZE = len(_SWAPPED)


@dataclass(frozen=True)
class Probe:
    """Leaves the random generators and the module's buffers as it found them."""

    module: nn.Module
    parameters: list[Tensor]
    loss: Loss
    data: Tree
    rows: Tensor
    is_bfloat16: bool

    def footprint(self) -> Footprint:
        """Measure what each sample keeps for the backward pass, and whether the loss is random."""
        rows, sizes = self._rows(0), []
        for count in (_SIZE // 2, _SIZE):
            kept: dict[int, Tensor] = {}

            def note(tensor: Tensor, kept: dict[int, Tensor] = kept) -> Tensor:
                kept[tensor.data_ptr()] = tensor
                return tensor.detach()

            with self._undone() as effects, torch.autograd.graph.saved_tensors_hooks(note, _same):
                self._value(rows[:count])
            sizes.append(sum(tensor.nbytes for tensor in kept.values()))
        return Footprint(max(1, (sizes[1] - sizes[0]) // (_SIZE // 2)), "random" in effects)

    def obstacle(self) -> str | None:
        """Say how micro-batches would change the result, or return None if they would not.

        Two batches trade half of their samples. If samples are independent, the two losses and the
        two gradients add up as before. Each sample keeps its position, and so its dropout mask and
        its rounding, which allows a tight tolerance.
        """
        first, second = self._rows(0), self._rows(len(self.rows) // 2)
        swapped = torch.tensor(_SWAPPED, device=first.device)
        results = []
        for rows in (first, second, first.where(swapped, second), second.where(swapped, first)):
            with self._undone() as effects:
                value = self._value(rows)
                gradient = torch.autograd.grad(value, self.parameters, materialize_grads=True)
            if "buffers" in effects:
                return "the model changes its buffers in a forward pass"
            results.append((value.detach(), *gradient))
        values, *gradients = map(torch.stack, zip(*results, strict=True))
        tolerance = 3e-2 if self.is_bfloat16 else 1e-4 if first.is_cpu else 2e-3
        noise = 1e-3 * float(torch.stack([each.norm() for each in gradients]).norm())
        if not _adds_up(values, 1e-5, 1) or not all(
            _adds_up(g, tolerance, noise) for g in gradients
        ):
            return "the samples of a minibatch affect each other"
        if "random" not in effects:
            with self._undone():
                halves = torch.stack([self._value(half).detach() for half in first.chunk(2)])
            if not _adds_up(torch.cat([halves, values[:1], values[:1]]), tolerance, 1):
                return "the loss depends on the number of samples"
        return None

    def _rows(self, start: int) -> Tensor:
        places = torch.arange(start, start + _SIZE, device=self.rows.device)
        return self.rows[places % len(self.rows)]

    def _value(self, rows: Tensor) -> Tensor:
        return self.loss(replica_of(self.module), take(self.data, rows))[0]

    @contextlib.contextmanager
    def _undone(self) -> Iterator[set[str]]:
        """Undo the block's side effects, and then list them in the set that was yielded."""
        effects: set[str] = set()
        buffers = [
            (layer, name, buffer, buffer.clone())
            for layer in self.module.modules()
            for name, buffer in layer.named_buffers(recurse=False)
        ]
        generator = torch if self.rows.is_cpu else torch.get_device_module(self.rows.device)
        before = generator.get_rng_state()
        try:
            with preserving_random_state():
                yield effects
                if not torch.equal(before, generator.get_rng_state()):
                    effects.add("random")
        finally:
            generator.set_rng_state(before)
            for layer, name, buffer, saved in buffers:
                if not torch.equal(getattr(layer, name), saved):
                    effects.add("buffers")
                    setattr(layer, name, buffer)
                    buffer.detach().copy_(saved)


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _adds_up(four: Tensor, tolerance: float, floor: float) -> bool:
    """Whether the first two sum to the last two, relative to their size plus `floor`."""
    difference = (four[0] + four[1] - four[2] - four[3]).norm()
    return bool(difference <= tolerance * (four.norm() + floor))
