"""The steps that PPO and sb3-contrib's MaskablePPO need to learn docs/your-own-env.md's warehouse.

Run `python -m benchmarks.masked_ppo`, after `pip install sb3-contrib`. Both get the page's
hyperparameters, and each its own default network.
"""

import re
import statistics
from pathlib import Path
from typing import Any

import torch
import yaml
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_util import make_vec_env

import procgen_kit as pk

SEEDS, REWARD_THRESHOLD, MOST_STEPS = (0, 1, 2), 1.4, 51_200
"""The threshold is for the mean return of the latest 100 training episodes."""
PAGE = (Path(__file__).parents[1] / "docs/your-own-env.md").read_text()


def code_block(first_line: str) -> str:
    (block,) = re.findall(rf"```\w+\n# {first_line}\n(.*?)```", PAGE, re.DOTALL)
    return str(block)


def kit_steps(env: type, config: dict[str, Any], seed: int) -> float:
    stop = {"timesteps_total": MOST_STEPS}
    with pk.Trainer({"env": env, "run": "PPO", "stop": stop, "config": config}, seed=seed) as ppo:
        for _ in range(MOST_STEPS // config["train_batch_size"]):
            result = ppo.step()
            if result["episode_reward_mean"] >= REWARD_THRESHOLD:
                return float(result["timesteps_total"])
    return float("inf")


def peer_steps(env: type, config: dict[str, Any], seed: int) -> float:
    envs, batch = config["num_envs_per_env_runner"], config["train_batch_size"]
    ppo: Any = MaskablePPO(
        "MultiInputPolicy",
        make_vec_env(env, envs, seed),
        n_steps=batch // envs,
        batch_size=config["minibatch_size"],
        n_epochs=config["num_epochs"],
        learning_rate=config["lr"],
        gamma=config["gamma"],
        gae_lambda=config["lambda"],
        clip_range=config["clip_param"],
        ent_coef=config["entropy_coeff"],
        vf_coef=config["vf_loss_coeff"],
        max_grad_norm=config["grad_clip"],
        seed=seed,
        device="cpu",
    )
    while ppo.num_timesteps < MOST_STEPS:
        ppo.learn(batch, reset_num_timesteps=False)
        if statistics.fmean(episode["r"] for episode in ppo.ep_info_buffer) >= REWARD_THRESHOLD:
            return float(ppo.num_timesteps)
    return float("inf")


def main() -> None:
    torch.set_num_threads(1)
    names: dict[str, Any] = {"__name__": "warehouse"}
    exec(code_block("envs/warehouse.py").partition("@register_env")[0], names)
    config = yaml.safe_load(code_block("experiments/warehouse.yaml"))["warehouse"]["config"]
    for name, steps_of in (("PPO", kit_steps), ("MaskablePPO", peer_steps)):
        steps = [steps_of(names["Warehouse"], config, seed) for seed in SEEDS]
        cells = " | ".join(f"{each:,.0f}" for each in (*steps, statistics.fmean(steps)))
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
