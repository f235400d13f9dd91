"""Reading run folders, in whatever state they are. Only data is read, and nothing is changed."""

import itertools
import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from procgen_kit import layout
from procgen_kit.checkpoints.pretrained import Card, cards
from procgen_kit.credentials import redact
from procgen_kit.errors import InputError
from procgen_kit.experiment.stop import BY_SCHEDULER, INTERRUPTED
from procgen_kit.experiment.variants import flattened
from procgen_kit.games.facts import GAMES, normalized
from procgen_kit.layout import RESULTS
from procgen_kit.reports.metrics import ENV_FAULTS, EVALUATION, STEPS, TRAINING, parse_metrics
from procgen_kit.reports.published import openai_ppo
from procgen_kit.reports.sources import Location, RunSource, find_sources
from procgen_kit.runs.remote import STORAGE_ERRORS

FINISHED = "finished"
ENV_CODE, COMMIT = "env_code", "commit"
_GAME = "config.env_config.env_name"
_NOT_SETTINGS = ("config.seed", "local_dir", "upload_dir")
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RecursionError)
_READING_THREADS = 8


class Procgen(NamedTuple):
    game: str
    mode: str
    levels: int

    @property
    def title(self) -> str:
        return self.game if self.mode == "easy" else f"{self.game} ({self.mode})"

    def published(self) -> dict[str, dict[int, float]]:
        return openai_ppo(self.game, self.levels) if self.mode == "easy" else {}

    def pretrained(self) -> Card | None:
        """Return the card of the shipped agent that was trained in this setting, if any."""
        return cards().get(self.game) if (self.mode, self.levels) == ("easy", 0) else None


@dataclass(eq=False)
class ReportedRun:
    """One run on one game. An agent that trained on several games has one for each."""

    source: RunSource
    status: str = "half-written"
    remark: str = ""
    env: str = ""
    game: str = ""
    """A Procgen game, or else the env's name. Empty if the run is damaged."""
    seed: int | None = None
    created: float = 0
    settings: dict[str, Any] = field(default_factory=dict)
    """The experiment's keys, and the version of its code."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """Each numeric result, `[iteration]`, with NaN where an iteration lacks it."""
    stop_reason: str | None = None
    graded: float | None = None
    procgen: Procgen | None = None
    is_independent: bool = True
    """False in a population, whose members copy each other."""

    @property
    def name(self) -> str:
        return self.source.experiment

    @property
    def folder(self) -> str:
        return self.source.location

    def curve(self, key: str) -> Any:
        """Return the steps and the values of a metric, `[2, point]`."""
        if key not in self.metrics:
            return np.empty((2, 0))
        return np.array([self.metrics[STEPS], self.metrics[key]])[:, ~np.isnan(self.metrics[key])]

    def last(self, key: str) -> float | None:
        values = self.curve(key)[1]
        return float(values[-1]) if len(values) else None

    def total(self, key: str) -> float:
        return float(self.curve(key)[1].sum())

    @property
    def gap(self) -> float | None:
        """The training return minus the evaluation return, at the last result that has both."""
        gaps = np.ravel(self.metrics.get(TRAINING, np.nan) - self.metrics.get(EVALUATION, np.nan))
        return next(map(float, gaps[~np.isnan(gaps)][::-1]), None)

    @property
    def steps(self) -> int:
        return int(self.last(STEPS) or 0)

    @property
    def env_faults(self) -> int | None:
        count = self.last(ENV_FAULTS)
        return None if count is None else int(count)

    @property
    def steps_per_second(self) -> float | None:
        seconds = self.total("time_this_iter_s")
        return self.total("timesteps_this_iter") / seconds if seconds else None

    @property
    def score_range(self) -> tuple[float, float] | None:
        """The returns that normalise to 0 and to 1, if the game has any."""
        if not self.procgen or self.procgen.mode not in ("easy", "hard"):
            return None
        low, high = getattr(GAMES[self.procgen.game], self.procgen.mode)
        return low, high

    def normalized(self, value: float | None) -> float | None:
        return normalized(value, *self.procgen[:2]) if self.procgen and value is not None else None


def find_runs(locations: Sequence[Location]) -> list[ReportedRun]:
    """Read every run in or below these folders or URIs. A damaged one has only a `remark`."""
    found = find_sources(locations)
    with ThreadPoolExecutor(_READING_THREADS) as threads:
        return [run for runs in threads.map(_read_or_explain, found) for run in runs]


def one_per_folder(runs: Iterable[ReportedRun]) -> list[ReportedRun]:
    """Return the runs without the repeats that an agent's several games cause."""
    return list({run.folder: run for run in runs}.values())


def _read_or_explain(source: RunSource) -> list[ReportedRun]:
    try:
        return _read(source)
    except (InputError, *STORAGE_ERRORS, *_MALFORMED) as fault:
        cause = f"{layout.RECORD} lacks {fault}" if isinstance(fault, KeyError) else fault
        return [ReportedRun(source, remark=redact(f"It cannot be read: {cause}"))]


