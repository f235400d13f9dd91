"""Sends SIGKILL to training at random moments, and checks that each run resumes with nothing lost.

The kills are spread over in-process and Tune, PPO and DQN with its replay buffer, and runs with and
without an upload. One in four is aimed at start-up. After half of an uploaded run's kills, its
local folder is deleted, as if the machine were lost.

Each launch is `procgen-kit train --resume` in a fork of a process that has imported torch. The
launch that resumes one kill is the next to be killed, and a run's last launch finishes it. The runs
are on CartPole with a checkpoint after each iteration, so much of their time goes to writing.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.processes import ROOT
from procgen_kit import cpu
from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.checkpoints.search import numbered, valid_checkpoints
from procgen_kit.cli import app
from procgen_kit.layout import RESULTS, SUPERSEDED
from procgen_kit.runs.claims import CLAIM
from procgen_kit.runs.repair import valid
from procgen_kit.runs.result_files import Row, read_results, readable_results
from procgen_kit.training.trainer import Trainer

ITERATION, BUDGET = 256, 6_000
"""In env steps. The budget is no multiple of an iteration, so the last one is cut short."""
TUNE_SHARE, TIMEOUT_S = 0.16, 300
PRELOADED = ["procgen_kit.cli.train", "procgen_kit.cli.app", "tensorboardX"]
"""None of them imports Ray, which has to wait for the command's own settings."""
_SHARED = {"seed": 0, "num_envs_per_env_runner": 16, "model": {"fcnet_hiddens": [32]}}
CONFIGS = {
    "PPO": _SHARED | {"train_batch_size": ITERATION, "minibatch_size": 64, "num_epochs": 2},
    "DQN": _SHARED
    | {
        "rollout_fragment_length": 4,
        "min_sample_timesteps_per_iteration": ITERATION,
        "num_steps_sampled_before_learning_starts": 0,
        "replay_buffer_config": {"type": "prioritized", "capacity": 2 * BUDGET},
    },
}


class LossError(Exception):
    """A kill lost something, or a run did not resume."""


def require(holds: object, failure: str) -> None:
    if not holds:
        raise LossError(failure)


def experiment(run: str) -> dict[str, Any]:
    values = {"env": "CartPole-v1", "run": run, "stop": {"timesteps_total": BUDGET}}
    return values | {"checkpoint_freq": 1, "keep_checkpoints_num": 2, "config": CONFIGS[run]}


@dataclass(frozen=True)
class Scenario:
    is_tune: bool
    run: str
    is_uploaded: bool

    def __str__(self) -> str:
        launcher = "Tune" if self.is_tune else "In-process"
        return f"{launcher} | {self.run} | {'Uploaded' if self.is_uploaded else 'Local'}"


def plan(kills: int) -> dict[Scenario, int]:
    """Share the kills among the scenarios."""
    through_tune, shares = round(TUNE_SHARE * kills), {}
    for is_tune, count in ((False, kills - through_tune), (True, through_tune)):
        for at, each in enumerate(itertools.product(CONFIGS, (False, True))):
            shares[Scenario(is_tune, *each)] = len(range(at, count, 4))
    return shares


def run_dirs(folder: Path, place: str = "*") -> list[Path]:
    """List the run directories in `folder`'s local/ and storage/, or in the one that is named."""
    return sorted(path for path in folder.glob(f"{place}/*/[!.]*") if path.is_dir())


@dataclass(frozen=True)
class Stored:
    """What a run has on disk, in its local folder and its storage together."""

    saved: int
    """The iteration of the newest valid checkpoint."""
    results: list[Row]
    """The result.json that is beside that checkpoint."""
    every_result: list[Row]
    """The lines of each result.json, and the superseded ones."""

    @classmethod
    def read(cls, folder: Path) -> "Stored":
        copies, every_result = [(0, list[Row]())], []
        for run in run_dirs(folder):
            newest = next(valid_checkpoints(run, warn=lambda _: None), None)
            saved = newest.description.result["training_iteration"] if newest else 0
            copies.append((saved, read_results(run)))
            for file in (*run.glob(RESULTS), *run.glob(f"{SUPERSEDED}/*.jsonl")):
                every_result += readable_results(file.read_bytes())
        return cls(*max(copies, key=lambda copy: (copy[0], len(copy[1]))), every_result)


