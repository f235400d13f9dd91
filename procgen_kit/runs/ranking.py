"""The order of a sweep's trials, from their run directories."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from procgen_kit.experiment.scheduler import parse_scheduler
from procgen_kit.experiment.stop import BY_SCHEDULER, INTERRUPTED
from procgen_kit.experiment.variants import flattened
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.result_files import read_results

_STATUSES = {None: "unfinished", INTERRUPTED: "interrupted", BY_SCHEDULER: "stopped early"}


@dataclass(frozen=True)
class Standing:
    """Where one trial ended."""

    folder: Path
    score: float | None
    status: str
    last_result: dict[str, Any]
    """Flattened, with slashes."""


@dataclass(frozen=True)
class Ranking:
    """Trials of one game, best first. Those that ran their course come before the others."""

    metric: str
    sign: int
    """Scores times this sort best first."""
    standings: list[Standing]


def rank(runs: Sequence[RunFolder], failed: Collection[Path]) -> list[Ranking]:
    """Return one ranking for each game, since returns compare only within one."""
    games = dict.fromkeys(map(_game, runs))
    return [_rank([run for run in runs if _game(run) == game], failed) for game in games]


def sweep_of(run: RunFolder, others: Iterable[RunFolder]) -> list[RunFolder]:
    """Return the runs among `others` that one command trained with `run`, on the same game."""
    launches = run.record["launches"]
    return [
        other
        for other in others
        if _game(other) == _game(run) and any(each in launches for each in other.record["launches"])
    ]


def _game(run: RunFolder) -> str:
    requested = run.record["requested"]
    return str(requested["config"]["env_config"].get("env_name", requested["env"]))


def _rank(runs: Sequence[RunFolder], failed: Collection[Path]) -> Ranking:
    schedulers = [parse_scheduler(run.record["requested"].get("scheduler")) for run in runs]
    shared = schedulers[0] if all(each == schedulers[0] for each in schedulers) else None
    histories = [[flattened(result, "/") for result in read_results(run.path)] for run in runs]
    has_several_games = any("mean_normalized_return" in r for each in histories for r in each[-1:])
    default = "mean_normalized_return" if has_several_games else "episode_reward_mean"
    metric = shared.metric if shared else default
    sign = 1 if shared and shared.mode == "min" else -1
    standings = []
    for run, history in zip(runs, histories, strict=True):
        results = history or [{}]
        status = _STATUSES.get(results[-1].get("stop_reason"), "finished")
        score = next((r[metric] for r in reversed(results) if r.get(metric) is not None), None)
        standings.append(
            Standing(run.path, score, "failed" if run.path in failed else status, results[-1])
        )
    standings.sort(
        key=lambda each: (
            each.status == "failed",
            each.status != "finished",
            each.score is None,
            sign * (each.score or 0),
        )
    )
    return Ranking(metric, sign, standings)
