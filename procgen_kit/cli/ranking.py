"""The table that ends a sweep."""

import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from procgen_kit.cli import output
from procgen_kit.experiment.variants import flattened
from procgen_kit.runs.keeper import DISMISSED, INTERRUPTED
from procgen_kit.runs.planning import Run
from procgen_kit.runs.result_files import read_results

_ENDINGS = {None: "unfinished", INTERRUPTED: "interrupted", DISMISSED: "stopped early"}


def print_ranking(runs: Sequence[Run], errors: Mapping[Path, str]) -> None:
    """One table for each game. Trials that ran their course come before those that did not."""
    for game in dict.fromkeys(run.trial.game for run in runs):
        _rank([run for run in runs if run.trial.game == game], errors)


def _rank(runs: Sequence[Run], errors: Mapping[Path, str]) -> None:
    schedulers = [run.trial.scheduler for run in runs]
    shared = schedulers[0] if all(each == schedulers[0] for each in schedulers) else None
    metric = shared.metric if shared else "episode_reward_mean"
    sign = 1 if shared and shared.mode == "min" else -1

    rows, by_setting = [], defaultdict(list)
    for run in runs:
        results = [flattened(result, "/") for result in read_results(run.folder)] or [{}]
        last = results[-1]
        status = _ENDINGS.get(last.get("stop_reason"), "finished")
        status = "failed" if run.folder in errors else status
        score = next((r[metric] for r in reversed(results) if r.get(metric) is not None), None)
        order = (status == "failed", status != "finished", score is None, sign * (score or 0))
        tuned = [f"{k.partition('/')[2]}={v}" for k, v in last.items() if "hyperparameters/" in k]
        title = run.title + (f" (now {','.join(tuned)})" if tuned else "")
        rows.append((order, [title, score, last.get("timesteps_total", 0), status]))
        if status == "finished" and score is not None and not tuned:
            by_setting[re.sub(r"[ ,]seed=\d+", "", run.title)].append(score)

    rows.sort(key=lambda row: row[0])
    ranked = [[rank, *row] for rank, (_, row) in enumerate(rows, 1)]
    output.table(["Rank", "Trial", metric, "Steps", "Status"], ranked)
    if len(by_setting) > 1 and any(scores[1:] for scores in by_setting.values()):
        settings = sorted(by_setting.items(), key=lambda item: sign * statistics.fmean(item[1]))
        means = [
            [rank, name, statistics.fmean(s), statistics.stdev(s) if s[1:] else None, len(s)]
            for rank, (name, s) in enumerate(settings, 1)
        ]
        output.table(["Rank", "Over seeds", "Mean", "Deviation", "Finished seeds"], means)
