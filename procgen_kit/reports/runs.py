"""Reading run folders, in whatever state they are. Only data is read, and nothing is changed."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from procgen_kit.checkpoints.checkpoint import FOLDER_NAME, POLICY, Checkpoint
from procgen_kit.checkpoints.search import sound_checkpoints
from procgen_kit.credentials import redact
from procgen_kit.errors import InputError
from procgen_kit.experiment.stop import BY_SCHEDULER, INTERRUPTED
from procgen_kit.experiment.variants import flattened
from procgen_kit.grading.games import games, normalized
from procgen_kit.grading.scoring import stored_score
from procgen_kit.reports.published import openai_ppo
from procgen_kit.runs.folder import ERROR, RECORD, RunFolder
from procgen_kit.runs.result_files import RESULTS, parse_results

FINISHED = "finished"
TRAINING, EVALUATION = "episode_reward_mean", "evaluation/episode_reward_mean"
ENV_FAULTS = "fault_tolerance/num_env_faults"
ENV_CODE, COMMIT = "env_code", "commit"
_NOT_SETTINGS = ("config.seed", "local_dir", "upload_dir")
_METRICS = (
    *(TRAINING, EVALUATION, "timesteps_total", "timesteps_this_iter", "time_this_iter_s"),
    *("timers/env_runner_sampling_timer", "timers/learner_update_timer", ENV_FAULTS),
)


class Procgen(NamedTuple):
    game: str
    mode: str
    levels: int

    def published(self) -> dict[str, dict[int, float]]:
        return openai_ppo(self.game, self.levels) if self.mode == "easy" else {}


@dataclass(eq=False)
class ReportedRun:
    folder: Path
    name: str
    status: str = "half-written"
    remark: str = ""
    env: str = ""
    game: str = ""
    """A Procgen game, or else the env's name. Empty if the folder does not say."""
    seed: int | None = None
    created: float = 0
    settings: dict[str, Any] = field(default_factory=dict)
    """The experiment's keys, and the version of its code."""
    results: list[dict[str, Any]] = field(default_factory=list)
    checkpoint: Checkpoint | None = None
    graded: float | None = None
    procgen: "Procgen | None" = None
    is_independent: bool = True
    """False in a population, whose members copy each other."""

    def curve(self, key: str) -> Any:
        """Return the steps and the values of a metric, `[2, point]`."""
        points = [(r["timesteps_total"], r[key]) for r in self.results if r.get(key) is not None]
        return np.array(points, float).reshape(-1, 2).T

    def last(self, key: str) -> float | None:
        values = self.curve(key)[1]
        return float(values[-1]) if len(values) else None

    def total(self, key: str) -> float:
        return float(self.curve(key)[1].sum())

    @property
    def gap(self) -> float | None:
        """The training return minus the evaluation return, at the last result that has both."""
        both = (r for r in reversed(self.results) if None not in (r[TRAINING], r[EVALUATION]))
        return next((float(r[TRAINING] - r[EVALUATION]) for r in both), None)

    @property
    def steps(self) -> int:
        return int(self.last("timesteps_total") or 0)

    @property
    def stop_reason(self) -> str | None:
        return self.results[-1]["stop_reason"] if self.results else None

    @property
    def env_faults(self) -> int | None:
        count = self.last(ENV_FAULTS)
        return None if count is None else int(count)

    @property
    def steps_per_second(self) -> float | None:
        seconds = self.total("time_this_iter_s")
        return self.total("timesteps_this_iter") / seconds if seconds else None

    def normalized(self, value: float | None) -> float | None:
        return normalized(value, *self.procgen[:2]) if self.procgen and value is not None else None


def find_runs(folders: Sequence[Path]) -> list[ReportedRun]:
    found: dict[Path, None] = {}
    for folder in (each.expanduser() for each in folders):
        if not folder.is_dir():
            raise InputError(f"{folder}: there is no such folder.")
        if not (below := dict.fromkeys(_run_folders(folder.resolve()))):
            raise InputError(f"{folder}: there is no run in or below this folder.")
        found |= below
    return [_read(folder) for folder in found]


def _run_folders(top: Path) -> Iterator[Path]:
    for folder, subfolders, files in os.walk(top):
        subfolders[:] = sorted(
            s for s in subfolders if s[0] != "." and not FOLDER_NAME.fullmatch(s)
        )
        if RECORD in files or RESULTS in files:
            yield Path(folder)


def _read(folder: Path) -> ReportedRun:
    run = ReportedRun(folder, folder.parent.name)
    try:
        stored = RunFolder.open(folder)
        is_live = stored.is_in_use()  # Asked first: a run that ends meanwhile has its last line.
        requested, run.seed = stored.record["requested"], stored.record["seed"]
        run.created, env_config = stored.record["created"], requested["config"]["env_config"]
        run.env, code = requested["env"], _code_version(stored.record["launches"])
        lines = (folder / RESULTS).read_bytes().splitlines() if (folder / RESULTS).exists() else []
        rows = (flattened(result, "/") for result in parse_results(lines))
        run.results = [{key: row.get(key) for key in (*_METRICS, "stop_reason")} for row in rows]
        for key in _METRICS:
            run.curve(key)  # Raises if a metric is not a number.
        # A grade takes the one before the newest if that has passed the budget.
        newest = list(itertools.islice(sound_checkpoints(folder, lambda _: None, POLICY), 2))
        run.checkpoint = next(iter(newest), None)
        error = (folder / ERROR).read_text(errors="replace") if (folder / ERROR).exists() else None
    except (InputError, OSError, LookupError, TypeError, ValueError, AttributeError) as fault:
        return ReportedRun(folder, run.name, remark=redact(f"It cannot be read: {fault}"))

    run.game, name = redact(run.env), env_config.get("env_name")
    if isinstance(name, str) and name in games():
        mode = env_config.get("distribution_mode", "easy")
        run.procgen = Procgen(name, mode, env_config.get("num_levels", 0))
        run.game = name if mode == "easy" else f"{name} ({mode})"
    elif parts := [str(env_config[key]) for key in ("env_name", "task") if key in env_config]:
        run.game += f" ({parts[0]})"
    run.is_independent = (requested.get("scheduler") or {}).get("type") != "pbt"
    unwanted = (*_NOT_SETTINGS, "config.env_config.env_name" if run.procgen else "env")
    run.settings = code | {
        key: redact(value) if isinstance(value, str) else value
        for key, value in flattened(requested, ".").items()
        if key not in unwanted
    }
    if score := stored_score(folder, *newest):
        run.graded = score["mean_return"]
    run.status, run.remark = _state(run, error, is_live, len(lines) - len(run.results))
    return run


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


def _state(run: ReportedRun, error: str | None, is_live: bool, bad_lines: int) -> tuple[str, str]:
    reason = run.stop_reason
    if error is not None:
        return "failed", redact(error).strip().rpartition("\n")[2][:300]
    if bad_lines and not is_live:
        return "half-written", f"{RESULTS} breaks off at line {len(run.results) + 1}."
    if reason == BY_SCHEDULER:
        return "stopped early", "Its sweep's scheduler stopped it."
    if reason not in (None, INTERRUPTED):
        return FINISHED, ""
    if is_live:
        return "live", "It is still training, or waiting for its turn."
    if reason == INTERRUPTED:
        return "interrupted", "It can be resumed."
    return "half-written", "It ended without a last result, as after a kill. It can be resumed."
