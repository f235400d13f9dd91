"""How long the leaderboard of a large competition takes: its page, clips and CSV files."""

import argparse
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np

from procgen_kit.games.facts import GAMES, normalized
from procgen_kit.grading.results import GradedRun, summarize
from procgen_kit.grading.rules import Rules
from procgen_kit.hosting.competition import Competition, Settings, Status
from procgen_kit.hosting.publishing import PAGE, publish
from procgen_kit.hosting.roster import Entrant

_CLIP_BYTES = 50_000


def invent(root: Path, entrants: int, tags: int) -> Competition:
    """Return a competition on all 16 games, with random grades and blank clips."""
    rules, generator = Rules.from_flags(episodes=20), np.random.default_rng(0)
    competition = Competition.create(root, Settings("A large class", asdict(rules), {}, "seed"))
    competition.enrol([Entrant(f"e{number}", f"Entrant {number}") for number in range(entrants)])
    (clip := competition.private / "blank").write_bytes(bytes(_CLIP_BYTES))
    for entrant in competition.entrants():
        for number in range(tags):
            competition.receive(entrant.id, f"submission-v{number}", f"{number:040}", time.time())
    for submission in competition.queue():
        skill, runs = generator.uniform(0, 0.8), []
        (clips := competition.run_folder(submission) / "clips").mkdir(parents=True)
        for game in rules.games:
            low, high = GAMES[game].easy
            returns = low + (high - low) * generator.normal(skill, 0.3, rules.episodes)
            score = {"mean_return": returns.mean(), "returns": returns.tolist()}
            score |= {"normalized_return": normalized(returns.mean(), game), "timesteps_total": 1}
            runs.append(GradedRun(game, 0, score=score))
            for suffix in (".mp4", ".png"):
                (clips / game).with_suffix(suffix).hardlink_to(clip)
        competition.start(submission, time.time())
        competition.update(submission, Status.graded, "", summarize(runs, rules))
    return competition


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entrants", type=int, default=100)
    parser.add_argument("--tags", type=int, default=10, help="Graded tags of each entrant.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        competition = invent(Path(folder), arguments.entrants, arguments.tags)
        for label in ("first time", "again"):
            began, cpu = time.perf_counter(), time.process_time()
            publish(competition)
            wall, cpu = time.perf_counter() - began, time.process_time() - cpu
            size = (competition.site / PAGE).stat().st_size / 1e3
            print(f"{label}: {wall:.2f} s ({cpu:.2f} s of CPU), a page of {size:,.0f} kB")


if __name__ == "__main__":
    main()
