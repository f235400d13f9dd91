"""Runs gathered into experiments, and the figures that compare those."""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from procgen_kit.reports import statistics
from procgen_kit.reports.runs import EVALUATION, FINISHED, TRAINING, ReportedRun
from procgen_kit.reports.statistics import Estimate

AGGREGATES = {
    "Normalised mean": statistics.mean,
    "IQM": statistics.interquartile_mean,
    "Optimality gap": statistics.optimality_gap,
}
_BASES: dict[str, Callable[[ReportedRun], float | None]] = {
    "its grade, a rollout on all levels": lambda run: run.graded,
    "its last evaluation": lambda run: run.last(EVALUATION),
    "its last training return": lambda run: run.last(TRAINING),
}
_MOST_COMPARED = 12
"""Pairs grow with the square, so only the best so many experiments are compared."""


@dataclass
class Experiment:
    """The runs of one name that differ only in their game and seed."""

    title: str
    runs: list[ReportedRun]
    counted: dict[str, list[ReportedRun]] = field(default_factory=dict)
    """The finished ones, by game."""
    aggregates: dict[str, Estimate] = field(default_factory=dict)


class Comparison:
    def __init__(self, runs: Sequence[ReportedRun]) -> None:
        self.runs = runs
        self.experiments = _gather([run for run in runs if run.game])
        self.games = sorted({run.game for run in runs if run.game})
        counted = [run for e in self.experiments for each in e.counted.values() for run in each]
        # One basis for all, since a training return would flatter its run beside a test score.
        self.basis = next(b for b, of in _BASES.items() if None not in map(of, counted))
        self.score = _BASES[self.basis]
        for experiment in self.experiments:
            scores = [
                [run.normalized(self.score(run)) for run in each]
                for each in experiment.counted.values()
                if each[0].normalized(0) is not None
            ]
            for name, statistic in AGGREGATES.items() if scores else ():
                experiment.aggregates[name] = statistics.estimate(statistic, scores)
        self.experiments.sort(key=self._rank)

    def _rank(self, experiment: Experiment) -> tuple[bool, bool, float]:
        if aggregates := experiment.aggregates:
            return False, False, -aggregates["Normalised mean"].value
        raw = [self.score(run) or 0 for each in experiment.counted.values() for run in each]
        return True, not raw, -sum(raw) / max(1, len(raw))

    def improvements(self) -> list[tuple[str, str, int, Estimate]]:
        """For each pair with games in common: both titles, how many games, and the chance."""
        pairs = []
        for both in itertools.combinations(self.experiments[:_MOST_COMPARED], 2):
            if games := sorted(both[0].counted.keys() & both[1].counted.keys()):
                scores = ([list(map(self.score, e.counted[game])) for game in games] for e in both)
                chance = statistics.estimate(statistics.probability_of_improvement, *scores)
                pairs.append((both[0].title, both[1].title, len(games), chance))
        return pairs

    def differing_settings(self) -> dict[str, list[str]]:
        settings = [experiment.runs[0].settings for experiment in self.experiments]
        return {key: [_text(each, key) for each in settings] for key in _differing(settings)}


def _gather(runs: Sequence[ReportedRun]) -> list[Experiment]:
    alike = defaultdict(list)
    for run in runs:
        alike[run.name, json.dumps(run.settings, sort_keys=True)].append(run)
    experiments = []
    for (name, _), members in alike.items():
        keys = _differing([each[0].settings for (other, _), each in alike.items() if other == name])
        parts = (f"{key.rpartition('.')[2]}={_text(members[0].settings, key)}" for key in keys)
        joint = " " if members[0].is_independent or not keys else ", at first "
        experiments.append(Experiment(f"{name}{joint}{', '.join(parts)}".strip(), members))
        _count(experiments[-1])
    return experiments


def _count(experiment: Experiment) -> None:
    seen = set()
    for run in sorted(experiment.runs, key=lambda run: (run.game, -run.created)):
        if run.status != FINISHED:
            continue
        if run.last(TRAINING) is None:
            run.remark = "Not counted: no episode ended."
        elif not run.is_independent and run.game in experiment.counted:
            run.remark = (
                "Not counted: a population's members copy each other, so one stands for all."
            )
        elif (run.game, run.seed) in seen:
            run.remark = "Not counted: a newer run has the same settings and seed."
        else:
            seen.add((run.game, run.seed))
            experiment.counted.setdefault(run.game, []).append(run)


def _differing(settings: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({_text(each, key) for each in settings}) > 1]


def _text(settings: dict[str, Any], key: str) -> str:
    value = settings.get(key, "–")
    return value if isinstance(value, str) else json.dumps(value)
