"""One PPO workload on this kit, its release 1, stock RLlib, Stable-Baselines3 and Sample Factory.

The trainers take turns on every core of the CPU, and are timed from outside by the line that each
writes after an update. Speed leaves out the first update. Run it on an idle machine.
"""

import argparse
import compileall
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from benchmarks import workloads
from benchmarks.processes import KIT, ROOT, end_tree, processor, tree_memory
from benchmarks.workloads import WORKLOADS, Workload
from procgen_kit.cpu import has_bfloat16

Trainer = Callable[[Workload, Path], list[str]]
RELEASE_1 = "1691c28"
CPU_HOUR = {
    "env_config": {
        "env_name": "starpilot",
        "reduced_actions": True,
        "num_frames": 2,
        "frame_difference": True,
    },
    "muon": True,
    "lr": 3e-3,
    "weight_decay": 0.05,
    "adam_epsilon": 1e-5,
    "normalize_rewards": True,
    "vf_loss_coeff": 0.5,
}
"""The rest of release 1's experiments/cpu-hour.yaml. The peers have Adam, which costs less."""
MODELS = {
    "cpu-hour": {"custom_model": "impala_cnn_compact", "global_pooling": True},
    "impala": {"custom_model": "impala_cnn_torch"},
    "nature": {"custom_model": "conv_net"},
    "mlp": {"custom_model": "mlp", "fcnet_hiddens": [64, 64], "vf_share_layers": True},
}


class Measurement(NamedTuple):
    speed: float
    gigabytes: float
    first_update: float


def kit(load: Workload, folder: Path, *flags: str) -> list[str]:
    config = {
        "env_config": {"env_name": "starpilot"} if load.has_frames else {},
        "model": MODELS[load.network],
        "num_envs_per_env_runner": load.envs,
        "train_batch_size": load.batch,
        "minibatch_size": load.minibatch,
        "num_epochs": load.epochs,
        "lr": workloads.LR,
        "gamma": workloads.GAMMA,
        "lambda": workloads.LAMBDA,
        "clip_param": workloads.CLIP,
        "entropy_coeff": workloads.ENTROPY,
        "vf_loss_coeff": workloads.VALUE,
        "grad_clip": workloads.GRAD_CLIP,
        "kl_coeff": 0,
        "vf_clip_param": None,  # As in Stable-Baselines3.
    }
    env = "procgen_env_wrapper" if load.has_frames else "CartPole-v1"
    if load.network == "cpu-hour":
        env, config = "stacked_procgen_env", config | CPU_HOUR
    file = folder / "speed.yaml"
    file.write_text(json.dumps({"speed": {"env": env, "run": "PPO", "config": config}}))
    return [*KIT, "train", "-f", str(file), "--local-dir", str(folder), "--no-mlflow", *flags]


def in_process(load: Workload, folder: Path) -> list[str]:
    return kit(load, folder, "--in-process")


