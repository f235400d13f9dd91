"""Gradient steps: accumulation, clipping, Adam or Muon, and the metrics to report.

Clipping and AdamW call torch's kernels directly. On one CPU thread, a whole step of a 3x64 MLP on
64 samples took 1.18 times as long with `clip_grad_norm_`, and 1.46 times with the fused
`torch.optim.AdamW` as well, which also takes over a second to load (torch 2.13).
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from procgen_kit.interruption import Interrupted
from procgen_kit.learning import gradients, muon, peers
from procgen_kit.learning.config import LearningConfig
from procgen_kit.learning.devices import has_bfloat16
from procgen_kit.learning.gradients import Loss
from procgen_kit.learning.planner import Planner
from procgen_kit.learning.schedules import Schedule, value_at
from procgen_kit.trees import Tree, leaves, take

_STATE = ("step", "exp_avg", "exp_avg_sq")
_BETA_1, _BETA_2 = 0.9, 0.999
_limit: ContextVar[tuple[int, set[Planner]] | None] = ContextVar("limit", default=None)


@contextmanager
def step_limit(steps: int) -> Iterator[set[Planner]]:
    """Interrupt an update once any loss has taken `steps`. Yield the planners of those that ran."""
    stepped: set[Planner] = set()
    token = _limit.set((steps, stepped))
    try:
        yield stepped
    finally:
        _limit.reset(token)


class Optimizer:
    """Trains the parameters of `module`. A `LearningAlgorithm` keeps its `lr` on schedule."""

    def __init__(
        self, module: nn.Module, config: LearningConfig, lr: Schedule | None = None
    ) -> None:
        """`lr`, if given, replaces the config's learning rate."""
        self._module, self._config = module, config
        self._parameters: list[Tensor] = [p for p in module.parameters() if p.requires_grad]
        self._steps = [parameter.new_zeros(()) for parameter in self._parameters]
        self._ones = list(map(torch.ones_like, self._steps))  # Added faster than a Python number.
        self._first, self._second = (
            list(map(torch.zeros_like, self._parameters)) for _ in range(2)
        )
        for_muon = muon.suited(module) if config.muon else set()
        self._by_muon = [at for at, each in enumerate(self._parameters) if each in for_muon]
        self._by_adam = [at for at, each in enumerate(self._parameters) if each not in for_muon]
        self._layers = list(module.modules())
        self._has_own_train = any(type(each).train is not nn.Module.train for each in self._layers)
        self._planners: dict[Any, Planner] = {}
        self._reached: set[Tensor] = set()
        """What its losses were found to be differentiable in, until the algorithm has looked."""
        self._reports: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._schedule = config.lr if lr is None else lr
        self.lr = 0.0 if lr is None else value_at(lr, 0)

    def step(self, loss: Loss, data: Tree, rows: Tensor | None = None) -> Tensor | None:
        """Take one step down `loss(module, samples)`, over these rows of `data`, or all of it.

        `loss` returns a scalar and a dict of scalar metrics. It is called once, on all the rows,
        unless it is marked with `independent_samples`. If its metrics include `errors`, `[sample]`,
        those are returned.
        """
        self._set_training(True)
        try:
            sums, report = self._gradient(loss, data, rows)
        finally:
            self._set_training(False)
        norm = report["grad_norm"] = torch.stack(torch._foreach_norm(sums)).norm()
        if (clip := self._config.grad_clip) is not None:
            torch._foreach_mul_(sums, (clip / (norm + 1e-6)).clamp(max=1))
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
        module, parameters, planner = self._module, self._parameters, self._planner(loss)
        everything = None
        if rows is None:
            first = leaves(data)[0]
            rows = everything = torch.arange(len(first), device=first.device)
        if limit := _limit.get():
            if planner.steps >= limit[0]:
                raise Interrupted
            limit[1].add(planner)
        planner.begin_step(loss, data, rows)
        reached = self._reached if planner.is_review_due else None

        def compute(share: Tensor) -> peers.Sums:
            plan = planner.plan(len(share))
            if plan.is_whole(len(share)):
                samples = data if share is everything else take(data, share)
                sums, report = gradients.of_whole(module, parameters, loss, samples, 1, reached)
                return gradients.own(sums, parameters), report
            return gradients.compute(module, parameters, loss, data, share, plan, reached)

        return peers.shared_out(compute, rows, may_split=not planner.obstacle)

    @torch.no_grad()
    def _apply_gradients(self, sums: list[Tensor]) -> None:
        torch._foreach_add_(self._steps, self._ones)
        if self._by_adam:
            self._adam(sums)
        if self._by_muon:
            self._muon(sums)
        for parameter, gradient in zip(self._parameters, sums, strict=True):
            parameter.grad = gradient

    def _adam(self, sums: list[Tensor]) -> None:
        """Take one step of AdamW, with torch's fused kernel."""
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

    def _planner(self, loss: Loss) -> Planner:
        key = tuple(getattr(loss, name, None) for name in ("__code__", "__qualname__"))
        key += (type(getattr(loss, "__self__", loss)),)
        if key not in self._planners:
            self._planners[key] = Planner(self._module, self._parameters, self._config)
        return self._planners[key]
