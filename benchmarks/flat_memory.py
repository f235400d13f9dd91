"""The memory of all processes over 500 iterations of the CPU hour's recipe, with evaluation on."""

import statistics
import tempfile

from benchmarks.processes import KIT, run_and_watch

SETTINGS = (
    "stop.timesteps_total=2048000",
    "stop.time_total_s=null",
    "config.evaluation_interval=10",
    "config.env_config.num_levels=200",
)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [*KIT, "train", "--no-mlflow", "-f", "experiments/cpu-hour.yaml"]
        command += [part for setting in SETTINGS for part in ("--set", setting)]
        samples = run_and_watch([*command, "--local-dir", folder], interval=2)
    size = len(samples) // 10
    tenths = [statistics.median(samples[i * size : (i + 1) * size]) for i in range(10)]
    print("Median GB in each tenth of the run:", *(f"{tenth / 1e9:.3f}" for tenth in tenths))
    spread = max(tenths[1:]) / min(tenths[1:])
    print(f"After the first tenth, the largest is {spread:.3f} times the smallest.")


if __name__ == "__main__":
    main()
