"""Grade experiments/competition.yaml on each game that has no pretrained agent yet, and ship it.

    python -m benchmarks.competition

The games go one at a time, so that each has the whole machine. The same command continues an
interrupted grade.
"""

import argparse
import subprocess
from pathlib import Path

from benchmarks.competition.protocol import GAMES_IN_ORDER, RECIPE, SEED
from benchmarks.competition.shipping import ship
from benchmarks.processes import KIT, ROOT
from procgen_kit.checkpoints import pretrained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", choices=GAMES_IN_ORDER, default=GAMES_IN_ORDER)
    parser.add_argument("--local-dir", type=Path, default=Path("~/ray_results/competition"))
    parser.add_argument("--out", type=Path, default=pretrained.FOLDER, help="The agents' folder.")
    arguments = parser.parse_args()
    (local_dir := arguments.local_dir.expanduser().resolve()).mkdir(parents=True, exist_ok=True)
    for game in arguments.games:
        if not (arguments.out / game / pretrained.CARD).exists():
            grade = local_dir / f"{game}.json"
            command = [*KIT, "grade", "-f", RECIPE, "--games", game, "--seed", str(SEED)]
            command += ["--no-mlflow", "--local-dir", str(local_dir), "--json", str(grade)]
            subprocess.run(command, cwd=ROOT, check=True)
            ship(grade, game, arguments.out / game)


if __name__ == "__main__":
    main()
