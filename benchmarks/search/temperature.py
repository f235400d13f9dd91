"""Roll out finished runs of the search at several temperatures, and add to temperatures.csv.

python -m benchmarks.search.temperature ~/ray_results/search/long_*/
"""

import argparse
import statistics
from pathlib import Path

from benchmarks.search.tables import WORKSPACE, add_row, has_row
from procgen_kit import cpu
from procgen_kit.checkpoints.search import find_checkpoint
from procgen_kit.errors import notify
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.learning.fused import enable_fusion
from procgen_kit.plugins.registry import use_workspace

_EPISODES = 300
_TEMPERATURES = (1, 0.5, 0.25)


def mean_return(run: Path, temperature: float, episodes: int) -> float:
    """Return the final policy's mean return over whole episodes."""
    rollout = Rollout.of(find_checkpoint(run, notify), {"temperature": temperature}, episodes, 0)
    enable_fusion(rollout.policy)
    return round(statistics.fmean(outcome.total_reward for outcome in rollout.play()), 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    arguments = parser.parse_args()
    use_workspace(WORKSPACE)
    cpu.configure(1)
    table = WORKSPACE / "temperatures.csv"
    for run in arguments.runs:
        if not has_row(table, {"run": run.name}):
            returns = {f"return_at_{t}": mean_return(run, t, _EPISODES) for t in _TEMPERATURES}
            add_row(table, {"run": run.name} | returns)


if __name__ == "__main__":
    main()
