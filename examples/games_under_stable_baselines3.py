"""Train Stable-Baselines3's PPO on a game: `python games_under_stable_baselines3.py [STEPS]`."""

import sys

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

steps = int(sys.argv[1]) if sys.argv[1:] else 100_000
options = {"distribution_mode": "easy", "num_levels": 200}
envs = make_vec_env("procgen_kit:procgen-coinrun-v0", n_envs=4, seed=0, env_kwargs=options)
model = PPO("CnnPolicy", envs, n_steps=min(256, steps // 4), n_epochs=3, seed=0, verbose=1)
model.learn(steps)
