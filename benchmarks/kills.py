"""SIGKILL at random moments, each followed by a resume that must end at exactly the budget."""

import argparse
import random
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.processes import KIT, ROOT
from procgen_kit.runs.result_files import read_results

BUDGET, BATCH = 6000, 256
SETTINGS = (
    f"stop.timesteps_total={BUDGET}",
    "checkpoint_freq=1",
    "config.num_envs_per_env_runner=16",
    f"config.train_batch_size={BATCH}",
    "config.minibatch_size=128",
)


def command(folder: str) -> list[str]:
    train = [
        *KIT,
        "train",
        "--no-mlflow",
        "-f",
        "experiments/procgen-starter-example.yaml",
        "--local-dir",
        folder,
    ]
    return [*train, "--resume", *(part for setting in SETTINGS for part in ("--set", setting))]


def steps(folder: str) -> list[int]:
    runs = Path(folder).glob("*/*")
    return [row["timesteps_total"] for run in runs for row in read_results(run)]


def kill_and_resume(folder: str, moment: float, from_first_result: bool) -> tuple[int, int, int]:
    """Steps reported before the kill, steps lost, and processes that outlived the command."""
    with subprocess.Popen(
        command(folder), cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while from_first_result and not steps(folder) and process.poll() is None:
            time.sleep(0.02)
        time.sleep(moment)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    _, left = psutil.wait_procs(children, timeout=5)
    reported = max(steps(folder), default=0)
    saved = max((int(path.name[-6:]) for path in Path(folder).glob("*/*/checkpoint_*")), default=0)
    subprocess.run(command(folder), cwd=ROOT, check=True, capture_output=True)
    return reported, max(0, reported - saved * BATCH), len(left)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    kills, generator, exact = parser.parse_args().kills, random.Random(0), 0
    print(
        "| Kill | Steps reported | Steps lost | Processes left | Ended at |\n|---|---|---|---|---|"
    )
    for number in range(1, kills + 1):
        in_training = number % 4 != 0  # The others fall in start-up.
        with tempfile.TemporaryDirectory() as folder:
            moment = generator.uniform(0, 4 if in_training else 15)
            reported, lost, left = kill_and_resume(folder, moment, in_training)
            exact += steps(folder) == [*range(BATCH, BUDGET, BATCH), BUDGET]
            print(f"| {number} | {reported} | {lost} | {left} | {steps(folder)[-1]} |", flush=True)
    print(f"\n{exact} of {kills} ended at exactly {BUDGET} steps, with each iteration listed once.")


if __name__ == "__main__":
    main()
