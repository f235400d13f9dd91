"""Trains each experiment that has a reward threshold, and reports the steps that it took.

Each run is a `Trainer` with one thread, in a fork of a process that has already imported the kit.
It ends by its file's own `stop`. With --write, finished runs are kept in reward_thresholds.csv, so
the command can be interrupted and repeated, and the tables in docs/algorithms/ are filled in.
"""

import argparse
import csv
import hashlib
import json
import multiprocessing
import multiprocessing.connection
import statistics
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import inputs
from benchmarks.processes import ROOT
from procgen_kit import cpu
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.experiment.trial import resolve_trial
from procgen_kit.experiment.variants import flattened
from procgen_kit.experiment.yaml_text import read_yaml
from procgen_kit.loading.trials import load_trials
from procgen_kit.plugins.registry import use_workspace
from procgen_kit.training.trainer import Trainer

RECORD, PAGES = ROOT / "benchmarks/reward_thresholds.csv", ROOT / "docs/algorithms"
BEGIN, END = "<!-- thresholds -->\n", "<!-- end of thresholds -->\n"
SEEDS, RANDOM_EPISODES = [100, 101, 102], 200
THRESHOLDS = {"episode_reward_mean": "", "evaluation/episode_reward_mean": " in evaluation"}
COLUMNS = ("experiment", "recipe", "seed", "outcome", "steps", "return", "random_play", "commit")
FAMILIES = {"env_families": "policy_gradient", "multi_agent_envs": "multi_agent"}
"""The family of each folder under experiments/ that is not named after one."""

Row = dict[str, str]


@dataclass(frozen=True)
class Experiment:
    """An experiment file that has a reward threshold."""

    file: Path
    values: dict[str, Any]

    @property
    def name(self) -> str:
        return self.file.stem

    @property
    def metric(self) -> str:
        """The key of `stop` that holds the threshold."""
        return next(key for key in THRESHOLDS if key in self.values["stop"])

    @property
    def recipe(self) -> str:
        """A digest of the file's values, which tells its runs from those of an earlier version."""
        return hashlib.sha256(json.dumps(self.values, sort_keys=True).encode()).hexdigest()[:8]

    @property
    def page(self) -> str:
        """The file name of its family's page."""
        folder = self.file.parent.name
        return FAMILIES.get(folder, folder).replace("_", "-") + ".md"

    def runs(self, rows: Sequence[Row]) -> dict[int, Row]:
        """Return the runs of its present recipe among `rows`, by their seeds."""
        own = (row for row in rows if row["experiment"] == self.name)
        return {int(row["seed"]): row for row in own if row["recipe"] == self.recipe}


def with_thresholds(root: Path = ROOT) -> list[Experiment]:
    """Return the experiments under `root` whose `stop` has a reward threshold."""
    files = sorted(root.glob("experiments/*/*.yaml"))
    found = (Experiment(file, next(iter(read_yaml(file, []).values()))) for file in files)
    return [each for each in found if THRESHOLDS.keys() & each.values["stop"].keys()]


def random_play(file: Path) -> float:
    """Return the mean return of uniformly random actions in the file's env."""
    (trial,) = load_trials(file)
    config = {key: getattr(trial.config, key) for key in ("env_config", "horizon")}
    values = {"env": trial.experiment.env, "run": "RandomPolicy", "config": config}
    rollout = Rollout(resolve_trial("random", values), {}, RANDOM_EPISODES, 0, torch.device("cpu"))
    return statistics.fmean(outcome.total_reward for outcome in rollout.play())


def train(experiment: Experiment, seed: int, keep: Path | None = None) -> Row:
    """Train one seed until `stop`, and return its row of the record.

    A run that cannot start, as for want of a package, raises. One that fails later has failed.
    """
    (trial,) = load_trials(experiment.file)
    overrides: dict[str, Any] = {"config.device": "cpu", "config.num_env_runners": 0}
    overrides["config.num_envs_per_env_runner"] = trial.config.num_envs  # Those of all runners.
    result: dict[str, Any] = {"timesteps_total": 0}
    with Trainer(experiment.file, overrides=overrides, seed=seed, local_dir=keep) as trainer:
        try:
            while not trainer.done:
                result = flattened(trainer.step(), "/")
        except Exception:
            traceback.print_exc()
            outcome = "error"
        else:
            # `stop_reason` names the budget if the threshold is reached in the last iteration.
            last, threshold = result.get(experiment.metric), experiment.values["stop"]
            has_passed = last is not None and last >= threshold[experiment.metric]
            outcome = "passed" if has_passed else "missed"
    last = result.get(experiment.metric)
    return {
        "experiment": experiment.name,
        "recipe": experiment.recipe,
        "seed": str(seed),
        "outcome": outcome,
        "steps": str(result["timesteps_total"]),
        "return": "" if last is None else _rounded(last),
    }


def _rounded(value: float) -> str:
    return f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"


def read(record: Path) -> list[Row]:
    return list(csv.DictReader(record.read_text().splitlines()))


def append(record: Path, row: Row) -> None:
    """Add a line in one write, so that runs which end together do not mix theirs."""
    with record.open("a", newline="") as stream:
        csv.DictWriter(stream, COLUMNS, lineterminator="\n").writerow(row)


