"""Sample Factory, set up for one native vector env: serial, batched and synchronous.

Its asynchronous mode would leave the learner one thread, and learning is most of the work.
"""

from typing import Any

import gymnasium
import numpy as np
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.algo.utils.context import global_model_factory
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.model.encoder import Encoder
from sample_factory.train import make_runner

from benchmarks import workloads


class Pool(gymnasium.Env[Any, Any]):
    def __init__(self, *_: Any, **__: Any) -> None:
        self.pool, self.num_agents, self.is_multiagent = LOAD.make_pool(LOAD.envs), LOAD.envs, True
        seen, actions = self.pool.observation_space, self.pool.action_space
        self.observation_space = gymnasium.spaces.Box(seen.low, seen.high, dtype=seen.dtype)
        self.action_space = gymnasium.spaces.Discrete(actions.n)

    def reset(self, **_: Any) -> Any:
        return self.pool.reset()[0], {}

    def step(self, actions: Any) -> Any:
        seen, rewards, terminated, truncated, _ = self.pool.step(np.asarray(actions))
        if len(ended := np.flatnonzero(terminated | truncated).astype(np.int32)):
            seen[ended] = self.pool.reset(ended)[0]
        return seen, rewards, terminated, truncated, {}


class Network(Encoder):
    def __init__(self, cfg: Any, space: Any) -> None:
        super().__init__(cfg)
        self.network = LOAD.make_network()

    def forward(self, seen: Any) -> Any:
        return self.network(seen["obs"])

    def get_out_size(self) -> int:
        return LOAD.width


class Recorder(AlgoObserver):
    def on_training_step(self, runner: Any, iteration: int) -> None:
        workloads.report_update(FOLDER, iteration * LOAD.batch)


LOAD, FOLDER = workloads.peer_arguments()
register_env("pool", Pool)
global_model_factory().register_encoder_factory(Network)

if __name__ == "__main__":  # It asks a child process for the env's spaces.
    settings = {
        "env": "pool",
        "train_dir": FOLDER,
        "device": "cpu",
        "use_rnn": False,
        "serial_mode": True,
        "async_rl": False,
        "batched_sampling": True,
        "num_workers": 1,
        "num_envs_per_worker": 1,
        "worker_num_splits": 1,
        "normalize_input": False,
        "normalize_returns": False,
        "shuffle_minibatches": True,
        "rollout": LOAD.batch // LOAD.envs,
        "batch_size": LOAD.minibatch,
        "num_batches_per_epoch": LOAD.batch // LOAD.minibatch,
        "num_epochs": LOAD.epochs,
        "learning_rate": workloads.LR,
        "gamma": workloads.GAMMA,
        "gae_lambda": workloads.LAMBDA,
        "ppo_clip_ratio": workloads.CLIP,
        "exploration_loss_coeff": workloads.ENTROPY,
        "value_loss_coeff": workloads.VALUE,
        "max_grad_norm": workloads.GRAD_CLIP,
    }
    flags = [f"--{key}={value}" for key, value in settings.items()]
    _, runner = make_runner(parse_full_cfg(parse_sf_args(flags)[0], flags))
    runner.register_observer(Recorder())
    runner.init()
    runner.run()
