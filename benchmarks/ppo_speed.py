"""PPO with the IMPALA CNN, minibatch 2,048 and 3 epochs: this kit beside stock RLlib.

Both train under Tune on 64 starpilot envs, taking turns, on the CPU. Speed leaves out the
first iteration. Memory is the peak of the whole process tree. Run it on an idle machine.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import KIT, run_and_watch


def measure(command: list[str], folder: Path) -> tuple[float, float]:
    """Steps per second, and peak gigabytes."""
    peak = max(run_and_watch(command, interval=1))
    rows = [json.loads(line) for line in next(folder.rglob("result.json")).read_text().splitlines()]
    steps, seconds = (
        sum(row[key] for row in rows[1:]) for key in ("timesteps_this_iter", "time_this_iter_s")
    )
    return steps / seconds, peak / 1e9


def kit(batch: int, iterations: int, folder: str) -> list[str]:
    command = [*KIT, "train", "-f", "experiments/impala-baseline.yaml", "--local-dir", folder]
    command.append("--no-mlflow")  # The peer tracks nothing either.
    for setting in (
        "config.env_config.env_name=starpilot",
        "config.num_gpus_per_learner=0",
        "config.rollout_fragment_length=auto",
        f"config.train_batch_size={batch}",
        f"stop.training_iteration={iterations}",
    ):
        command += ["--set", setting]
    return command


def stock(batch: int, iterations: int, folder: str) -> list[str]:
    arguments = [str(batch), str(iterations), f"{folder}/result.json"]
    return [sys.executable, "-m", "benchmarks.stock_rllib", *arguments]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=2048, help="steps per iteration")
    parser.add_argument("--iterations", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.iterations < 2:
        parser.error("--iterations should be at least 2, since the first is left out")

    trainers = {"procgen-kit": kit, "Stock RLlib": stock}
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in trainers}
    for _ in range(arguments.repeats):
        for name, command in trainers.items():
            with tempfile.TemporaryDirectory() as folder:
                figures = measure(
                    command(arguments.batch, arguments.iterations, folder), Path(folder)
                )
            runs[name].append(figures)

    print("| | Steps/s, mean (each run) | Peak memory |\n|---|---|---|")
    means = []
    for name, measured in runs.items():
        speeds, peaks = zip(*measured, strict=True)
        means.append((statistics.fmean(speeds), max(peaks)))
        each = ", ".join(f"{speed:.0f}" for speed in speeds)
        print(f"| {name} | {means[-1][0]:.0f} ({each}) | {max(peaks):.2f} GB |")
    print(f"| Ratio | {means[0][0] / means[1][0]:.2f} | {means[0][1] / means[1][1]:.2f} |")


if __name__ == "__main__":
    main()
