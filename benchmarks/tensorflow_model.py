"""PPO with a 2020 `TFModelV2`: its speed beside the same network in torch, and its learning.

Run `python -m benchmarks.tensorflow_model speed` or `... learn`. It needs the `tensorflow` extra.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import procgen_kit as pk
from procgen_kit import cpu

SMALL_IN_TORCH = {"conv_filters": [[16, 8, 4], [16, 4, 2]], "head_fcnet_hiddens": [64]}
PPO: dict[str, Any] = {
    "env_config": {"env_name": "coinrun", "num_levels": 8, "reduced_actions": True},
    "num_envs_per_env_runner": 32,
    "train_batch_size": 1024,
    "minibatch_size": 256,
    "num_epochs": 2,
    "lr": 1e-3,
    "grad_clip": 0.5,
    "gamma": 0.97,
    "lambda": 0.9,
    "normalize_rewards": True,
    "clip_param": 0.2,
    "vf_loss_coeff": 0.25,
    "entropy_coeff": 0.01,
    "kl_coeff": 0,
}
"""The settings of experiments/generalization/level-replay-coinrun.yaml, without level replay."""
ONE_LARGE_MINIBATCH = {"train_batch_size": 512, "minibatch_size": 512, "num_epochs": 3}
PAIRS: dict[str, tuple[str, dict[str, Any], dict[str, Any], int]] = {
    "Two convolutions": ("tf_small", SMALL_IN_TORCH, {}, 8),
    "IMPALA CNN": ("tf_impala", {"custom_model": "impala_cnn_torch"}, ONE_LARGE_MINIBATCH, 2),
}
"""The TensorFlow model, its torch twin, changes to `PPO`, and the iterations to time."""
LEARNING_STEPS, EPISODES = 102_400, 96


def trainer(model: dict[str, Any], seed: int, **changes: Any) -> pk.Trainer:
    config = PPO | changes | {"model": model}
    experiment = {"env": "procgen_env_wrapper", "run": "PPO", "config": config}
    return pk.Trainer(experiment | {"stop": {"timesteps_total": LEARNING_STEPS}}, seed=seed)


def timed(ppo: pk.Trainer) -> tuple[float, float]:
    """Run an iteration, and return its seconds by the clock and of the processor."""
    clock, processor = time.perf_counter(), time.process_time()
    ppo.step()
    return time.perf_counter() - clock, time.process_time() - processor


def compare_speed() -> None:
    """The two trainers take turns, so that a change in the machine's load meets both."""
    print("| Network | Weights | TensorFlow, steps/s | Torch, steps/s | Ratio | Per CPU second |")
    for name, (in_tensorflow, in_torch, changes, iterations) in PAIRS.items():
        with (
            trainer({"custom_model": in_tensorflow}, 0, **changes) as first,
            trainer(in_torch, 0, **changes) as second,
        ):
            (weights,) = {  # It must be the same number in both.
                sum(p.numel() for p in each.agent.policy.parameters() if p.requires_grad)
                for each in (first, second)
            }
            turns = [(*timed(first), *timed(second)) for _ in range(1 + iterations)][1:]
        clock, processor, torch_clock, torch_processor = map(sum, zip(*turns, strict=True))
        steps = iterations * (PPO | changes)["train_batch_size"]
        print(
            f"| {name} | {weights:,} | {steps / clock:,.0f} | {steps / torch_clock:,.0f}"
            f" | {torch_clock / clock:.2f} | {torch_processor / processor:.2f} |",
            flush=True,
        )


def show_learning(seeds: list[int]) -> None:
    """Print the mean return on the eight training levels, before training and after it."""
    print(f"| Network | Seed | Untrained | After {LEARNING_STEPS:,} steps |")
    for seed in seeds:
        for name, model in (
            ("TensorFlow", {"custom_model": "tf_small"}),
            ("Torch", SMALL_IN_TORCH),
        ):
            with trainer(model, seed) as ppo:
                before = mean_return(ppo)
                ppo.train()
                print(f"| {name} | {seed} | {before:.1f} | {mean_return(ppo):.1f} |", flush=True)


def mean_return(ppo: pk.Trainer) -> float:
    levels = {"num_levels": PPO["env_config"]["num_levels"]}
    return float(pk.evaluate(ppo.agent, episodes=EPISODES, seed=0, env_config=levels).mean_return)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "learn"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="for learn")
    parser.add_argument("--threads", type=int, default=cpu.threads())
    arguments = parser.parse_args()
    cpu.configure(arguments.threads)
    pk.use_workspace(Path(__file__).with_name("old_kit"))
    if arguments.measure == "speed":
        compare_speed()
    else:
        show_learning(arguments.seeds)


if __name__ == "__main__":
    main()
