"""The tables that end a sweep."""

import re
import statistics
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from procgen_kit.cli import output
from procgen_kit.runs.ranking import Ranking


def print_ranking(ranking: Ranking, titles: Mapping[Path, str]) -> None:
    """Print the trials in order, and then their settings if some have several seeds."""
    rows, by_setting = [], defaultdict(list)
    for rank, standing in enumerate(ranking.standings, 1):
        last, title = standing.last_result, titles[standing.folder]
        tuned = [f"{k.partition('/')[2]}={v}" for k, v in last.items() if "hyperparameters/" in k]
        now = f" (now {','.join(tuned)})" if tuned else ""
        rows.append(
            [rank, title + now, standing.score, last.get("timesteps_total", 0), standing.status]
        )
        if standing.status == "finished" and standing.score is not None and not tuned:
            by_setting[re.sub(r"[ ,]seed=\d+", "", title)].append(standing.score)

    output.table(["Rank", "Trial", ranking.metric, "Steps", "Status"], rows)
    if len(by_setting) > 1 and any(scores[1:] for scores in by_setting.values()):
        settings = sorted(
            by_setting.items(), key=lambda item: ranking.sign * statistics.fmean(item[1])
        )
        means = [
            [rank, name, statistics.fmean(s), statistics.stdev(s) if s[1:] else None, len(s)]
            for rank, (name, s) in enumerate(settings, 1)
        ]
        output.table(["Rank", "Over seeds", "Mean", "Deviation", "Finished seeds"], means)
