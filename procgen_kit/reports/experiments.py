"""Grouping runs into experiments, and choosing the runs that count in statistics."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from procgen_kit.reports.metrics import TRAINING
from procgen_kit.reports.runs import COMMIT, ENV_CODE, FINISHED, ReportedRun
from procgen_kit.reports.statistics import Estimate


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


def group_runs(runs: Sequence[ReportedRun]) -> list[Experiment]:
    """Return the experiments that these runs form. Damaged runs belong to none."""
    runs = [run for run in runs if run.game]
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
    keys = differing_keys(settings)
    # An older run lacks every option added since, and naming those would swamp the titles.
    few = [
        k for k in keys if k == COMMIT or len({setting_text(s, k) for s in settings if k in s}) > 1
    ]
    if len({tuple(setting_text(each, key) for key in few) for each in settings}) == len(settings):
        keys = few
    for experiment in namesakes:
        own = experiment.settings
        if parts := [f"{k.rpartition('.')[2]}={setting_text(own, k)}" for k in keys if k in own]:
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


def differing_keys(settings: Sequence[dict[str, Any]]) -> list[str]:
    """Return the keys whose value is not the same in all of `settings`."""
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({setting_text(each, key) for each in settings}) > 1]


def setting_text(settings: dict[str, Any], key: str) -> str:
    """Return a setting as titles and tables show it."""
    value = settings.get(key, "–")
    return value if isinstance(value, str) else json.dumps(value)
