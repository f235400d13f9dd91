"""Train each trial of a sweep that results.csv lacks, on one core, and add its row.

    python -m benchmarks.search benchmarks/search/sweeps/screening.yaml

The same command continues an interrupted search, and several copies of it share the trials. With
--speed it trains nothing to the end, but measures each setting's steps per second for speeds.csv,
so nothing else should be running.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas
from filelock import FileLock, Timeout

from benchmarks.competition.protocol import TUNING_GAMES
from benchmarks.processes import processor
from benchmarks.search.tables import WORKSPACE, add_row, has_row
from benchmarks.search.temperature import mean_return
from procgen_kit import cpu
from procgen_kit.experiment.trial import Trial
from procgen_kit.experiment.yaml_text import dump_yaml
from procgen_kit.loading.trials import load_trials
from procgen_kit.plugins.registry import use_workspace
from procgen_kit.runs.result_files import read_results

_EPISODES = 200
_SPEED_STEPS = 36_864
"""Enough for one iteration to warm up and then a whole cycle of the auxiliary phase."""


def train(name: str, experiment: dict[str, Any], local_dir: Path, cpus: int) -> pandas.DataFrame:
    """Run or resume one experiment with `procgen-kit train`, and return its results."""
    local_dir.mkdir(parents=True, exist_ok=True)
    file = local_dir / f"{name}.yaml"
    for record in (local_dir / name).glob("*/run.json"):  # Options may have been added since.
        experiment = json.loads(record.read_bytes())["requested"]
    file.write_text(dump_yaml({name: experiment}))
    command = [sys.executable, "-m", "procgen_kit", "train", "-f", str(file), "--resume"]
    command += [
        "--local-dir",
        str(local_dir),
        "--no-mlflow",
        "--in-process",
        "--ray-num-cpus",
        str(cpus),
    ]
    subprocess.run(command, cwd=WORKSPACE, check=True)
    (record,) = (local_dir / name).glob("*/run.json")
    return pandas.DataFrame(read_results(record.parent))


def returns(results: pandas.DataFrame) -> dict[str, float]:
    """Return the mean training return over the tenth of the run that ends at each quarter."""
    progress = results["timesteps_total"] / results["timesteps_total"].max()
    means = results["episode_reward_mean"]
    return {
        f"return_at_{percent}": round(
            means[(100 * progress).between(percent - 10, percent)].mean(), 2
        )
        for percent in (25, 50, 75, 100)
    }


def steps_per_second(trial: Trial) -> int:
    """Return the trial's speed on two cores, leaving out its first iteration."""
    experiment = trial.to_dict() | {"stop": {"timesteps_total": _SPEED_STEPS}}
    with tempfile.TemporaryDirectory() as folder:
        results = train(trial.name, experiment, Path(folder), cpus=2)
    first, last = results.iloc[0], results.iloc[-1]
    steps, seconds = (last[key] - first[key] for key in ("timesteps_total", "time_total_s"))
    return int(steps / seconds)


def _cpu_hours() -> float:
    """Return the CPU time of the training processes that have ended."""
    return (os.times().children_user + os.times().children_system) / 3600


def record_speed(sweep: str, trial: Trial, tables: Path) -> None:
    """Add the setting's row to speeds.csv, unless it has one for this processor."""
    table = tables / "speeds.csv"
    key = {"sweep": sweep, "setting": trial.name, "processor": processor()}
    if not has_row(table, key):
        add_row(table, key | {"game": trial.game, "steps_per_s": steps_per_second(trial)})


def record_run(sweep: str, trial: Trial, tables: Path, local_dir: Path) -> bool:
    """Train the trial and add its row. Return False if it has one, or another process is on it."""
    table = tables / "results.csv"
    key: dict[str, Any] = {"sweep": sweep, "setting": trial.name, "game": trial.game}
    key |= {"seed": trial.config.seed, "steps": trial.stop["timesteps_total"]}
    name = "_".join(map(str, key.values()))
    with contextlib.suppress(Timeout), FileLock(local_dir / f"{name}.lock", timeout=0):
        if not has_row(table, key):
            before = _cpu_hours()
            results = train(name, trial.to_dict(), local_dir, 1)
            # A resumed run's cost is extrapolated from the iterations of its last process.
            hours = (_cpu_hours() - before) / (results["pid"] == results["pid"].iloc[-1]).mean()
            cost = {"cpu_hours": round(hours, 2), "processor": processor()}
            score = {"rollout_return": mean_return(local_dir / name, 1, _EPISODES)}
            add_row(table, key | returns(results) | score | cost)
            return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="+")
    parser.add_argument("--local-dir", type=Path, default=Path("~/ray_results/search"))
    parser.add_argument("--tables", type=Path, default=WORKSPACE, help="The CSV files' folder.")
    parser.add_argument("--speed", action="store_true")
    arguments = parser.parse_args()
    use_workspace(WORKSPACE)
    cpu.configure(1)
    trials = [(sweep.stem, trial) for sweep in arguments.sweeps for trial in load_trials(sweep)]
    if held_out := {trial.game for _, trial in trials} - set(TUNING_GAMES):
        parser.error(f"these games are held out from tuning: {', '.join(sorted(held_out))}.")

    for sweep, trial in trials:
        if arguments.speed:
            record_speed(sweep, trial, arguments.tables)
        else:
            record_run(sweep, trial, arguments.tables, arguments.local_dir.expanduser().resolve())


if __name__ == "__main__":
    main()
