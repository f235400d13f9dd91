"""From a grade's run folders to its figures."""

import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from procgen_kit.checkpoints.checkpoint import POLICY, Checkpoint
from procgen_kit.checkpoints.search import sound_checkpoints
from procgen_kit.experiment.machine import Machine
from procgen_kit.grading.rules import Rules
from procgen_kit.grading.scoring import start_scoring, stored_score
from procgen_kit.runs.folder import ERROR, RECORD, RunFolder
from procgen_kit.runs.keeper import INTERRUPTED
from procgen_kit.runs.result_files import read_results

FORMAT_VERSION = 1
_ROLLOUTS_PER_GPU = 4


@dataclass
class Paper:
    """One game with one seed."""

    game: str
    seed: int | None
    folder: Path | None = None
    checkpoint: Checkpoint | None = None
    error: str | None = None
    score: dict[str, Any] | None = None


def collect(parent: Path, rules: Rules, refusals: Mapping[str, str]) -> list[Paper]:
    """A paper for every game and seed that the rules ask for, whatever became of it."""
    runs = [RunFolder.open(file.parent) for file in parent.glob(f"*/{RECORD}")]
    runs.sort(key=lambda run: run.record["created"])
    papers = [Paper(game, seed) for game in rules.games for seed in rules.seeds or [None]]
    for paper in papers:
        paper.error = refusals.get(paper.game, "it was not trained.")
        for run in runs if paper.game not in refusals else ():
            game = run.record["requested"]["config"]["env_config"].get("env_name")
            if game == paper.game and paper.seed in (None, run.record["seed"]):
                paper.folder = run.path
                paper.checkpoint, paper.error = _checkpoint(run.path, rules)
                found = run.record["seed"]
        if paper.folder:
            paper.seed = found
    return papers


def _checkpoint(folder: Path, rules: Rules) -> tuple[Checkpoint | None, str | None]:
    if (folder / ERROR).exists():
        return None, (folder / ERROR).read_text(errors="replace").strip()
    if (read_results(folder) or [{}])[-1].get("stop_reason") in (None, INTERRUPTED):
        return None, "its training did not finish."
    for checkpoint in sound_checkpoints(folder, lambda _: None, POLICY):
        if checkpoint.description.result["timesteps_total"] <= rules.steps:
            return checkpoint, None
    return None, f"it has no checkpoint within the budget of {rules.steps:,} steps."


def mark(
    papers: Sequence[Paper], episodes: int, machine: Machine, on_done: Callable[[Paper], None]
) -> None:
    """Rolls out those that have no score yet, side by side."""

    def has_score(paper: Paper) -> bool:
        assert paper.folder
        assert paper.checkpoint
        stored = stored_score(paper.folder, paper.checkpoint)
        paper.score = stored if stored and len(stored["returns"]) == episodes else None
        return paper.score is not None

    waiting = [paper for paper in papers if paper.checkpoint and not has_score(paper)]
    room = min(len(waiting), machine.cpus, _ROLLOUTS_PER_GPU * machine.gpus or machine.cpus)
    running: list[tuple[Paper, Any, Any]] = []
    try:
        while waiting or running:
            while waiting and len(running) < room:
                paper, log = waiting.pop(0), tempfile.TemporaryFile()  # noqa: SIM115 - closed below
                assert paper.checkpoint
                process = start_scoring(paper.checkpoint, episodes, machine.cpus // room, log)
                running.append((paper, process, log))
            time.sleep(0.1)
            for paper, process, log in [each for each in running if each[1].poll() is not None]:
                running.remove((paper, process, log))
                with log:
                    if not has_score(paper):
                        log.seek(0)
                        said = log.read()[-4000:].decode(errors="replace").strip()
                        code = process.returncode
                        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                        paper.error = f"its rollout failed ({cause}). {said}".strip()
                on_done(paper)
    finally:
        for _, process, log in running:
            process.kill()
            process.wait()
            log.close()


def summarize(papers: Sequence[Paper], rules: Rules) -> dict[str, Any]:
    """If anything failed there is no score, rather than a mean of the rest."""
    games = {name: _game([p for p in papers if p.game == name]) for name in rules.games}
    failed = [name for name, game in games.items() if game["status"] == "failed"]
    normalized = [game["normalized_return"] for game in games.values()]
    return {
        "format_version": FORMAT_VERSION,
        "score": None if failed else statistics.fmean(normalized),
        "failed": failed,
        "games": games,
        "track": rules.track,
        "steps": rules.steps,
        "time_limit": rules.time_limit,
        "episodes": rules.episodes,
    }


def _game(papers: Sequence[Paper]) -> dict[str, Any]:
    keys = ("mean_return", "normalized_return", "timesteps_total")
    runs = [
        {key: paper.score[key] if paper.score else None for key in keys}
        | {"seed": paper.seed, "folder": paper.folder and str(paper.folder), "error": paper.error}
        for paper in papers
    ]
    scores = [paper.score for paper in papers if paper.score]
    if error := next((paper.error for paper in papers if paper.error), None):
        return dict.fromkeys(keys) | {"status": "failed", "error": error, "runs": runs}
    # Seeds differ far more than their episodes let on, so with several the error is over them.
    every = [score["mean_return"] for score in scores] if scores[1:] else scores[0]["returns"]
    spread = statistics.stdev(every) / len(every) ** 0.5 if every[1:] else None
    return {
        "mean_return": statistics.fmean(score["mean_return"] for score in scores),
        "normalized_return": statistics.fmean(score["normalized_return"] for score in scores),
        "timesteps_total": max(score["timesteps_total"] for score in scores),
        "mean_return_standard_error": spread,
        "status": "finished",
        "runs": runs,
    }
