"""Gradient steps: accumulation, clipping, Adam or Muon, and the means to report."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from procgen_kit.learning import gradients, muon, peers
from procgen_kit.learning.config import LearningConfig
from procgen_kit.learning.devices import has_bfloat16
from procgen_kit.learning.gradients import Loss, Plan
from procgen_kit.learning.schedules import Schedule, value_at
from procgen_kit.trees import Tree, leaves

_STATE = ("step", "exp_avg", "exp_avg_sq")
_BETA_1, _BETA_2 = 0.9, 0.999


class Optimizer:
    """Trains the parameters of `module`. A `LearningAlgorithm` keeps its `lr` on schedule."""

    def __init__(
        self, module: nn.Module, config: LearningConfig, lr: Schedule | None = None
    ) -> None:
        """`lr`, if given, replaces the config's learning rate."""
        self._module, self._config = module, config
        self._parameters: list[Tensor] = [p for p in module.parameters() if p.requires_grad]
        self._steps = [parameter.new_zeros(()) for parameter in self._parameters]
        self._first, self._second = (
            list(map(torch.zeros_like, self._parameters)) for _ in range(2)
        )
        for_muon = muon.suited(module) if config.muon else set()
        self._by_muon = [at for at, each in enumerate(self._parameters) if each in for_muon]
        self._by_adam = [at for at, each in enumerate(self._parameters) if each not in for_muon]
        self._layers = list(module.modules())
        self._has_own_train = any(type(each).train is not nn.Module.train for each in self._layers)
        self._plans: dict[tuple[Any, int], Plan] = {}
        self._reports: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._schedule = config.lr if lr is None else lr
        self.lr = 0.0 if lr is None else value_at(lr, 0)

    def step(self, loss: Loss, data: Tree, rows: Tensor | None = None) -> Tensor | None:
        """Take one step down `loss(module, samples)`, over these rows of `data`, or all of it.

        `loss` may be called on any part of the rows, and on several parts at once. So it must be a
        mean over its samples, use the module that it is handed, and change nothing. If it reports
        `errors`, one for each sample, those are returned.
        """
        self._set_training(True)
        try:
            sums, report = self._gradient(loss, data, rows)
        finally:
            self._set_training(False)
        norm = report["grad_norm"] = torch.stack(torch._foreach_norm(sums)).norm()
        if self._config.grad_clip is not None:
            torch._foreach_mul_(sums, (self._config.grad_clip / (norm + 1e-6)).clamp(max=1))
        self._apply_gradients(sums)
        errors = report.pop(gradients.ERRORS, None)
        for name, value in report.items():
            self._reports[name].append(value)
        return errors

    def _set_training(self, mode: bool) -> None:
        if self._has_own_train:
            self._module.train(mode)
        else:  # The same, in a tenth of the time, which shows beside a small network.
            for layer in self._layers:
                vars(layer)["training"] = mode

    def _gradient(self, loss: Loss, data: Tree, rows: Tensor | None) -> peers.Sums:
        def compute(share: Tensor) -> peers.Sums:
            plan = self._plan(loss, data, share)
            if share is everything and plan.lanes == 1 and plan.micro_batch_size >= len(share):
                sums, report = gradients.of_whole(self._module, self._parameters, loss, data)
                return gradients.own(sums, self._parameters), report
            return gradients.compute(self._module, self._parameters, loss, data, share, plan)

        everything = None
        if rows is None:
            first = leaves(data)[0]
            rows = everything = torch.arange(len(first), device=first.device)
        return peers.shared_out(compute, rows)

    @torch.no_grad()
    def _apply_gradients(self, sums: list[Tensor]) -> None:
        torch._foreach_add_(self._steps, 1)
        if self._by_adam:
            self._adam(sums)
        if self._by_muon:
            self._muon(sums)
        for parameter, gradient in zip(self._parameters, sums, strict=True):
            parameter.grad = gradient

    def _adam(self, sums: list[Tensor]) -> None:
        """Call the fused AdamW kernel: torch.optim takes seconds to load, and is slow to call."""
        parameters, sums, first, second, steps = (
            [each[at] for at in self._by_adam]
            for each in (self._parameters, sums, self._first, self._second, self._steps)
        )
        torch._fused_adamw_(
            *(parameters, sums, first, second, [], steps),
            lr=self.lr,
            beta1=_BETA_1,
            beta2=_BETA_2,
            weight_decay=self._config.weight_decay,
            eps=self._config.adam_epsilon,
            amsgrad=False,
            maximize=False,
        )

    def _muon(self, sums: list[Tensor]) -> None:
        is_mixed = self._config.mixed_precision and has_bfloat16(sums[0].device)
        precision = torch.bfloat16 if is_mixed else torch.float32
        kept = 1 - self.lr * self._config.weight_decay
        for at in self._by_muon:
            step = muon.direction(sums[at], self._first[at], precision)
            self._parameters[at].mul_(kept).sub_(step, alpha=self.lr)
            # A run that goes on from here with Adam needs this, or its first steps are huge.
            self._second[at].lerp_(sums[at].square(), 1 - _BETA_2)

    def means(self) -> dict[str, float]:
        """Return the mean metrics since the last call, with `total_loss` and `grad_norm`."""
        means = {name: float(torch.stack(values).mean()) for name, values in self._reports.items()}
        self._reports.clear()
        return means

    def state_dict(self) -> dict[str, Any]:
        """Return the step counts and moments, under the names that torch's Adam uses."""
        moments = enumerate(zip(self._steps, self._first, self._second, strict=True))
        return {"state": {at: dict(zip(_STATE, each, strict=True)) for at, each in moments}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # In place: the kernel walks raw memory, so moments must be laid out like parameters.
        for at, own in self.state_dict()["state"].items():
            for name, saved in state["state"].get(at, {}).items():
                own[name].copy_(saved)

    def _plan(self, loss: Loss, data: Tree, rows: Tensor) -> Plan:
        key = (getattr(loss, "__qualname__", None), len(rows))
        if key not in self._plans:
            size = self._config.micro_batch_size
            fixed = None if size == "auto" else size
            self._plans[key] = gradients.make_plan(self._module, loss, data, rows, fixed)
        return self._plans[key]
