"""Whether a sweep gives its scheduler something to work with."""

from collections.abc import Sequence

from procgen_kit.errors import InputError, located
from procgen_kit.experiment.scheduler import Asha, Population
from procgen_kit.experiment.search_space import Search, parse_search
from procgen_kit.experiment.trial import Trial
from procgen_kit.experiment.variants import flattened


def check_sweep(trials: Sequence[Trial]) -> None:
    """`trials` are those of one experiment."""
    first, scheduler = trials[0], trials[0].scheduler
    if any(trial.scheduler != scheduler for trial in trials):
        raise InputError("scheduler: should be the same for all trials of an experiment.")
    if any(trial.experiment.search != first.experiment.search for trial in trials):
        raise InputError("search: should be the same for all trials of an experiment.")
    if search := parse_search(first.experiment.search):
        _check_search(first, search)
    if scheduler is None:
        return
    if scheduler.metric.startswith("evaluation/") and not first.config.evaluation_interval:
        raise InputError("scheduler.metric: is never reported without config.evaluation_interval.")
    if not search and len({trial.game for trial in trials}) > 1:
        raise InputError("scheduler: cannot compare returns across games. Sweep one at a time.")
    limit = first.stop.get(scheduler.time_attr)
    if isinstance(scheduler, Asha):
        if limit is None:
            raise InputError(f"scheduler: asha needs stop.{scheduler.time_attr}.")
        key, period = "grace_period", scheduler.grace_period or 0
    else:
        assert isinstance(scheduler, Population)
        _check_population(trials, scheduler)
        key, period = "perturbation_interval", scheduler.perturbation_interval
    if limit is not None and period >= limit:
        raise InputError(
            f"scheduler.{key}: should be below stop.{scheduler.time_attr} ({limit:,})."
        )


def _check_search(trial: Trial, search: Search) -> None:
    if search.metric.startswith("evaluation/") and not trial.config.evaluation_interval:
        raise InputError("search.metric: is never reported without config.evaluation_interval.")
    if isinstance(scheduler := trial.scheduler, Population):
        raise InputError("search: goes with asha, but not with pbt, which searches by itself.")
    if scheduler and (scheduler.metric, scheduler.mode) != (search.metric, search.mode):
        raise InputError("scheduler: should have the same metric and mode as search.")


def _check_population(trials: Sequence[Trial], scheduler: Population) -> None:
    first, ranges = trials[0], scheduler.ranges()
    if not first.config.supports_pbt:
        raise InputError(
            "scheduler: pbt needs one of the kit's algorithms. RLlib's own restore their old"
            " settings with their weights."
        )
    for key, values in ranges.items():
        starts = (trial.to_dict()["config"].get(key, 0) for trial in trials)
        if values.kind != "choice" and any(type(start) not in (int, float) for start in starts):
            raise InputError(f"config.{key}: should be a number, since pbt nudges it.")
        for value in values.extremes:
            with located(f"scheduler.hyperparam_mutations.{key}"):
                first.with_values({key: value})

    def fixed(trial: Trial) -> dict[str, object]:
        config = {k: v for k, v in trial.to_dict()["config"].items() if k not in ("seed", *ranges)}
        return flattened(config, ".") | {"run": trial.experiment.run, "env": trial.experiment.env}

    for trial in trials[1:]:
        for key in (key for key, value in fixed(trial).items() if fixed(first).get(key) != value):
            raise InputError(
                f"scheduler: the trials differ in {key}. Those of a population may differ only in"
                " their seed and their hyperparam_mutations, since they take each other's weights."
            )