def release_1(source: Path, *flags: str) -> Trainer:
    """Unpack release 1 from git into `source`, and return a trainer that runs it."""
    archive = subprocess.check_output(["git", "archive", RELEASE_1], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    compileall.compile_dir(source, quiet=1)
    there = ["env", "-C", str(source), f"PYTHONPATH={source}"]
    return lambda load, folder: [*there, *kit(load, folder, *flags)]


def peer(module: str, python: str = sys.executable) -> Trainer:
    return lambda load, folder: [
        python,
        "-m",
        f"benchmarks.peers.{module}",
        load.network,
        str(folder),
    ]


def measure(trainer: Trainer, load: Workload, seconds: float) -> Measurement:
    """Time the trainer, and end it at the first update that comes `seconds` after its first."""
    seen: dict[int, float] = {}
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile() as log:
        folder, began, peak, weighed = Path(name), time.monotonic(), 0, 0.0
        process = subprocess.Popen(trainer(load, folder), cwd=ROOT, stdout=log, stderr=log)
        root, file = psutil.Process(process.pid), None
        try:
            while len(seen) < 2 or max(seen.values()) - min(seen.values()) < seconds:
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{process.args!r} failed:\n{log.read().decode()[-3000:]}")
                time.sleep(0.05)
                file = file or next(folder.rglob("result.json"), None)
                if file and (lines := file.read_bytes().split(b"\n")[:-1]):
                    seen.setdefault(json.loads(lines[-1])["timesteps_total"], time.monotonic())
                if time.monotonic() - weighed > 1.5:  # Weighing takes time from the trainer.
                    peak, weighed = max(peak, tree_memory(root)), time.monotonic()
        finally:
            end_tree(root)
    first, last = min(seen), max(seen)
    measured = Measurement(
        (last - first) / (seen[last] - seen[first]), peak / 1e9, seen[first] - began
    )
    print(process.args, measured, file=sys.stderr, flush=True)
    return measured


def matrix_peak() -> float:
    """Return the floating-point operations per second of the best of some large products."""
    square, times = torch.randn(2048, 2048), []
    for _ in range(12):
        began = time.perf_counter()
        square.mm(square)
        times.append(time.perf_counter() - began)
    return 2 * 2048**3 / min(times)


def compare(load: Workload, trainers: dict[str, Trainer], repeats: int, seconds: float) -> None:
    runs: dict[str, list[Measurement]] = {name: [] for name in trainers}
    peak = 0.0
    for _ in range(repeats):
        peak = max(peak, matrix_peak())
        for name, trainer in trainers.items():
            runs[name].append(measure(trainer, load, seconds))
    print(
        f"\n| {load.network} | Steps/s (each run) | The kit's lead | Peak memory | First update |",
        end="",
    )
    print(f" Share of {peak / 1e9:.0f} GFLOP/s |\n{'|---' * 6}|")
    ours = statistics.fmean(each.speed for each in runs["procgen-kit"])
    for name, measured in runs.items():
        speeds, peaks, firsts = zip(*measured, strict=True)
        speed, each = statistics.fmean(speeds), "; ".join(f"{speed:,.0f}" for speed in speeds)
        cells = f"{speed:,.0f} ({each}) | {ours / speed:.2f} | {max(peaks):.2f} GB"
        share = speed * load.flops_per_step() / peak
        print(f"| {name} | {cells} | {statistics.fmean(firsts):.1f} s | {share:.0%} |", flush=True)


def scale(seconds: float) -> None:
    """Print how time and memory grow when the Nature CNN's workload is made larger."""
    base = WORKLOADS["nature"]
    loads = {
        "As above": base,
        "10 times the batch": replace(base, batch=10 * base.batch),
        "10 times the envs and the batch": replace(
            base, batch=10 * base.batch, envs=10 * base.envs
        ),
    }
    print("\n| procgen-kit | An iteration | Times | Peak memory | Times |\n|---|---|---|---|---|")
    first = None
    for name, load in loads.items():
        measured = measure(kit, load, seconds)
        taken, size = load.batch / measured.speed, measured.gigabytes
        first = first or (taken, size)
        cells = f"{taken:.1f} s | {taken / first[0]:.1f} | {size:.2f} GB | {size / first[1]:.1f}"
        print(f"| {name} | {cells} |", flush=True)


def main() -> None:
    sides = ("in_process", "release_1", "stock_rllib", "stable_baselines")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*WORKLOADS, "scaling"])
    parser.add_argument("--peers", nargs="*", choices=sides, default=sides)
    parser.add_argument("--sample-factory", metavar="PYTHON", help="of an environment that has it")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8, help="the least that is timed")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats should be at least 1")

    for package in ("procgen_kit", "algorithms", "envs", "models"):  # As pip has for the peers.
        compileall.compile_dir(ROOT / package, quiet=1)
    with tempfile.TemporaryDirectory() as source:
        trainers: dict[str, Trainer] = {"procgen-kit": kit}
        if "in_process" in arguments.peers:
            trainers["`--in-process`"] = in_process
        if "release_1" in arguments.peers:
            trainers["Release 1"] = release_1(Path(source))
            if has_bfloat16():
                flags = "--set", "config.mixed_precision=true"
                trainers["Release 1 in `bfloat16`"] = release_1(Path(source), *flags)
        titles = {"stock_rllib": "Stock RLlib", "stable_baselines": "Stable-Baselines3"}
        trainers |= {titles[name]: peer(name) for name in arguments.peers if name in titles}
        if arguments.sample_factory:
            trainers["Sample Factory"] = peer("sample_factory_appo", arguments.sample_factory)
        print(processor())
        for name in arguments.only or [*WORKLOADS, "scaling"]:
            if name == "scaling":
                scale(arguments.seconds)
            else:
                compare(WORKLOADS[name], trainers, arguments.repeats, arguments.seconds)


if __name__ == "__main__":
    main()
