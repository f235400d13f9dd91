"""Trains every experiment that has a threshold, and writes the steps and seconds that it took.

Each run is a real `procgen-kit train` on one core, and the cores work through the list side by
side. The seconds are the trial's own, without Ray's start. Run it on an otherwise idle machine.
"""

import argparse
import functools
import json
import os
import queue
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import inputs
from benchmarks.processes import KIT, ROOT
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.experiment.trial import resolve_trial
from procgen_kit.experiment.yaml_text import read_yaml
from procgen_kit.loading.trials import load_trials
from procgen_kit.plugins.registry import use_workspace
from procgen_kit.runs.result_files import read_results

PAGE = ROOT / "docs/benchmarks.md"
BEGIN, END = "<!-- thresholds -->\n", "<!-- end of thresholds -->\n"
SECONDS, RANDOM_EPISODES = 600, 200
THRESHOLDS = {"episode_reward_mean": "", "evaluation/episode_reward_mean": " in evaluation"}


def with_thresholds() -> dict[Path, dict[str, Any]]:
    files = sorted(ROOT.glob("experiments/*/*.yaml"))
    experiments = {file: next(iter(read_yaml(file, []).values())) for file in files}
    return {file: each for file, each in experiments.items() if threshold_of(each)}


def threshold_of(experiment: dict[str, Any]) -> str | None:
    """As the table has it."""
    for key, note in THRESHOLDS.items():
        if key in experiment["stop"]:
            return f"{experiment['stop'][key]}{note}"
    return None


def random_play(file: Path) -> str:
    """The mean return of uniformly random actions in the file's env."""
    (trial,) = load_trials(file)
    config = {key: getattr(trial.config, key) for key in ("env_config", "horizon")}
    return _random_play(json.dumps({"env": trial.experiment.env, "config": config}))


@functools.cache
def _random_play(experiment: str) -> str:
    trial = resolve_trial("random", json.loads(experiment) | {"run": "RandomPolicy"})
    outcomes = Rollout(trial, {}, RANDOM_EPISODES, 0, torch.device("cpu")).play()
    mean = statistics.fmean(outcome.total_reward for outcome in outcomes)
    return f"{mean:.3g}" if abs(mean) < 100 else f"{mean:.0f}"


def train(file: Path, seeds: list[int], cores: "queue.Queue[int]", keep: Path | None) -> list[str]:
    """A cell of the table for each seed. They run one after the other."""
    core = cores.get()
    with tempfile.TemporaryDirectory() as folder:
        command = ["taskset", "-c", str(core), *KIT, "train", "-f", str(file), "--no-mlflow"]
        command += ["--local-dir", folder, "--set", f"stop.time_total_s={SECONDS}"]
        command += [f"--seed={seed}" for seed in seeds]
        process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
        cores.put(core)
        if keep:
            shutil.copytree(folder, keep, dirs_exist_ok=True)
        cells = []
        for seed in seeds:
            found = Path(folder).glob(f"*/*_seed={seed}_*")
            last = ([row for run in found for row in read_results(run)] or [{}])[-1]
            if last.get("stop_reason") in THRESHOLDS:
                cells.append(f"{last['timesteps_total']:,} in {last['time_total_s']:.0f} s")
            else:
                cells.append(f"**missed**: {last.get('episode_reward_mean')}")
                print(process.stderr, file=sys.stderr)
    print(file.stem, *cells, sep="; ", file=sys.stderr, flush=True)
    return cells


def row(file: Path, experiment: dict[str, Any], cells: list[str]) -> str:
    link = f"[{file.stem}](../{file.relative_to(ROOT)})"
    facts = [link, experiment["run"], random_play(file), str(threshold_of(experiment)), *cells]
    return f"| {' | '.join(facts)} |\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these files, without .yaml")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--write", action="store_true", help=f"put the rows in {PAGE.name}")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="copy the runs there")
    arguments, with_threshold = parser.parse_args(), with_thresholds()
    if unknown := set(arguments.names) - {file.stem for file in with_threshold}:
        parser.error(f"no experiment with a threshold is called {', '.join(sorted(unknown))}")
    if arguments.write and arguments.seeds != [0, 1]:
        parser.error("the page's table is for seeds 0 and 1")
    files = [file for file in with_threshold if file.stem in arguments.names or not arguments.names]
    for file in files:
        inputs.make_for(with_threshold[file]["config"])

    cores: queue.Queue[int] = queue.Queue()
    for core in os.sched_getaffinity(0):
        cores.put(core)
    with ThreadPoolExecutor(cores.qsize()) as pool:
        measured = list(
            pool.map(lambda file: train(file, arguments.seeds, cores, arguments.keep), files)
        )

    use_workspace(ROOT)
    rows = {
        file: row(file, with_threshold[file], cells)
        for file, cells in zip(files, measured, strict=True)
    }
    seeds = "".join(f" Steps, seed {seed} |" for seed in arguments.seeds)
    head = f"| Experiment | `run` | Random play | Threshold |{seeds}\n"
    head += f"{'|---' * (4 + len(arguments.seeds))}|\n"
    print(head + "".join(rows.values()))
    if arguments.write:
        before, _, rest = PAGE.read_text().partition(BEGIN)
        old, _, after = rest.partition(END)
        for file in with_threshold.keys() - rows.keys():
            kept = (x for x in old.splitlines(True) if x.startswith(f"| [{file.stem}]"))
            rows[file] = "".join(kept)
        PAGE.write_text(
            before + BEGIN + head + "".join(map(rows.__getitem__, with_threshold)) + END + after
        )
    sys.exit(any("missed" in cell for cells in measured for cell in cells))


if __name__ == "__main__":
    main()
