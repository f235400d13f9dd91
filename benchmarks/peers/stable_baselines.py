"""Stable-Baselines3's PPO, with EnvPool as one native vector env and every core for torch."""

from typing import Any

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from benchmarks import workloads

LOAD, FOLDER = workloads.peer_arguments()


class Pool(DummyVecEnv):
    def __init__(self) -> None:
        self.pool = LOAD.make_pool(LOAD.envs)
        VecEnv.__init__(self, LOAD.envs, self.pool.observation_space, self.pool.action_space)

    def get_attr(self, name: str, indices: Any = None) -> list[Any]:
        return [None] * LOAD.envs

    def reset(self) -> Any:
        return self.pool.reset()[0]

    def step_wait(self) -> Any:
        seen, rewards, terminated, truncated, _ = self.pool.step(self.actions)
        if len(ended := np.flatnonzero(terminated | truncated).astype(np.int32)):
            seen = seen.copy()
            seen[ended] = self.pool.reset(ended)[0]
        return seen, rewards, terminated | truncated, [{} for _ in rewards]


class Features(BaseFeaturesExtractor):
    def __init__(self, space: Any) -> None:
        super().__init__(space, LOAD.width)
        self.network = LOAD.make_network()

    def forward(self, seen: Any) -> Any:
        return self.network(seen)


class Reporting(PPO):
    def _wrap_env(self, env: Any, *_: Any, **__: Any) -> Any:
        """Its own would make frames channels-first, which is the slower layout."""
        return env

    def train(self) -> None:
        super().train()
        workloads.report_update(FOLDER, self.num_timesteps)


Reporting(
    "MlpPolicy",
    Pool(),
    policy_kwargs={"features_extractor_class": Features, "net_arch": [], "normalize_images": False},
    n_steps=LOAD.batch // LOAD.envs,
    batch_size=LOAD.minibatch,
    n_epochs=LOAD.epochs,
    learning_rate=workloads.LR,
    gamma=workloads.GAMMA,
    gae_lambda=workloads.LAMBDA,
    clip_range=workloads.CLIP,
    ent_coef=workloads.ENTROPY,
    vf_coef=workloads.VALUE,
    max_grad_norm=workloads.GRAD_CLIP,
    device="cpu",
).learn(10**12)
