"""Mutate the losses and updates, print the mutants that no test notices, and the share killed."""

import argparse
import os
from pathlib import Path

import pytest

from benchmarks.mutation.runner import MutationRun

ROOT = Path(__file__).resolve().parents[2]
_FOLDERS = ("algorithms/*", "procgen_kit/learning", "procgen_kit/replay")
_WITHOUT_MATHEMATICS = (
    "algorithms/examples/*",
    *(f"learning/{name}.py" for name in ("config", "devices", "gradients", "peers", "policy")),
    *(f"learning/{name}.py" for name in ("gpus", "threads", "transfer")),
    *(f"learning/{name}.py" for name in ("fused", "fusion", "numpy_acting")),
    *(f"replay/{name}.py" for name in ("config", "storage")),
)
"""Examples, options, the code that places tensors in memory, on devices and among threads, and
the faster forms of a forward pass, whose tests compare them with torch's."""


def default_files() -> list[Path]:
    files = (file for folder in _FOLDERS for file in sorted(ROOT.glob(f"{folder}/*.py")))
    return [file for file in files if not any(map(file.match, _WITHOUT_MATHEMATICS))]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.mutation", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="the default is every algorithm")
    parser.add_argument("--tests", nargs="+", default=[str(ROOT / "tests" / "updates")])
    parser.add_argument(
        "--max-tests", type=int, default=40, help="of those that cover a mutant; 0 is all of them"
    )
    parser.add_argument("--fresh", action="store_true", help="ignore the verdicts of earlier runs")
    arguments = parser.parse_args()
    files = [file.resolve() for file in arguments.files]
    for file in files:
        if file.suffix != ".py" or not file.is_file() or not file.is_relative_to(ROOT):
            parser.error(f"{file} is not a Python file in {ROOT}")

    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")  # Neither survives a fork.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    scope = default_files()
    run = MutationRun(files or scope, scope, arguments.max_tests, arguments.fresh)
    options = ["-qs", "--tb=short", "--assert=plain", "-o", "addopts=", "-m", "not slow"]
    options += ["--ignore-glob=*/test_stable_baselines.py"]  # The score needs no optional peer.
    if status := pytest.main([*options, *arguments.tests], plugins=[run]):
        print("The tests must pass before anything is mutated.")
        return status
    rows = {str(file): score for file, score in run.scores.items() if score[1]}
    rows["total"] = sum(killed for killed, _ in rows.values()), sum(n for _, n in rows.values())
    for name, (killed, count) in rows.items():
        print(f"{name:<50} {killed:>5} of {count:>5} killed  {killed / max(count, 1):>6.1%}")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
