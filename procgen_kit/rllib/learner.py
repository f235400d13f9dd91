"""RLlib's `Learner`, as the actor that hosts one of the kit's, and the group of them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import ray
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.torch import TorchRLModule

from procgen_kit import cpu
from procgen_kit.errors import RunError, report
from procgen_kit.learning.batch import Batch
from procgen_kit.learning.transfer import moved
from procgen_kit.runtime.workers import join_launch
from procgen_kit.training.learner import Learner

T = TypeVar("T")


class SpacesModule(TorchRLModule):
    """Carries the env's spaces to a remote learner, which builds the policy from them."""


class DenseLearner(TorchLearner):
    """Hosts a learner when it is remote. A trainer with no remote learners has its own."""

    @functools.cached_property
    def learner(self) -> Learner:
        job, module = self.config.job, self.module[DEFAULT_MODULE_ID]
        join_launch(job.launch)
        cpu.configure(max(1, job.threads // self.config.num_learners))
        return Learner(job.trial(), (module.observation_space, module.action_space), self.device)

    def configure_optimizers(self) -> None:
        """Do nothing, since an algorithm makes its own optimisers."""

    def _make_modules_ddp_if_necessary(self) -> None:
        """Do nothing. DDP would see only one forward method, so `Optimizer` sums the gradients."""

    def compute_loss_for_module(self, **kwargs: Any) -> Any:
        raise NotImplementedError("the algorithm's own `learn` computes the loss")


class RemoteLearners:
    """RLlib's learner group, as the `Learners` of a trainer."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def call(self, function: Callable[[Learner], T]) -> T:
        replies = self._group.foreach_learner(lambda actor: _on_cpu(function, actor.learner))
        answers: list[T] = list(map(_value, replies))
        return answers[0]

    def update(
        self, batch: Batch, timesteps: int, seconds_left: float, progress: float
    ) -> dict[str, float] | None:
        shared = ray.put(batch)
        return self.call(
            lambda each: each.update(ray.get(shared), timesteps, seconds_left, progress)
        )


def _on_cpu(function: Callable[[Learner], T], learner: Learner) -> T:
    """Return `function(learner)` with its tensors on the CPU, since the caller has no GPU."""
    answer = function(learner)
    return answer if learner.device.type == "cpu" else moved(answer, torch.device("cpu"))


def _value(reply: Any) -> Any:
    if not reply.ok:
        error = reply.get()
        cause = getattr(error, "cause", None)
        raise cause if isinstance(cause, RunError) else RunError(f"in a learner:\n{report(error)}")
    return reply.get()
