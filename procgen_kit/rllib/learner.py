"""RLlib's RLModule and Learner around a policy and its algorithm."""

import math
from typing import Any

import ray
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.torch import TorchRLModule

from procgen_kit import cpu, interruption
from procgen_kit.checkpoints.checkpoint import Snapshot
from procgen_kit.errors import RunError
from procgen_kit.runtime.workers import join_launch
from procgen_kit.seeding import derive_seed, random_state, seed_process, set_random_state


class PolicyModule(TorchRLModule):
    def setup(self) -> None:
        settings: Any = self.model_config
        trial = settings["job"].trial()
        seed_process(derive_seed(trial.config.seed, "learner"))
        self.policy = trial.make_policy(self.observation_space, self.action_space)


class DenseLearner(TorchLearner):
    def configure_optimizers(self) -> None:
        job, learners = self.config.job, self.config.num_learners
        if learners:
            join_launch(job.launch)
            cpu.configure(max(1, job.threads // learners))
        trial = job.trial()
        self._saves_buffers = trial.experiment.checkpoint_buffers
        self.policy = self.module[DEFAULT_MODULE_ID].policy
        self.algorithm = trial.algorithm(trial.config, self.policy, self.device)
        self.algorithm._speed_up()

    def _make_modules_ddp_if_necessary(self) -> None:
        """DDP would see only one forward method. The Optimizer sums the gradients itself."""

    def update(
        self, *, batch: Any, timesteps: int, seconds_left: float, share_spent: float
    ) -> dict[str, float]:
        interruption.allow_seconds(seconds_left)
        self.algorithm._share_spent = share_spent
        if isinstance(batch, ray.ObjectRef):
            batch = ray.get(batch)
        try:
            figures: dict[str, float] = self.algorithm._update(batch, timesteps)
        except interruption.Interrupted:
            figures = {}
        self._check(figures, timesteps)
        return figures

    def summarize(self, mean_return: float | None, timesteps: int) -> tuple[dict[str, float], ...]:
        """At an iteration's end: the algorithm's last figures, and the speed of its parts."""
        figures = self.algorithm.summarize()
        self._check(figures, self.algorithm.timesteps, self.policy.parameters())
        if mean_return is not None:
            self.algorithm._note_return(mean_return, timesteps)
        return figures, self.algorithm._speeds()

    def _check(self, figures: dict[str, float], timesteps: int, weights: Any = ()) -> None:
        losses = [float(value) for name, value in figures.items() if name.endswith("loss")]
        if not all(map(math.isfinite, losses)) or not all(w.isfinite().all() for w in weights):
            raise RunError(
                f"the loss stopped being finite after {timesteps:,} steps. That update was not"
                " saved. Look for NaN in the env's observations and rewards, lower lr, or set"
                " grad_clip."
            )

    def weights(self) -> dict[str, torch.Tensor]:
        return {name: weight.cpu() for name, weight in self.policy.state_dict().items()}

    def snapshot(self) -> Snapshot:
        state = {"algorithm": self.algorithm._state(), "random": random_state()}
        return Snapshot(
            self.weights(), state, self.algorithm._buffers() if self._saves_buffers else {}
        )

    def restore(self, snapshot: Snapshot) -> None:
        self.policy.load_state_dict(snapshot.weights)
        self.algorithm._restore(snapshot.state["algorithm"] | snapshot.buffers)
        set_random_state(snapshot.state["random"])

    def compute_loss_for_module(self, **kwargs: Any) -> Any:
        raise NotImplementedError("the algorithm's own `learn` computes the loss")
