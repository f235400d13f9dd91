"""Gradient steps: accumulation, clipping, Adam, and the means to report."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from procgen_kit.learning import gradients, peers
from procgen_kit.learning.config import LearningConfig
from procgen_kit.learning.gradients import Loss, Plan
from procgen_kit.trees import Tree


class Optimizer:
    """Trains the parameters of `module`. A `LearningAlgorithm` keeps its `lr` on schedule."""

    def __init__(self, module: nn.Module, config: LearningConfig) -> None:
        self._module, self._config = module, config
        self._parameters: list[Tensor] = [p for p in module.parameters() if p.requires_grad]
        self._adam = torch.optim.Adam(self._parameters, eps=config.adam_epsilon, fused=True)
        self._plans: dict[tuple[Any, int], Plan] = {}
        self._reports: defaultdict[str, list[Tensor]] = defaultdict(list)
        self.lr = 0.0

    def step(self, loss: Loss, data: Tree, rows: Tensor) -> None:
        """Take one step down `loss(module, samples)`, over the given rows of the tensors `data`.

        `loss` may be called on any part of the rows, and on several parts at once. So it must be a
        mean over its samples, use the module that it is handed, and change nothing.
        """

        def compute(share: Tensor) -> peers.Sums:
            plan = self._plan(loss, data, share)
            return gradients.compute(self._module, self._parameters, loss, data, share, plan)

        self._module.train()
        try:
            sums, report = peers.shared_out(compute, rows)
        finally:
            self._module.eval()
        for parameter, gradient in zip(self._parameters, sums, strict=True):
            parameter.grad = gradient
        norm = report["grad_norm"] = nn.utils.get_total_norm(sums, foreach=True)
        if self._config.grad_clip is not None:
            nn.utils.clip_grads_with_norm_(self._parameters, self._config.grad_clip, norm, True)
        self._adam.param_groups[0].update(lr=self.lr, eps=self._config.adam_epsilon)
        self._adam.step()
        for name, value in report.items():
            self._reports[name].append(value)

    def means(self) -> dict[str, float]:
        """What the steps since the last call reported, with `total_loss` and `grad_norm`."""
        means = {name: float(torch.stack(values).mean()) for name, values in self._reports.items()}
        self._reports.clear()
        return means

    def state_dict(self) -> dict[str, Any]:
        return self._adam.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(state)
        # Fused Adam walks raw memory, so its moments must be laid out as their parameters are.
        for parameter, moments in self._adam.state.items():
            for name in ("exp_avg", "exp_avg_sq"):
                moments[name] = torch.empty_like(parameter).copy_(moments[name])

    def _plan(self, loss: Loss, data: Tree, rows: Tensor) -> Plan:
        key = (getattr(loss, "__qualname__", None), len(rows))
        if key not in self._plans:
            size = self._config.micro_batch_size
            fixed = None if size == "auto" else size
            self._plans[key] = gradients.make_plan(self._module, loss, data, rows, fixed)
        return self._plans[key]
