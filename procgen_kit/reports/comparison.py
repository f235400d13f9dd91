"""The rankings and statistics that the report page shows."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from procgen_kit.reports import statistics
from procgen_kit.reports.experiments import Experiment, differing_keys, group_runs, setting_text
from procgen_kit.reports.metrics import EVALUATION, SECONDS, STEPS, TRAINING
from procgen_kit.reports.runs import ReportedRun
from procgen_kit.reports.statistics import AGGREGATES, Estimate

MOST_COMPARED = 12
"""The number of pairs grows with the square, so only the first so many experiments are paired."""
_GRADE = "grade"
_BASES = {
    _GRADE: "its grade, a rollout on all levels",
    EVALUATION: "its last evaluation",
    TRAINING: "its last training return",
}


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
        experiments = group_runs(runs)
        counted = [run for experiment in experiments for run in experiment.counted_runs]
        # One basis for all, since a training return would flatter its run beside a test score.
        self._key = next(k for k in _BASES if all(_score(run, k) is not None for run in counted))
        self.basis = _BASES[self._key]

        comparable = defaultdict(list)
        for experiment in experiments:
            scores = statistics.by_game(
                {run.folder: run.normalized(self.score(run)) for run in each}
                for each in experiment.counted.values()
                if each[0].score_range
            )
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
        return {
            key: [setting_text(each, key) for each in settings] for key in differing_keys(settings)
        }

    def _mean_score(self, experiment: Experiment) -> float:
        if experiment.aggregates:
            return float(experiment.aggregates["Normalised mean"].value)
        scores = [np.array(list(map(self.score, runs))) for runs in experiment.counted.values()]
        return float(statistics.mean(scores)) if scores else 0

    def _budget(self, runs: Sequence[ReportedRun]) -> str:
        if not runs:
            return ""
        stop = {key: runs[0].settings.get(f"stop.{key}") for key in (STEPS, SECONDS)}
        reasons = {run.stop_reason for run in runs}
        # Under a time limit, or the competition's rules, training faster is part of the result.
        is_timed = stop[SECONDS] and (SECONDS in reasons or self._key == _GRADE)
        if is_timed and reasons <= {STEPS, SECONDS}:
            steps = f"{stop[STEPS]:,} steps or " if stop[STEPS] else ""
            return f"{steps}{stop[SECONDS]:,g} s"
        # RLlib's own algorithms pass the limit by up to one iteration.
        return _step_range([min(self.scored_steps(run), stop[STEPS] or np.inf) for run in runs])

    def _improvement(self, *pair: Experiment) -> Improvement | None:
        if not (games := sorted(pair[0].counted.keys() & pair[1].counted.keys())):
            return None

        def result(scores: Any, compared_at: str) -> Improvement:
            samples = map(statistics.by_game, scores)
            probability = statistics.estimate(statistics.probability_of_improvement, *samples)
            return Improvement(pair[0].title, pair[1].title, len(games), probability, compared_at)

        runs = [[each.counted[game] for game in games] for each in pair]
        budgets = {self._budget([run]) for each in runs for seeds in each for run in seeds}
        same_time_limit = pair[0].budget == pair[1].budget and pair[0].budget.endswith(" s")
        if len(budgets) == 1 or same_time_limit:
            final = [[{r.folder: self.score(r) for r in seeds} for seeds in each] for each in runs]
            return result(final, budgets.pop() if len(budgets) == 1 else pair[0].budget)

        # Otherwise the learning curves are read at the last step that all runs of a game reached.
        for key in [TRAINING] if self._key == TRAINING else [EVALUATION, TRAINING]:
            steps = [_last_common_step([*a, *b], key) for a, b in zip(*runs, strict=True)]
            if all(step is not None for step in steps):
                scores = [
                    [
                        {run.folder: np.interp(step or 0, *run.curve(key)) for run in seeds}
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
