"""One of RLlib's own algorithms as a kept run, with the kit's result keys and checkpoints."""

import functools
import pickle
import threading
from typing import Any

import torch
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.filter import RunningStat
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from procgen_kit import interruption
from procgen_kit.checkpoints import safe_pickle
from procgen_kit.checkpoints.checkpoint import Snapshot
from procgen_kit.errors import RunError, located
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.kept_run import KeptRun
from procgen_kit.rllib.stock_config import stock_config
from procgen_kit.rllib.stock_data import arrays_without_pickle
from procgen_kit.sampling.episode_window import EpisodeWindow
from procgen_kit.seeding import random_state, set_random_state
from procgen_kit.trees import to_tensors

FILTER, STEPS = "observation_filter.", "steps_sampled"
"""Among the weights: the filter's statistics, and the step count that ε follows."""
_ADAPTED = ("curr_kl_coeffs_per_module", "curr_log_alpha")
"""Learner attributes that RLlib's own state leaves out."""


@functools.cache
def kept(rllib_class: type) -> type:
    return type(rllib_class.__name__, (StockRun, rllib_class), {})


class StockRun(KeptRun):
    @classmethod
    def rllib_config(cls, job: Job, timesteps: int) -> Any:
        return stock_config(job, timesteps)

    @staticmethod
    def _get_env_id_and_creator(env: Any, config: Any) -> tuple[None, Any]:
        """The runner takes a function as `env`, but Algorithm's own check would not."""
        return None, env

    def setup(self, config: Any) -> None:
        super().setup(config)
        self._episodes = EpisodeWindow(self.trial.config.metrics_num_episodes_for_smoothing)

    def step(self) -> dict[str, Any]:
        before = self.timesteps
        try:
            with register_optimizer_step_pre_hook(_stop_if_due):
                result = super().step()
        except interruption.Interrupted:  # From there, or from an env in this process.
            result = {}
        learners = result.get("learners", {})
        if self.env_runner_group:
            drained = self.env_runner_group.foreach_env_runner(_drain)
            self.timesteps += sum(steps for steps, _ in drained)
            self._episodes.add([outcome for _, outcomes in drained for outcome in outcomes])
        else:  # Offline, the steps are those that were read.
            self.timesteps += int(
                learners.get("__all_modules__", {}).get("num_env_steps_trained", 0)
            )
        if not all(weight.isfinite().all() for weight in self.policy_weights().values()):
            raise RunError(
                f"the weights stopped being finite after {before:,} steps, and were not saved."
            )
        ours = self._episodes.results()
        ours["env_runners"] = result.get("env_runners", {}) | ours["env_runners"]
        return {**result, **ours, "timesteps_this_iter": self.timesteps - before}

    def policy_weights(self) -> dict[str, Tensor]:
        state = self.learner_group.get_state(components="learner/rl_module")
        weights = dict(to_tensors(dict(state["learner"]["rl_module"][DEFAULT_MODULE_ID])))
        pipeline = (
            self.env_runner._env_to_module if self.env_runner else self.env_to_module_connector
        )
        for connector in pipeline[MeanStdFilter] if pipeline else ():
            statistics = RunningStat.from_state(connector.get_state()[None]["running_stats"][0])
            for name in ("num_pushes", "mean_array", "sum_sq_diff_array"):
                weights[FILTER + name] = torch.tensor(getattr(statistics, name))
        return weights | {STEPS: torch.tensor(self.timesteps)}

    def snapshot(self) -> Snapshot:
        (adapted, *_) = self.learner_group.foreach_learner(_adapted_values)
        state = {
            "rllib": pickle.dumps(self.get_state(), protocol=5),
            "adapted": adapted.get(),
            "episodes": self._episodes.state_dict(),
            "random": random_state(),
        }
        buffer = self.local_replay_buffer if self.trial.experiment.checkpoint_buffers else None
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


def _stop_if_due(*_: object) -> None:
    if threading.current_thread() is threading.main_thread():  # Not in APPO's learner thread.
        interruption.check()


def _drain(runner: Any) -> Any:
    return runner.env.unwrapped.drain() if runner.env else (0, [])


def _adapted_values(learner: Any) -> dict[str, Tensor]:
    present = (name for name in _ADAPTED if hasattr(learner, name))
    return {name: getattr(learner, name)[DEFAULT_MODULE_ID].detach().cpu() for name in present}


def _restore_adapted(learner: Any, values: dict[str, Tensor]) -> None:
    for name, value in values.items():
        getattr(learner, name)[DEFAULT_MODULE_ID].detach().copy_(value)
