"""From a grade's run folders to its scores and their summary."""

import contextlib
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.checkpoints.search import numbered
from procgen_kit.errors import InputError
from procgen_kit.experiment.machine import Machine
from procgen_kit.games.facts import GAMES
from procgen_kit.grading.compliance import checkpoint_to_score, is_finished
from procgen_kit.grading.rules import Rules
from procgen_kit.grading.scoring import start_scoring, stored_score
from procgen_kit.layout import RECORD
from procgen_kit.runs.folder import RunFolder

FORMAT_VERSION = 1
_ROLLOUTS_PER_GPU = 4


@dataclass
class GradedRun:
    """One game with one seed."""

    game: str
    seed: int | None
    folder: Path | None = None
    is_finished: bool = False
    checkpoint: Checkpoint | None = None
    steps: int | None = None
    """The game steps that led to the checkpoint."""
    error: str | None = None
    score: dict[str, Any] | None = None


def collect(parent: Path, rules: Rules, refusals: Mapping[str, str]) -> list[GradedRun]:
    """Return a run for every game and seed of the rules, with its checkpoint or its error."""
    folders = []
    for file in parent.glob(f"*/{RECORD}"):
        with contextlib.suppress(InputError):  # An unreadable run counts as not trained.
            folders.append(RunFolder.open(file.parent))
    folders.sort(key=lambda folder: (bool(numbered(folder.path)), folder.record["created"]))
    runs = [GradedRun(game, seed) for game in rules.games for seed in rules.seeds or [None]]
    for run in runs:
        own = [folder for folder in folders if _is_of(folder, run)]
        if run.game in refusals or not own:
            run.error = refusals.get(run.game, "it was not trained.")
            continue
        run.folder, run.seed = own[-1].path, own[-1].record["seed"]
        run.is_finished = is_finished(own[-1])
        try:
            run.checkpoint, run.steps = checkpoint_to_score(own[-1], run.game, rules)
        except InputError as error:
            run.error = str(error)
    return runs


def _is_of(folder: RunFolder, run: GradedRun) -> bool:
    game = folder.record["requested"]["config"]["env_config"].get("env_name")
    return game == run.game and run.seed in (None, folder.record["seed"])


def score_all(
    runs: Sequence[GradedRun],
    episodes: int,
    machine: Machine,
    on_done: Callable[[GradedRun], None],
    device: str | None = None,
) -> None:
    """Roll out the checkpoints that have no score yet, side by side."""

    def has_score(run: GradedRun) -> bool:
        assert run.folder
        assert run.checkpoint
        stored = stored_score(run.folder, run.checkpoint)
        if stored and len(stored["returns"]) == episodes:
            run.score = stored | {"timesteps_total": run.steps}
        return run.score is not None

    waiting = [run for run in runs if run.checkpoint and not has_score(run)]
    room = min(len(waiting), machine.cpus, _ROLLOUTS_PER_GPU * machine.gpus or machine.cpus)
    running: list[tuple[GradedRun, Any, Any]] = []
    try:
        while waiting or running:
            while waiting and len(running) < room:
                run, log = waiting.pop(0), tempfile.TemporaryFile()  # noqa: SIM115 - closed below
                assert run.checkpoint
                process = start_scoring(run.checkpoint, episodes, machine.cpus // room, log, device)
                running.append((run, process, log))
            time.sleep(0.1)
            for run, process, log in [each for each in running if each[1].poll() is not None]:
                running.remove((run, process, log))
                with log:
                    if not has_score(run):
                        log.seek(0)
                        said = log.read()[-4000:].decode(errors="replace").strip()
                        code = process.returncode
                        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                        run.error = f"its rollout failed ({cause}). {said}".strip()
                on_done(run)
    finally:
        for _, process, log in running:
            process.kill()
            process.wait()
            log.close()


def summarize(runs: Sequence[GradedRun], rules: Rules) -> dict[str, Any]:
    """Return what `--json` writes. If a game failed, the score is None, not a mean of the rest."""
    games = {name: _game([r for r in runs if r.game == name]) for name in rules.games}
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


def _game(runs: Sequence[GradedRun]) -> dict[str, Any]:
    keys = ("mean_return", "normalized_return", "timesteps_total")
    rows = [
        {key: run.score[key] if run.score else None for key in keys}
        | {"seed": run.seed, "folder": run.folder and str(run.folder), "error": run.error}
        for run in runs
    ]
    scores = [run.score for run in runs if run.score]
    if error := next((run.error for run in runs if run.error), None):
        return dict.fromkeys(keys) | {"status": "failed", "error": error, "runs": rows}
    # Seeds differ far more than their episodes let on, so with several the error is over them.
    every = [score["mean_return"] for score in scores] if scores[1:] else scores[0]["returns"]
    spread = statistics.stdev(every) / len(every) ** 0.5 if every[1:] else None
    low, high = GAMES[runs[0].game].easy
    return {
        "mean_return": statistics.fmean(score["mean_return"] for score in scores),
        "normalized_return": statistics.fmean(score["normalized_return"] for score in scores),
        "timesteps_total": max(score["timesteps_total"] for score in scores),
        "mean_return_standard_error": spread,
        "normalized_return_standard_error": spread and spread / (high - low),
        "status": "finished",
        "runs": rows,
    }