def check_kept(before: Stored, after: Stored) -> None:
    """Check that a launch went on from the newest checkpoint, and dropped no result."""
    require(after.saved >= before.saved, f"checkpoint {before.saved} is gone")
    # A result holds its time and process id, so one that was trained again would differ.
    kept = before.results[: before.saved]
    require(after.results[: before.saved] == kept, "results from before the checkpoint changed")
    require(all(row in after.every_result for row in before.every_result), "a result is gone")
    listed = [row["training_iteration"] for row in after.results]
    require(listed == list(range(1, len(listed) + 1)), f"result.json has the iterations {listed}")


def counters(run: Path) -> dict[str, Any]:
    """Return what a finished run must share with one that was never killed."""
    snapshot, results = Checkpoint.open(numbered(run)[0]).snapshot(), read_results(run)
    moments = snapshot.state["algorithm"]["optimizer"]["state"]
    return {
        "steps": [row["timesteps_total"] for row in results],
        "replay sizes": [row["learners"]["default_policy"].get("replay_size") for row in results],
        "optimiser steps": {int(each["step"]) for each in moments.values()},
        "stop reason": results[-1]["stop_reason"],
    }


def uninterrupted(run: str) -> dict[str, Any]:
    """Return the counters of a run that is not killed."""
    with tempfile.TemporaryDirectory() as folder:
        with Trainer(experiment(run), local_dir=folder) as trainer:
            trainer.train()
        assert trainer.run_dir
        return counters(trainer.run_dir)


def lose_the_machine(folder: Path) -> None:
    """Delete the local folder, and end its claim as a wait for the lease to expire would."""
    shutil.rmtree(folder / "local", ignore_errors=True)
    for claim in folder.glob(f"storage/*/*/{CLAIM}"):
        claim.write_text(json.dumps(json.loads(claim.read_text()) | {"expires": 0}))


