"""One of RLlib's own algorithms as a trial, with the kit's results and checkpoints."""

import pickle
import threading
import time
from pathlib import Path
from typing import Any

import torch
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core import COMPONENT_ENV_TO_MODULE_CONNECTOR, DEFAULT_MODULE_ID
from ray.rllib.utils.filter import RunningStat
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from procgen_kit import interruption
from procgen_kit.checkpoints import safe_pickle
from procgen_kit.checkpoints.checkpoint import Snapshot
from procgen_kit.errors import RunError, located
from procgen_kit.experiment.stop import BY_CALLBACK
from procgen_kit.plugins.user_callbacks import load_callbacks
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.stock_config import stock_config
from procgen_kit.rllib.trainable import RunAlgorithm
from procgen_kit.runtime.ray_internals import arrays_without_pickle, set_iteration
from procgen_kit.sampling.episode_window import EpisodeWindow
from procgen_kit.sampling.sampler import Sample
from procgen_kit.seeding import random_state, set_random_state
from procgen_kit.training.recorder import Recorder
from procgen_kit.trees import to_tensors

FILTER, STEPS = "observation_filter.", "steps_sampled"
"""Among the weights: the filter's statistics, and the step count that ε follows."""
_ADAPTED = ("curr_kl_coeffs_per_module", "curr_log_alpha")
"""Learner attributes that RLlib's own state leaves out."""


class StockRun(RunAlgorithm):
    """Mixed into one of RLlib's algorithms, it makes a trial that writes a run directory."""

    @classmethod
    def rllib_config(cls, job: Job, timesteps: int) -> Any:
        return stock_config(job, timesteps)

    @staticmethod
    def _get_env_id_and_creator(env: Any, config: Any) -> tuple[None, Any]:
        """The runner takes a function as `env`, but Algorithm's own check would not."""
        return None, env

    def start(self, **kwargs: Any) -> None:
        trial, folder = self.trial, Path(self.job.folder)
        self.recorder, checkpoint = Recorder.of_run(
            trial, load_callbacks(), folder, self.job.storage
        )
        self.recorder.trainer, self.run_dir = self, folder
        self._episodes = EpisodeWindow(trial.config.metrics_num_episodes_for_smoothing)
        self.build_workers(self.recorder.timesteps, **kwargs)
        if checkpoint:
            self.load_snapshot(checkpoint.snapshot())

    def run_iteration(self) -> dict[str, Any]:
        self.recorder.begin_iteration()
        set_iteration(self, self.recorder.iteration)
        return self.recorder.record(self._metrics(), self)

    def checkpoint_now(self) -> int:
        self.recorder.checkpoint(self)
        return self.recorder.iteration

    def request_stop(self) -> None:
        """End training after the iteration that is running, as `Trainer.request_stop` does."""
        self.recorder.request_stop(BY_CALLBACK)

    def _metrics(self) -> dict[str, Any]:
        """Run one of RLlib's iterations, and count its steps and episodes as the kit does."""
        began, timesteps, faults = time.monotonic(), 0, 0
        try:
            with register_optimizer_step_pre_hook(_stop_if_due):
                result: dict[str, Any] = self.step()
        except interruption.Interrupted:  # From there, or from an env in this process.
            result = {}
        learners = result.get("learners", {})
        if self.env_runner_group:
            drained = self.env_runner_group.foreach_env_runner(_drain)
            timesteps = sum(sample.game_steps for sample in drained)
            faults = sum(sample.env_faults for sample in drained)
            self._episodes.add([outcome for sample in drained for outcome in sample.outcomes])
        else:  # Offline, the steps are those that were read.
            timesteps = int(learners.get("__all_modules__", {}).get("num_env_steps_trained", 0))
        if not all(weight.isfinite().all() for weight in self.policy_weights().values()):
            raise RunError(
                f"the weights stopped being finite after {self.recorder.timesteps:,} steps, and"
                " were not saved."
            )
        ours = self._episodes.results()
        ours["env_runners"] = result.get("env_runners", {}) | ours["env_runners"]
        return (
            result
            | ours
            | {
                "timesteps_this_iter": timesteps,
                "env_faults_this_iter": faults,
                "time_this_iter_s": time.monotonic() - began,
            }
        )

    def policy_weights(self) -> dict[str, Tensor]:
        state = self.learner_group.get_state(components="learner/rl_module")
        weights = dict(to_tensors(dict(state["learner"]["rl_module"][DEFAULT_MODULE_ID])))
        runner = self.env_runner
        pipeline = env_to_module(runner) if runner else self.env_to_module_connector
        for connector in pipeline[MeanStdFilter] if pipeline else ():
            statistics = RunningStat.from_state(connector.get_state()[None]["running_stats"][0])
            for name in ("num_pushes", "mean_array", "sum_sq_diff_array"):
                weights[FILTER + name] = torch.tensor(getattr(statistics, name))
        return weights | {STEPS: torch.tensor(self.recorder.timesteps)}

    def snapshot(self, with_buffers: bool) -> Snapshot:
        (adapted, *_) = self.learner_group.foreach_learner(_adapted_values)
        state = {
            "rllib": pickle.dumps(self.get_state(), protocol=5),
            "adapted": adapted.get(),
            "episodes": self._episodes.state_dict(),
            "random": random_state(),
        }
        buffer = self.local_replay_buffer if with_buffers else None
        buffers = {} if buffer is None else {"replay": buffer.get_state()}
        return Snapshot(self.policy_weights(), state, buffers)

    def load_snapshot(self, snapshot: Snapshot) -> None:
        state = snapshot.state
        with located("the checkpoint's RLlib state"), arrays_without_pickle():
            rllib_state = safe_pickle.loads(state["rllib"])
            if not self.env_runner_group:  # Offline. RLlib would send the weights to its runners.
                self.learner_group.set_state(rllib_state.pop("learner_group"))
            self.set_state(rllib_state)
            if snapshot.buffers:
                self.local_replay_buffer.set_state(snapshot.buffers["replay"])
        self.learner_group.foreach_learner(_restore_adapted, values=state["adapted"])
        self._episodes.load_state_dict(state["episodes"])
        set_random_state(state["random"])


def env_to_module(runner: Any) -> Any:
    """Return an env runner's pipeline of connectors from the env to the RLModule."""
    return dict(runner.get_checkpointable_components())[COMPONENT_ENV_TO_MODULE_CONNECTOR]


def _stop_if_due(*_: object) -> None:
    if threading.current_thread() is threading.main_thread():  # Not in APPO's learner thread.
        interruption.check()


def _drain(runner: Any) -> Sample:
    return runner.env.unwrapped.drain() if runner.env else Sample()


def _adapted_values(learner: Any) -> dict[str, Tensor]:
    present = (name for name in _ADAPTED if hasattr(learner, name))
    return {name: getattr(learner, name)[DEFAULT_MODULE_ID].detach().cpu() for name in present}


def _restore_adapted(learner: Any, values: dict[str, Tensor]) -> None:
    for name, value in values.items():
        getattr(learner, name)[DEFAULT_MODULE_ID].detach().copy_(value)
