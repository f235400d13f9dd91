"""The time that `load_results` takes for many run folders, in a fresh process, with its imports.

The runs are synthetic. Their records and result lines are those of a real PPO run, with other
values, and by default each has the 488 iterations of 8M steps in batches of 16,384.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from procgen_kit.games.facts import GAMES

ROOT = Path(__file__).resolve().parents[1]
BATCH = 16_384
LOAD = """
import sys, time
start = time.perf_counter()
from procgen_kit import load_results
imported = time.perf_counter()
table = load_results(sys.argv[1])
print(f"{table.folder.nunique()} runs, {len(table):,} rows, {table.shape[1]} columns")
print(f"import {imported - start:.1f} s, load {time.perf_counter() - imported:.1f} s")
"""


def write_runs(root: Path, runs: int, iterations: int) -> None:
    (real,) = (ROOT / "tests/data/format_1/format-1").iterdir()
    record = json.loads((real / "run.json").read_text())
    line = json.loads((real / "result.json").read_text().splitlines()[0])
    names, generator = list(GAMES), np.random.default_rng(0)
    for run in range(runs):
        folder = root / "ablation" / f"PPO_{run}"
        folder.mkdir(parents=True)
        config = {"env_config": {"env_name": names[run % 16]}, "lr": 1e-4 * (1 + run // 16 % 3)}
        record["requested"]["config"] |= config
        (folder / "run.json").write_text(json.dumps(record | {"seed": run // 48}))
        with (folder / "result.json").open("w") as stream:
            for at, value in enumerate(generator.uniform(0, 10, iterations).tolist(), 1):
                line |= {"training_iteration": at, "timesteps_total": at * BATCH}
                line["stop_reason"] = "timesteps_total" if at == iterations else None
                stream.write(json.dumps(line | {"episode_reward_mean": value}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--iterations", type=int, default=488)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_runs(Path(folder), arguments.runs, arguments.iterations)
        size = sum(file.stat().st_size for file in Path(folder).rglob("result.json"))
        print(f"{size / 1e6:,.0f} MB of results, in the page cache", flush=True)
        subprocess.run([sys.executable, "-c", LOAD, folder], cwd=ROOT, check=True)


if __name__ == "__main__":
    main()