def _command(scenario: Scenario, folder: Path) -> None:
    """Run `procgen-kit train` in this process, with its output in the run's log."""
    log = os.open(folder / "log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    sys.argv[1:] = ["-f", f"{folder}/kills.yaml", "--local-dir", f"{folder}/local", "--resume"]
    sys.argv += ["--no-mlflow", "--ray-num-cpus=1"] + ["--in-process"] * (not scenario.is_tune)
    sys.argv += ["--upload-dir", (folder / "storage").as_uri()] * scenario.is_uploaded
    app.main("train", ROOT)


class Killer:
    """Launches and kills the runs of one scenario."""

    def __init__(self, scenario: Scenario, generator: random.Random) -> None:
        self._scenario, self._generator = scenario, generator
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(PRELOADED)
        self._startup_s = 0.0
        """How long the latest launch took to report its first result."""
        self.kills = self.in_startup = self.machines_lost = self.iterations_repeated = 0

    def run(self, folder: Path, kills: int, expected: dict[str, Any]) -> None:
        """Train one run to its end, killing it until this scenario has had `kills`."""
        (folder / "kills.yaml").write_text(json.dumps({"kills": experiment(self._scenario.run)}))
        before = Stored.read(folder)
        while self._launch(folder, before.every_result, kill=self.kills < kills):
            self.kills += 1
            killed = Stored.read(folder)
            check_kept(before, killed)
            for run in run_dirs(folder, "local"):
                require(all(map(valid, numbered(run))), "a checkpoint is damaged")
            self.in_startup += all(row in before.every_result for row in killed.results)
            if self._scenario.is_uploaded and self._generator.random() < 0.5:
                lose_the_machine(folder)
                self.machines_lost += 1
            before = Stored.read(folder)
            unsaved = len(killed.results) - before.saved
            require(unsaved <= 1, f"{unsaved} reported iterations have no checkpoint")
            self.iterations_repeated += unsaved
        check_kept(before, Stored.read(folder))
        runs = run_dirs(folder)
        require(len(runs) == 1 + self._scenario.is_uploaded, f"the run directories are {runs}")
        for run, (name, value) in itertools.product(runs, expected.items()):
            found = counters(run)[name]
            require(found == value, f"{run} has the {name} {found}, not {value}")

    def _launch(self, folder: Path, known: list[Row], kill: bool) -> bool:
        """Start the command, and return whether it was killed before it could finish."""
        process = self._context.Process(target=_command, args=(self._scenario, folder))
        began = time.time()
        process.start()
        children = []
        try:
            if not kill:
                process.join(TIMEOUT_S)
                require(process.exitcode is not None, "the command hangs")
            elif self.kills % 4 == 2:
                process.join(self._generator.uniform(0, self._startup_s))
            else:
                while process.is_alive() and not (result := _new_result(folder, known)):
                    require(time.time() < began + TIMEOUT_S, "the command hangs")
                    time.sleep(0.02)
                self._startup_s = time.time() - began
                if process.is_alive():
                    process.join(self._generator.uniform(0, 4 * result["time_this_iter_s"]))
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                children = psutil.Process(process.pid).children(recursive=True)
            process.kill()
            process.join()
        left = psutil.wait_procs(children, timeout=15)[1]
        left = [each for each in left if each.status() != psutil.STATUS_ZOMBIE]
        for child in left:
            child.kill()
        require(not left, f"{len(left)} processes outlived the command")
        require(process.exitcode in (0, -9), f"the command exited with {process.exitcode}")
        return process.exitcode == -9


def _new_result(folder: Path, known: list[Row]) -> Row:
    """Return the latest local result, or an empty one if it is among the `known`."""
    rows = [row for run in run_dirs(folder, "local") for row in read_results(run)]
    return rows[-1] if rows and rows[-1] not in known else {}


def measure(shares: dict[Scenario, int], seed: int) -> Iterator[tuple[str, int]]:
    """Yield each scenario's row of the table, and how many of its kills were resumed."""
    generator, expected = random.Random(seed), {run: uninterrupted(run) for run in CONFIGS}
    for scenario, kills in shares.items():
        killer, resumed = Killer(scenario, generator), 0
        while killer.kills < kills:
            folder = Path(tempfile.mkdtemp(prefix="kills-"))
            try:
                killer.run(folder, kills, expected[scenario.run])
            except LossError as error:
                print(f"{scenario}: {error}. See {folder}.", file=sys.stderr)
                break
            shutil.rmtree(folder)
            resumed = killer.kills
        counts = (killer.in_startup, killer.machines_lost, killer.iterations_repeated, resumed)
        yield f"| {scenario} | {killer.kills} | {' | '.join(map(str, counts))} |", resumed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="decides the random draws")
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows that hold this text")
    arguments, total = parser.parse_args(), 0
    shares = {s: n for s, n in plan(arguments.kills).items() if n and arguments.only in str(s)}
    if not shares:
        parser.error("that leaves nothing to kill")
    cpu.configure(1)
    head = "Launcher | `run` | Storage | Kills | In start-up | Machines lost | Iterations repeated"
    print(f"| {head} | Resumed |\n{'|---' * 8}|", flush=True)
    for row, resumed in measure(shares, arguments.seed):
        print(row, flush=True)
        total += resumed
    print(f"\n{total} of {sum(shares.values())} kills were resumed with nothing lost.")
    sys.exit(total < sum(shares.values()))


if __name__ == "__main__":
    main()
