"""`load_results`: the results of many runs as one tidy table."""

import json
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from procgen_kit.errors import InputError, suggest
from procgen_kit.reports.experiments import Experiment, differing_keys, group_runs
from procgen_kit.reports.metrics import EVALUATION, ITERATION, SECONDS, STEPS, TRAINING
from procgen_kit.reports.runs import ReportedRun, find_runs, one_per_folder
from procgen_kit.reports.sources import Location
from procgen_kit.reports.style import natural_order

GRADE = "graded_return"
NORMALIZED = {
    TRAINING: "normalized_return",
    EVALUATION: "evaluation/normalized_return",
    GRADE: "graded_normalized_return",
}
"""The column that holds each return once it is normalised."""
MEAN_NORMALIZED = "mean_normalized_return"


class ResultsWarning(UserWarning):
    """A run or a game was left out, or runs were compared in a way that the reader should know."""


def load_results(*folders: Location, settings: Iterable[str] = ()) -> pd.DataFrame:
    """Return a table with one row for each run, game and iteration, as docs/results.md describes.

    A damaged run is named in a `ResultsWarning` and left out.

    Args:
        folders: Paths or storage URIs. Every run in or below them is read.
        settings: Keys such as "config.gamma" that get a column even if all runs agree on them.
    """
    if not folders:
        raise InputError("load_results needs a folder or a storage URI.")
    runs = find_runs(folders)
    warn_of_damage(runs)
    return results_table(runs, settings)


def warn_of_damage(runs: Sequence[ReportedRun]) -> None:
    for run in one_per_folder(runs):
        if not run.game:
            warnings.warn(f"{run.folder} is left out. {run.remark}", ResultsWarning, stacklevel=3)


def results_table(runs: Sequence[ReportedRun], settings: Iterable[str] = ()) -> pd.DataFrame:
    """Return the table of `load_results` for runs that have been read."""
    experiments = sorted(group_runs(runs), key=lambda each: natural_order(each.title))
    keys = _setting_keys(experiments, [settings] if isinstance(settings, str) else settings)
    members = [(each, run) for each in experiments for run in each.runs]
    labels = pd.DataFrame(
        [
            [each.title, run.name, run.game, run.seed, run.status]
            + [run in each.counted.get(run.game, ()), run.folder]
            + [_cell(each.settings.get(key)) for key in keys]
            for each, run in members
        ],
        columns=["method", "experiment", "game", "seed", "status", "counted", "folder", *keys],
    )
    titles = list(dict.fromkeys(each.title for each in experiments))
    labels["method"] = pd.Categorical(labels["method"], titles, ordered=True)

    runs = [run for _, run in members]
    lengths = np.array([len(run.metrics[STEPS]) for run in runs], int)
    owner, ends = np.repeat(np.arange(len(runs)), lengths), lengths.cumsum()
    is_last = np.arange(len(owner)) == ends[owner] - 1
    metrics = _stacked_metrics(runs, lengths)
    steps = {key: metrics.pop(key) for key in (ITERATION, STEPS, SECONDS)}
    returns = {key: metrics.pop(key) for key in (TRAINING, EVALUATION)}
    # On the last row only, so that a table which is cut at some step loses the grade too.
    returns[GRADE] = np.where(is_last, np.array([run.graded for run in runs], float)[owner], np.nan)
    reasons = np.array([run.stop_reason for run in runs], object)[owner]
    reasons[~is_last] = None

    ranges = np.array([run.score_range or (np.nan, np.nan) for run in runs], float).reshape(-1, 2)
    low, high = ranges[owner].T
    returns |= {name: (returns[key] - low) / (high - low) for key, name in NORMALIZED.items()}
    returns[MEAN_NORMALIZED] = _mean_over_games(returns[NORMALIZED[TRAINING]], runs, ends)

    columns = steps | returns | {"stop_reason": reasons}
    taken = {*columns, *labels}
    columns |= {f"result/{key}" if key in taken else key: each for key, each in metrics.items()}
    table = pd.concat([labels.take(owner).reset_index(drop=True), pd.DataFrame(columns)], axis=1)
    counts = [key for key in (ITERATION, STEPS) if table[key].notna().all()]
    return table.astype(dict.fromkeys(counts, "int64") | {"counted": bool})


def _setting_keys(experiments: Sequence[Experiment], wanted: Iterable[str]) -> list[str]:
    known = {key for each in experiments for key in each.settings}
    keys = differing_keys([each.settings for each in experiments])
    for key in wanted:
        if key not in known:
            longer = sorted(name for name in known if name.endswith(f".{key}"))
            hint = f" Did you mean '{longer[0]}'?" if longer else suggest(key, known)
            raise InputError(f"no run has the setting '{key}'.{hint}")
        keys.append(key)
    return list(dict.fromkeys(keys))


def _cell(value: Any) -> Any:
    """Return a setting as a value that pandas can group by."""
    return json.dumps(value) if isinstance(value, list) else value


def _stacked_metrics(runs: Sequence[ReportedRun], lengths: Any) -> dict[str, Any]:
    keys = {ITERATION, STEPS, SECONDS, TRAINING, EVALUATION}.union(*(run.metrics for run in runs))
    columns = {key: np.full(lengths.sum(), np.nan) for key in sorted(keys)}
    for run, length, end in zip(runs, lengths, lengths.cumsum(), strict=True):
        for key, values in run.metrics.items():
            columns[key][end - length : end] = values
    return columns


def _mean_over_games(normalized: Any, runs: Sequence[ReportedRun], ends: Any) -> Any:
    """Average each iteration over its run's games. A game without a return yet gives NaN."""
    rows: dict[str, list[slice]] = {}
    for run, end in zip(runs, ends, strict=True):
        rows.setdefault(run.folder, []).append(slice(end - len(run.metrics[STEPS]), end))
    means = normalized.copy()
    for games in rows.values():
        mean = np.mean([normalized[game] for game in games], 0)
        for game in games:
            means[game] = mean
    return means
