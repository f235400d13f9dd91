"""Grouping runs into experiments, and the statistics that compare those."""

import itertools
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from procgen_kit.reports import statistics
from procgen_kit.reports.runs import COMMIT, ENV_CODE, EVALUATION, FINISHED, TRAINING, ReportedRun
from procgen_kit.reports.statistics import Estimate

AGGREGATES = {
    "Normalised mean": statistics.mean,
    "IQM": statistics.interquartile_mean,
    "Optimality gap": statistics.optimality_gap,
}
MOST_COMPARED = 12
"""The number of pairs grows with the square, so only the first so many experiments are paired."""
_GRADE = "grade"
_BASES = {
    _GRADE: "its grade, a rollout on all levels",
    EVALUATION: "its last evaluation",
    TRAINING: "its last training return",
}
_STEPS, _SECONDS = "timesteps_total", "time_total_s"


@dataclass(eq=False)
class Experiment:
    """The runs of one name that have the same settings and code, apart from game and seed."""

    title: str
    settings: dict[str, Any]
    runs: list[ReportedRun]
    counted: dict[str, list[ReportedRun]] = field(default_factory=dict)
    """The runs that enter the statistics, by game."""
    aggregates: dict[str, Estimate] = field(default_factory=dict)
    budget: str = ""
    """How much training stands behind the scores, such as "8,000,000 steps"."""

    @property
    def counted_runs(self) -> list[ReportedRun]:
        return [run for runs in self.counted.values() for run in runs]


class Improvement(NamedTuple):
    """The probability that a run of `first` beats a run of `second`."""

    first: str
    second: str
    games: int
    probability: Estimate
    compared_at: str


class Comparison:
    """The experiments that some runs form, and their rankings."""

    def __init__(self, runs: Sequence[ReportedRun]) -> None:
        self.runs = runs
        self.games = sorted({run.game for run in runs if run.game})
        experiments = _group([run for run in runs if run.game])
        counted = [run for experiment in experiments for run in experiment.counted_runs]
        # One basis for all, since a training return would flatter its run beside a test score.
        self._key = next(k for k in _BASES if all(_score(run, k) is not None for run in counted))
        self.basis = _BASES[self._key]

        comparable = defaultdict(list)
        for experiment in experiments:
            scores = [
                [run.normalized(self.score(run)) for run in each]
                for each in experiment.counted.values()
                if each[0].normalized(0) is not None
            ]
            for name, statistic in AGGREGATES.items() if scores else ():
                experiment.aggregates[name] = statistics.estimate(statistic, scores)
            experiment.budget = self._budget(experiment.counted_runs)
            comparable[experiment.budget, *experiment.counted].append(experiment)
        self.rankings = sorted(
            (sorted(group, key=self._mean_score, reverse=True) for group in comparable.values()),
            key=lambda group: -max((run.steps for run in group[0].counted_runs), default=-1),
        )
        """Experiments with the same budget and games, best first. Longer training comes first."""
        self.experiments = [experiment for ranking in self.rankings for experiment in ranking]

    def score(self, run: ReportedRun) -> float | None:
        """Return the run's final score, on the basis that all counted runs share."""
        return _score(run, self._key)

    def scored_steps(self, run: ReportedRun) -> int:
        """Return the step count at which a counted run's score was measured."""
        return int(run.curve(EVALUATION)[0, -1]) if self._key == EVALUATION else run.steps

    def improvements(self) -> list[Improvement]:
        """Compare each pair of experiments that have a game in common."""
        pairs = itertools.combinations(self.experiments[:MOST_COMPARED], 2)
        return [found for pair in pairs if (found := self._improvement(*pair))]

    def differing_settings(self) -> dict[str, list[str]]:
        """Return each experiment's value of every setting in which some of them differ."""
        settings = [experiment.settings for experiment in self.experiments]
        return {key: [_text(each, key) for each in settings] for key in _differing(settings)}

    def _mean_score(self, experiment: Experiment) -> float:
        if experiment.aggregates:
            return experiment.aggregates["Normalised mean"].value
        scores = [np.array(list(map(self.score, runs))) for runs in experiment.counted.values()]
        return float(statistics.mean(scores)) if scores else 0

    def _budget(self, runs: Sequence[ReportedRun]) -> str:
        if not runs:
            return ""
        stop = {key: runs[0].settings.get(f"stop.{key}") for key in (_STEPS, _SECONDS)}
        reasons = {run.stop_reason for run in runs}
        # Under a time limit, or the competition's rules, training faster is part of the result.
        is_timed = stop[_SECONDS] and (_SECONDS in reasons or self._key == _GRADE)
        if is_timed and reasons <= {_STEPS, _SECONDS}:
            steps = f"{stop[_STEPS]:,} steps or " if stop[_STEPS] else ""
            return f"{steps}{stop[_SECONDS]:,g} s"
        # RLlib's own algorithms pass the limit by up to one iteration.
        return _step_range([min(self.scored_steps(run), stop[_STEPS] or np.inf) for run in runs])

    def _improvement(self, *pair: Experiment) -> Improvement | None:
        if not (games := sorted(pair[0].counted.keys() & pair[1].counted.keys())):
            return None

        def result(scores: Any, compared_at: str) -> Improvement:
            probability = statistics.estimate(statistics.probability_of_improvement, *scores)
            return Improvement(pair[0].title, pair[1].title, len(games), probability, compared_at)

        runs = [[each.counted[game] for game in games] for each in pair]
        budgets = {self._budget([run]) for each in runs for seeds in each for run in seeds}
        same_time_limit = pair[0].budget == pair[1].budget and pair[0].budget.endswith(" s")
        if len(budgets) == 1 or same_time_limit:
            final = [[list(map(self.score, seeds)) for seeds in each] for each in runs]
            return result(final, budgets.pop() if len(budgets) == 1 else pair[0].budget)

        # Otherwise the learning curves are read at the last step that all runs of a game reached.
        for key in [TRAINING] if self._key == TRAINING else [EVALUATION, TRAINING]:
            steps = [_last_common_step([*a, *b], key) for a, b in zip(*runs, strict=True)]
            if all(step is not None for step in steps):
                scores = [
                    [
                        [np.interp(step or 0, *run.curve(key)) for run in seeds]
                        for step, seeds in zip(steps, each, strict=True)
                    ]
                    for each in runs
                ]
                curve = "training return" if key == TRAINING else "evaluation"
                return result(scores, f"{_step_range(steps)}, by {curve}")
        return None


