"""Rolling out the policy of one of RLlib's own algorithms, in this process and without Ray."""

from collections.abc import Iterator
from typing import Any

import torch
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.filter import RunningStat
from torch import Tensor

from procgen_kit.evaluation.levels import Assigner
from procgen_kit.evaluation.video import VideoRecorder
from procgen_kit.experiment.trial import Trial
from procgen_kit.plugins import workspace
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.stock_algorithm import FILTER, STEPS, env_to_module
from procgen_kit.rllib.stock_config import stock_config
from procgen_kit.rllib.stock_env import StockEnv
from procgen_kit.sampling.player import EpisodeTracker, Outcome


def local_runner(trial: Trial, updates_filter: bool = True) -> Any:
    """Return RLlib's runner with one env, which has the algorithm's connectors and memory."""
    job = Job(trial.name, trial.to_dict(), str(workspace.root()))
    config = stock_config(job, updates_filter=updates_filter)
    config.validate()
    config.environment(lambda _: StockEnv(job, 1), disable_env_checking=True).debugging(seed=None)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=1, num_gpus_per_env_runner=0)
    return SingleAgentEnvRunner(config=config)


class StockPlayer:
    """Plays these weights in the tracker's env, one episode at a time."""

    def __init__(
        self, trial: Trial, weights: dict[str, Tensor], tracker: EpisodeTracker, assign: Assigner
    ) -> None:
        self._explore, self._assign = trial.config.explore, assign
        self.runner = local_runner(trial, updates_filter=False)
        self._env: StockEnv = self.runner.env.unwrapped
        self._env.tracker = tracker
        missing, _ = self.runner.module.load_state_dict(weights, strict=False)
        if missing:
            raise RuntimeError(f"Missing: {', '.join(missing)}")
        self.runner.num_env_steps_sampled_lifetime = int(weights[STEPS])
        for connector in env_to_module(self.runner)[MeanStdFilter]:
            state = connector.get_state()
            statistics = RunningStat.from_state(state[None]["running_stats"][0])
            for name in (name for name in weights if name.startswith(FILTER)):
                setattr(statistics, name.removeprefix(FILTER), weights[name].numpy())
            state[None]["running_stats"] = [statistics.to_state()]
            connector.set_state(state)

    def play(self, count: int, videos: VideoRecorder) -> Iterator[Outcome]:
        for number in range(count):
            self._assign(0, number)
            self._env.on_frame = lambda number=number: videos.add_frames({0: number})  # type: ignore[misc]
            with torch.no_grad():
                self.runner.sample(num_episodes=1, explore=self._explore)
            self.runner.get_metrics()  # Otherwise the runner keeps every episode.
            videos.finish(number)
            yield from self._env.drain().outcomes
