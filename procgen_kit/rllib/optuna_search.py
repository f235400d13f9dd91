"""Suggestions from Tune's `OptunaSearch`."""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from ray.tune.search.optuna import OptunaSearch

from procgen_kit.experiment.ranges import Range
from procgen_kit.experiment.search_space import Search, SearchSpace, dotted
from procgen_kit.runs.study import StudyTrial
from procgen_kit.seeding import derive_seed


def suggest(
    space: SearchSpace, options: Search, seed: int, earlier: Sequence[StudyTrial], count: int
) -> list[StudyTrial]:
    """Return the next `count` trials, given that all of `earlier` have ended.

    The searcher is rebuilt from the scores each time. So nothing is pickled, and a resumed search
    suggests what an uninterrupted one would have.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=options.n_startup_trials,
        seed=derive_seed(seed, "search", len(earlier)) % 2**32,
    )
    # Tune reads a slash in a name as nesting, so the searcher gets numbers for names.
    names = {str(number): dotted(path) for number, path in enumerate(space.ranges)}
    distributions = dict(zip(names, map(_distribution, space.ranges.values()), strict=True))
    searcher = OptunaSearch(distributions, metric="score", mode=options.mode, sampler=sampler)
    for trial in earlier:
        searcher.add_evaluated_point(
            {number: trial.params[name] for number, name in names.items()},
            trial.score,
            error=trial.state == "failed",
            pruned=trial.state == "pruned",
            intermediate_values=[trial.score] if trial.state == "pruned" else None,
        )
    suggested = (searcher.suggest(str(len(earlier) + number)) for number in range(count))
    return [StudyTrial(params={names[key]: v for key, v in each.items()}) for each in suggested]


def _distribution(values: Range) -> Any:
    if values.kind == "choice":
        return CategoricalDistribution(range(len(values.values)))
    kind = IntDistribution if values.kind.endswith("int") else FloatDistribution
    low, high = values.extremes if values.kind.endswith("int") else values.values[:2]
    return kind(low, high, log=values.kind.startswith("log"))