def _score(run: ReportedRun, key: str) -> float | None:
    return run.graded if key == _GRADE else run.last(key)


def _last_common_step(runs: Sequence[ReportedRun], key: str) -> float | None:
    """Return the last step that lies within every run's curve, if there is one."""
    steps = [run.curve(key)[0] for run in runs]
    if not all(map(len, steps)):
        return None
    last = float(min(each[-1] for each in steps))
    return last if all(each[0] <= last for each in steps) else None


def _step_range(steps: Sequence[Any]) -> str:
    return " to ".join(f"{each:,.0f}" for each in sorted({min(steps), max(steps)})) + " steps"


def _group(runs: Sequence[ReportedRun]) -> list[Experiment]:
    env_versions = defaultdict(set)
    for run in runs:
        if ENV_CODE in run.settings:
            env_versions[run.env].add(run.settings[ENV_CODE])
    experiments: dict[tuple[str, str], Experiment] = {}
    for run in runs:
        settings = dict(run.settings)
        if len(env_versions[run.env]) == 1:  # An experiment may span several envs.
            settings.pop(ENV_CODE, None)
        key = run.name, json.dumps(settings, sort_keys=True)
        experiments.setdefault(key, Experiment(run.name, settings, [])).runs.append(run)
    for name in {name for name, _ in experiments}:
        _set_titles([each for (other, _), each in experiments.items() if other == name])
    for experiment in experiments.values():
        _count(experiment)
    return list(experiments.values())


def _set_titles(namesakes: Sequence[Experiment]) -> None:
    """Append to each title the settings that tell these experiments of one name apart."""
    settings = [experiment.settings for experiment in namesakes]
    keys = _differing(settings)
    # An older run lacks every option added since, and naming those would swamp the titles.
    few = [k for k in keys if k == COMMIT or len({_text(s, k) for s in settings if k in s}) > 1]
    if len({tuple(_text(each, key) for key in few) for each in settings}) == len(settings):
        keys = few
    for experiment in namesakes:
        own = experiment.settings
        if parts := [f"{k.rpartition('.')[2]}={_text(own, k)}" for k in keys if k in own]:
            joint = " " if experiment.runs[0].is_independent else ", at first "
            experiment.title += joint + ", ".join(parts)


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
