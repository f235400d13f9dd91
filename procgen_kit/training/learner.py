"""A policy and the algorithm that updates it, in one process."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

import torch
from gymnasium import Space

from procgen_kit import interruption
from procgen_kit.checkpoints.checkpoint import Snapshot
from procgen_kit.errors import RunError, print_notice, skipping_breakpoints
from procgen_kit.experiment.trial import Trial
from procgen_kit.learning.batch import Batch
from procgen_kit.learning.transfer import is_off_cpu, moved
from procgen_kit.seeding import derive_seed, random_state, seed_process, set_random_state

T = TypeVar("T")


class Learners(Protocol):
    """The learners of one trial, which all hold the same weights."""

    def call(self, function: Callable[["Learner"], T]) -> T:
        """Call `function` on each learner, and return what the first one answers."""

    def update(
        self, batch: Batch, timesteps: int, seconds_left: float, progress: float
    ) -> dict[str, float] | None:
        """Do `Learner.update` on all of them together."""


class Learner:
    """Builds a trial's policy and algorithm from its seed, and runs their updates."""

    def __init__(
        self,
        trial: Trial,
        spaces: tuple[Space[Any], Space[Any]],
        device: torch.device,
        seed: int | None = None,
    ) -> None:
        """`spaces` are the observation and action spaces. By default `seed` follows the trial's."""
        seed_process(derive_seed(trial.config.seed or 0, "learner") if seed is None else seed)
        self.device, self._is_restored = device, trial.experiment.restore is not None
        self.policy = trial.make_policy(*spaces).to(device)
        self.algorithm = trial.algorithm(trial.config, self.policy, device)
        self.algorithm._speed_up()

    def call(self, function: Callable[["Learner"], T]) -> T:
        """Call `function` on this learner, which thereby serves as a group of one."""
        return function(self)

    def update(
        self, batch: Batch, timesteps: int, seconds_left: float, progress: float
    ) -> dict[str, float] | None:
        """Learn from `batch`, and return the metrics, or None if the update was interrupted.

        `timesteps` were sampled before the batch, and `progress` runs from 0 to 1 over the run.
        """
        interruption.allow_seconds(seconds_left)
        self.algorithm._progress = progress
        # In Ray's workers a breakpoint would wait for ever for a remote debugger.
        is_remote = os.environ.get("PYTHONBREAKPOINT") == "ray.util.rpdb.set_trace"
        try:
            with skipping_breakpoints() if is_remote else contextlib.nullcontext():
                metrics: dict[str, float] = self.algorithm._update(batch, timesteps)
        except interruption.Interrupted:
            return None
        except RuntimeError as error:
            self._name_parts_left_on_cpu(error)
            raise
        _require_finite(metrics, (), timesteps)
        return metrics

    def _name_parts_left_on_cpu(self, error: RuntimeError) -> None:
        if self.device.type == "cpu" or "device" not in str(error):
            return
        for name, module in self.algorithm._parts(torch.nn.Module).items():
            if any(parameter.is_cpu for parameter in module.parameters()):
                error.add_note(
                    f"`{name}` has weights on the CPU, but training is on {self.device}. Add"
                    " `.to(device)` where you build it, or set config.device to cpu."
                )

    def summarize(
        self, mean_return: float | None, timesteps: int
    ) -> tuple[dict[str, float], dict[str, float]]:
        """End an iteration, and return the algorithm's summary and the speed of its parts."""
        metrics = self.algorithm.summarize()
        _require_finite(metrics, self.policy.parameters(), self.algorithm.timesteps)
        if mean_return is not None:
            self.algorithm._note_return(mean_return, timesteps)
        return metrics, self.algorithm._speeds()

    def message_for_envs(self) -> dict[str, Any] | None:
        return self.algorithm.message_for_envs()

    def weights(self) -> dict[str, torch.Tensor]:
        """Return the policy's state dict on the CPU, where it shares the policy's memory."""
        return {name: weight.cpu() for name, weight in self.policy.state_dict().items()}

    def snapshot(self, with_buffers: bool) -> Snapshot:
        state: dict[str, Any] = {"algorithm": self.algorithm._state(), "random": random_state()}
        buffers = self.algorithm._buffers() if with_buffers else {}
        if self.device.type != "cpu":  # A checkpoint is loaded onto the CPU.
            saved, parts = state["algorithm"] | buffers, self.algorithm._stateful_parts()
            state["on_device"] = [n for n in saved if n not in parts and is_off_cpu(saved[n])]
        return Snapshot(self.weights(), state, buffers)

    def restore(self, snapshot: Snapshot) -> None:
        self.policy.load_state_dict(snapshot.weights)
        state = snapshot.state["algorithm"] | snapshot.buffers
        # `restore` may turn a part off. Planning the run has checked that this is the cause.
        if self._is_restored and (unused := self.algorithm._unclaimed(state)):
            print_notice(f"This run has no use for the checkpoint's {', '.join(unused)}.")
            state = {name: value for name, value in state.items() if name not in unused}
        for name in state.keys() & snapshot.state.get("on_device", ()):
            state[name] = moved(state[name], self.device)
        self.algorithm._restore(state)
        set_random_state(snapshot.state["random"])


def _require_finite(
    metrics: dict[str, float], weights: Iterable[torch.Tensor], timesteps: int
) -> None:
    losses = [float(value) for name, value in metrics.items() if name.endswith("loss")]
    if not all(map(math.isfinite, losses)) or not all(w.isfinite().all() for w in weights):
        raise RunError(
            f"the loss stopped being finite after {timesteps:,} steps. That update was not"
            " saved. Look for NaN in the env's observations and rewards, lower lr, or set"
            " grad_clip."
        )