def _read(source: RunSource) -> list[ReportedRun]:
    record = _record(source)
    is_live = source.is_live()  # Asked first: a run that ends meanwhile has its last line.
    requested, results = record["requested"], parse_metrics(source.read(RESULTS) or b"")
    run = ReportedRun(
        source,
        env=requested["env"],
        game=redact(requested["env"]),
        seed=int(record["seed"]),
        created=float(record["created"]),
        metrics=results.metrics,
        stop_reason=results.stop_reason,
        graded=_grade(source),
        is_independent=(requested.get("scheduler") or {}).get("type") != "pbt",
    )
    run.status, run.remark = _state(run, is_live, results.is_cut_short)

    env_config = requested["config"]["env_config"]
    played = _procgen_games(env_config)
    # The game is no setting, but the set of games that one agent shares is.
    unwanted = (*_NOT_SETTINGS, {0: "env", 1: _GAME}.get(len(played)))
    run.settings = _code_version(record["launches"]) | {
        key: redact(value) if isinstance(value, str) else value
        for key, value in flattened(requested, ".").items()
        if key not in unwanted
    }
    if len(played) > 1:
        return [
            replace(run, game=each.title, procgen=each, metrics=_of_game(run.metrics, each.game))
            for each in played
        ]
    if played:
        run.procgen, run.game = played[0], played[0].title
    elif parts := [str(env_config[key]) for key in ("env_name", "task") if key in env_config]:
        run.game += f" ({parts[0]})"
    return [run]


def _record(source: RunSource) -> dict[str, Any]:
    if (data := source.read(layout.RECORD)) is None:
        raise InputError(f"it has no {layout.RECORD}")
    try:
        record: dict[str, Any] = json.loads(data)
    except ValueError as error:
        raise InputError(f"{layout.RECORD} is damaged: {error}") from None
    if (version := record["format_version"]) > layout.RUN_FORMAT_VERSION:
        raise InputError(f"it has format {version}. Upgrade procgen-kit to read it")
    return record


def _procgen_games(env_config: dict[str, Any]) -> list[Procgen]:
    names = env_config.get("env_name")
    names = list(GAMES) if names == "all" else names if isinstance(names, list) else [names]
    if not all(isinstance(name, str) and name in GAMES for name in names):
        return []
    mode, levels = env_config.get("distribution_mode", "easy"), env_config.get("num_levels", 0)
    return [Procgen(name, mode, levels) for name in dict.fromkeys(names)]


def _of_game(metrics: dict[str, Any], game: str) -> dict[str, Any]:
    """Give one game's metrics the usual names, and move those over all games to `all_games/`."""
    shared, own, pooled = {}, {}, {TRAINING, EVALUATION}
    for key, values in metrics.items():
        section = "evaluation/" if key.startswith("evaluation/") else ""
        parts = key.removeprefix(section).split("/", 2)
        if parts[0] == "games" and len(parts) == 3:
            pooled.add(section + parts[2])
            if parts[1] == game:
                own[section + parts[2]] = values
        else:
            shared[key] = values
    return {f"all_games/{k}" if k in pooled else k: v for k, v in shared.items()} | own


def _grade(source: RunSource) -> float | None:
    """Return the graded return, unless the run has been trained further since it was graded."""
    if layout.SCORE not in source.entries:
        return None
    digests: list[str] = []
    for checkpoint in source.checkpoints():
        with suppress(*_MALFORMED):
            description = json.loads(source.read(f"{checkpoint}/{layout.DESCRIPTION}") or b"")
            digests.append(description["sha256"]["policy.safetensors"])
        if len(digests) == 2:  # A grade takes the second newest if the newest passed the budget.
            break
    try:
        score = json.loads(source.read(layout.SCORE) or b"")
        return float(score["mean_return"]) if score["policy_sha256"] in digests else None
    except _MALFORMED:
        raise InputError(f"{layout.SCORE} is damaged") from None


def _code_version(launches: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the digest of each plug-in, or the commit where release 1 recorded no digests.

    A run that was resumed with changed code has each version in turn.
    """
    versions: dict[str, list[str]] = {}
    for launch in launches:
        if "source_digests" in launch:
            parts = {f"{part}_code": each for part, each in launch["source_digests"].items()}
        else:
            parts = {COMMIT: launch.get("commit") or "none"}
        for key, version in parts.items():
            versions.setdefault(key, []).append(version[:8])
    return {
        key: " then ".join(version for version, _ in itertools.groupby(each))
        for key, each in versions.items()
    }


def _state(run: ReportedRun, is_live: bool, is_cut_short: bool) -> tuple[str, str]:
    reason = run.stop_reason
    if (error := run.source.read(layout.ERROR)) is not None:
        return "failed", redact(error.decode(errors="replace")).strip().rpartition("\n")[2][:300]
    if is_cut_short and not is_live:
        return "half-written", f"{RESULTS} breaks off at line {len(run.metrics[STEPS]) + 1}."
    if reason == BY_SCHEDULER:
        return "stopped early", "Its sweep's scheduler stopped it."
    if reason not in (None, INTERRUPTED):
        return FINISHED, ""
    if is_live:
        return "live", "It is still training, or waiting for its turn."
    if reason == INTERRUPTED:
        return "interrupted", "It can be resumed."
    if run.source.storage:
        return "unfinished", "It is still training elsewhere, or it was killed."
    return "half-written", "It ended without a last result, as after a kill. It can be resumed."
