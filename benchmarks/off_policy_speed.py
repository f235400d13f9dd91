"""DQN on CartPole and SAC on Pendulum: this kit beside Stable-Baselines3 and stock RLlib.

All three get one core, one Gymnasium env, the same networks and the same minibatches per step, and
take turns. Speed is counted from the end of the first iteration, by when all are learning.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.processes import KIT, ROOT
from procgen_kit.runs.result_files import read_results

WORKLOADS: dict[str, dict[str, Any]] = {
    "DQN": {"env": "CartPole-v1", "widths": [64, 64], "batch": 32, "every": 4, "iteration": 1000},
    "SAC": {"env": "Pendulum-v1", "widths": [256, 256], "batch": 256, "every": 1, "iteration": 125},
}
WARM_UP, ITERATIONS = 100, 4


def experiment(name: str, is_stock: bool) -> dict[str, Any]:
    load = WORKLOADS[name]
    config = {
        "model": {"fcnet_hiddens": load["widths"], "fcnet_activation": "relu"},
        "rollout_fragment_length": load["every"],
        "train_batch_size_per_learner": load["batch"],
        "num_steps_sampled_before_learning_starts": WARM_UP,
        "min_sample_timesteps_per_iteration": load["iteration"],
        "min_time_s_per_iteration": 0,
        "num_env_runners": 0,
        "replay_buffer_config": {"type": "EpisodeReplayBuffer", "capacity": 50_000},
    }
    if name == "DQN":
        config |= {"double_q": False, "dueling": False, "grad_clip": 10}
        if is_stock:
            config["model"] |= {"head_fcnet_hiddens": []}
        else:
            config["hiddens"] = []
    elif not is_stock:
        config["random_timesteps"] = WARM_UP
    run, stop = f"rllib/{name}" if is_stock else name, {"training_iteration": ITERATIONS}
    return {"env": f"gymnasium/{load['env']}", "run": run, "stop": stop, "config": config}


def on_one_core(command: list[str]) -> str:
    core = str(min(os.sched_getaffinity(0)))
    return subprocess.check_output(["taskset", "-c", core, *command], cwd=ROOT, text=True)


def under_tune(name: str, is_stock: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "a.yaml")).write_text(json.dumps({"a": experiment(name, is_stock)}))
        on_one_core([*KIT, "train", "-f", str(file), "--local-dir", folder, "--no-mlflow"])
        first, *_, last = read_results(next(Path(folder, "a").iterdir()))
    steps, seconds = (last[key] - first[key] for key in ("timesteps_total", "time_total_s"))
    return float(steps / seconds)


def stable_baselines(name: str) -> float:
    import stable_baselines3
    import torch

    torch.set_num_threads(1)
    load = WORKLOADS[name]
    agent = getattr(stable_baselines3, name)(
        "MlpPolicy",
        load["env"],
        buffer_size=50_000,
        learning_starts=WARM_UP,
        batch_size=load["batch"],
        train_freq=load["every"],
        policy_kwargs={"net_arch": load["widths"]},
        **{"target_update_interval": 500} if name == "DQN" else {},
    )
    agent.learn(load["iteration"])
    steps, began = (ITERATIONS - 1) * load["iteration"], time.perf_counter()
    agent.learn(steps, reset_num_timesteps=False)
    return float(steps / (time.perf_counter() - began))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer", choices=WORKLOADS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        print(stable_baselines(arguments.peer))
        return
    print("| Steps/s (each run) | procgen-kit | Stable-Baselines3 | Stock RLlib | Ratios |")
    print("|---|---|---|---|---|")
    for name in WORKLOADS:
        peer = [sys.executable, "-m", "benchmarks.off_policy_speed", "--peer", name]
        turns = [
            (under_tune(name, False), float(on_one_core(peer)), under_tune(name, True))
            for _ in range(arguments.repeats)
        ]
        runs = list(zip(*turns, strict=True))
        means = list(map(statistics.fmean, runs))
        cells = [f"{statistics.fmean(r):.0f} ({', '.join(f'{x:.0f}' for x in r)})" for r in runs]
        ratios = f"{means[0] / means[1]:.2f} and {means[0] / means[2]:.2f}"
        print(f"| {name} | {' | '.join(cells)} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
