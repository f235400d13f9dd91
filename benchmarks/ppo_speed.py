"""PPO with the IMPALA CNN, minibatch 2,048 and 3 epochs: this kit beside stock RLlib.

Both train under Tune on 64 starpilot envs, one after the other, on the CPU. Speed leaves out the
first iteration. Memory is the peak of the whole process tree. Run it on an idle machine.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import KIT, run_and_watch


def measure(command: list[str], folder: Path) -> tuple[float, float]:
    """Steps per second, and peak gigabytes."""
    peak = max(run_and_watch(command, interval=0.5))
    rows = [json.loads(line) for line in next(folder.rglob("result.json")).read_text().splitlines()]
    steps, seconds = (
        sum(row[key] for row in rows[1:]) for key in ("timesteps_this_iter", "time_this_iter_s")
    )
    return steps / seconds, peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=4096, help="steps per iteration")
    parser.add_argument("--iterations", type=int, default=3)
    arguments = parser.parse_args()
    batch, iterations = arguments.batch, arguments.iterations
    if iterations < 2:
        parser.error("--iterations should be at least 2, since the first is left out")

    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        command = [*KIT, "train", "-f", "experiments/impala-baseline.yaml", "--local-dir", ours]
        for setting in (
            "config.env_config.env_name=starpilot",
            "config.num_gpus_per_learner=0",
            "config.rollout_fragment_length=auto",
            f"config.train_batch_size={batch}",
            f"stop.training_iteration={iterations}",
        ):
            command += ["--set", setting]
        kit = measure(command, Path(ours))
        command = [sys.executable, "-m", "benchmarks.stock_rllib", str(batch), str(iterations)]
        stock = measure([*command, f"{theirs}/result.json"], Path(theirs))

    print("| | Steps/s | Peak memory |\n|---|---|---|")
    print(f"| procgen-kit | {kit[0]:.0f} | {kit[1]:.2f} GB |")
    print(f"| Stock RLlib | {stock[0]:.0f} | {stock[1]:.2f} GB |")
    print(f"| Ratio | {kit[0] / stock[0]:.2f} | {kit[1] / stock[1]:.2f} |")


if __name__ == "__main__":
    main()
