"""Deciding, for one loss, whether its minibatches are split, and into what."""

import contextlib

import torch
from torch import Tensor, nn

from procgen_kit.errors import describe, notify, print_notice
from procgen_kit.learning import independence, peers
from procgen_kit.learning.config import LearningConfig
from procgen_kit.learning.devices import has_bfloat16
from procgen_kit.learning.gradients import Footprint, Loss, Plan, make_plan
from procgen_kit.learning.probe import Probe
from procgen_kit.trees import Tree


class Planner:
    """Splits minibatches only if the loss is marked and a probe finds the samples independent.

    Samples may begin to affect each other as the weights or the data change. So the probe is
    repeated at steps 1, 4, 16 and so on, and one failure holds for the rest of the run.
    """

    def __init__(self, module: nn.Module, parameters: list[Tensor], config: LearningConfig) -> None:
        self._module, self._parameters, self._config = module, parameters, config
        self._size = None if config.micro_batch_size == "auto" else config.micro_batch_size
        self._footprint: Footprint | None = None
        self._is_probed = False
        self.steps = 0
        self.obstacle: str | None = None
        """Why minibatches are computed whole, if they must be."""

    @property
    def is_review_due(self) -> bool:
        """Whether the number of this step is a power of 4."""
        return self.steps.bit_count() == 1 and self.steps.bit_length() % 2 == 1

    def begin_step(self, loss: Loss, data: Tree, rows: Tensor) -> None:
        """Count a step, and bring `obstacle` up to date. All learners reach the same verdict."""
        self.steps += 1
        if self.obstacle:
            return
        if self.is_review_due or not independence.is_marked(loss):
            self.obstacle, self._is_probed = independence.obstacle(self._module, loss), False
        if not self.obstacle and not self._is_probed and self._might_split(rows):
            self.obstacle = self._probe(loss, data, rows)
            if peers.have_peers() and peers.on_any(bool(self.obstacle), rows.device):
                self.obstacle = self.obstacle or "the probe failed on another learner"
        if self.obstacle:
            self._report()

    def plan(self, count: int) -> Plan:
        """Return how this process is to compute `count` samples."""
        if self.obstacle:
            return Plan(count, 1)
        if self._footprint is None or count < 4:
            return Plan(self._size or count, 1)
        return make_plan(self._footprint, count, self._size)

    def _might_split(self, rows: Tensor) -> bool:
        if peers.have_peers() or (self._size and self._size < len(rows)):
            return True
        is_measured = self._footprint is not None
        return rows.is_cpu and len(rows) >= 4 and (not is_measured or self._splits(len(rows)))

    def _splits(self, count: int) -> bool:
        return peers.have_peers() or not self.plan(count).is_whole(count)

    def _probe(self, loss: Loss, data: Tree, rows: Tensor) -> str | None:
        config = self._config
        is_bfloat16 = config.mixed_precision and has_bfloat16(rows.device)
        probe = Probe(self._module, self._parameters, loss, data, rows, is_bfloat16)
        with contextlib.ExitStack() as stack:
            if config.torch_compile and not rows.is_cpu:  # Or it compiles for the probe's shapes.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            try:
                if self._footprint is None and rows.is_cpu:
                    self._footprint = probe.footprint()
                self._is_probed = self._splits(len(rows))
                return probe.obstacle() if self._is_probed else None
            except Exception as error:  # If the whole minibatch fails too, that will be raised.
                return f"it fails on a few samples, with {describe(error)}"

    def _report(self) -> None:
        text = f"Minibatches are computed whole, since {self.obstacle}."
        if self._size:
            print_notice(f"micro_batch_size is not applied. {text} See docs/writing-a-loss.md.")
        elif peers.have_peers():
            print_notice(f"num_learners gains no speed. {text} See docs/writing-a-loss.md.")
        else:
            notify(f"{text} That can be slower on a CPU. See docs/writing-a-loss.md.")