def _job(
    experiment: Experiment, seed: int, is_first: bool, record: Path, keep: Path | None
) -> None:
    """Train and record one run. An experiment's first seed also measures random play."""
    use_workspace(ROOT)
    cpu.configure(1)
    describe = ["git", "rev-parse", "--short", "HEAD"]
    commit = subprocess.run(describe, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    row = train(experiment, seed, keep) | {"commit": commit.strip()}
    if is_first:
        row["random_play"] = _rounded(random_play(experiment.file))
    append(record, row)
    print(f"{experiment.name}, seed {seed}: {_cell(row)}", file=sys.stderr, flush=True)


def train_missing(
    experiments: Sequence[Experiment], seeds: list[int], record: Path, jobs: int, keep: Path | None
) -> None:
    """Train the runs that `record` lacks, `jobs` at a time, and one seed after another."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["procgen_kit.training.trainer"])
    rows, running = read(record), list[int]()
    for seed in seeds:
        for experiment in (each for each in experiments if seed not in each.runs(rows)):
            try:
                inputs.make_for(experiment.values["config"])
            except subprocess.CalledProcessError:
                print(f"{experiment.name}: its data could not be made.", file=sys.stderr)
                continue
            while len(running) >= jobs:
                ended = multiprocessing.connection.wait(running)
                running = [sentinel for sentinel in running if sentinel not in ended]
            arguments = (experiment, seed, seed == seeds[0], record, keep)
            process = context.Process(target=_job, args=arguments)
            process.start()
            running.append(process.sentinel)
    for child in multiprocessing.active_children():
        child.join()


def _cell(row: Row | None) -> str:
    if row is None:
        return "not run"
    steps = f"{int(row['steps']):,}"
    if row["outcome"] == "error":
        return f"**error** after {steps}"
    return steps if row["outcome"] == "passed" else f"**missed**: {row['return']} at {steps}"


def _share(runs: Sequence[Row]) -> str:
    return f"{sum(row['outcome'] == 'passed' for row in runs)} of {len(runs)}"


def table(experiments: Sequence[Experiment], seeds: list[int], rows: Sequence[Row]) -> str:
    """Return a Markdown table of these experiments' runs, with a paragraph that explains it."""
    head = ["Experiment", "`run`", "Random play", "Threshold"]
    head += [*(f"Seed {seed}" for seed in seeds), "Passed"]
    lines, counted, has_changes = [head], list[Row](), False
    for each in experiments:
        runs = each.runs(rows)
        is_changed = any(r["experiment"] == each.name and r["recipe"] != each.recipe for r in rows)
        link = f"[{each.name}](../../experiments/{each.file.parent.name}/{each.file.name})"
        random = next(filter(None, (row["random_play"] for row in runs.values())), "")
        threshold = f"{each.values['stop'][each.metric]}{THRESHOLDS[each.metric]}"
        facts = [link + " †" * is_changed, each.values["run"], random, threshold]
        lines.append([*facts, *map(_cell, map(runs.get, seeds)), _share([*runs.values()])])
        counted, has_changes = [*counted, *runs.values()], has_changes or is_changed
    commits = ", ".join(dict.fromkeys(row["commit"] for row in counted))
    text = [f"| {' | '.join(cells)} |\n" for cells in lines]
    text.insert(1, f"{'|---' * len(head)}|\n")
    if has_changes:
        text.append("\n† This file was changed after an earlier version had run on these seeds.\n")
    return (
        "The table gives the env steps that each run took to reach its"
        " [reward threshold](index.md#reward-thresholds), or else its last return.\n"
        f"**{_share(counted)} runs passed**, with the code at {commits}.\n\n{''.join(text)}"
    )


def write_pages(experiments: Sequence[Experiment], rows: Sequence[Row], pages: Path) -> None:
    """Replace the table of each family that has runs in `rows`."""
    for page in {each.page for each in experiments if each.runs(rows)}:
        family = [each for each in experiments if each.page == page]
        before, rest = (pages / page).read_text().split(BEGIN)
        _, after = rest.split(END)
        (pages / page).write_text(f"{before}{BEGIN}\n{table(family, SEEDS, rows)}\n{END}{after}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these files, without .yaml")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--jobs", type=int, default=1, help="how many runs train at once")
    parser.add_argument("--write", action="store_true", help="keep the results, and fill the pages")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write run directories there")
    arguments, experiments = parser.parse_args(), with_thresholds()
    names, seeds = arguments.names, arguments.seeds
    if unknown := set(names) - {each.name for each in experiments}:
        parser.error(f"no experiment with a threshold is called {', '.join(sorted(unknown))}")
    if arguments.write and seeds != SEEDS:
        parser.error(f"the pages' tables are for the seeds {SEEDS}")
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if Path.cwd() != ROOT:
        parser.error(f"run it in {ROOT}, from which the files name their data")
    chosen = [each for each in experiments if each.name in names or not names]

    with tempfile.TemporaryDirectory() as folder:
        record = RECORD if arguments.write else Path(folder, RECORD.name)
        if not record.exists():
            append(record, dict(zip(COLUMNS, COLUMNS, strict=True)))
        try:
            train_missing(chosen, seeds, record, arguments.jobs, arguments.keep)
        finally:
            rows = read(record)
            if arguments.write:
                write_pages(experiments, rows, PAGES)
    print(table(chosen, seeds, rows))
    runs = [each.runs(rows).get(seed) for each in chosen for seed in seeds]
    sys.exit(not all(run and run["outcome"] == "passed" for run in runs))


if __name__ == "__main__":
    main()
