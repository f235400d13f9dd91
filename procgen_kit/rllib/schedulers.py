"""Tune's ASHA and population-based training, for trials that keep their own folders."""

import functools
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining, TrialScheduler

from procgen_kit.errors import InputError
from procgen_kit.experiment.scheduler import Asha, Population
from procgen_kit.experiment.stop import BY_SCHEDULER
from procgen_kit.experiment.trial import Trial, resolve_trial
from procgen_kit.experiment.variants import flattened
from procgen_kit.runs.exploit import copy_donor_checkpoint
from procgen_kit.runs.planning import Run
from procgen_kit.runs.result_files import read_results
from procgen_kit.runs.study import Objective


def scheduler_for(runs: Sequence[Run], tell: Callable[[str], None]) -> Any:
    """`runs` share a scheduler or have none, and may include finished ones."""
    options = runs[0].trial.scheduler
    if isinstance(options, Asha):
        return RunASHA(options, runs)
    return RunPBT(options, runs, tell) if isinstance(options, Population) else None


class _GentleASHA(ASHAScheduler):
    """ASHA that asks a losing trial to stop, where Tune would kill it before it has saved."""

    def __init__(self, options: Asha, limit: float) -> None:
        super().__init__(
            time_attr=options.time_attr,
            metric=options.metric,
            mode=options.mode,
            max_t=limit,
            grace_period=options.grace_period or limit / options.reduction_factor**2,
            reduction_factor=options.reduction_factor,
        )

    def _loses(self, folder: str, result: dict[str, Any]) -> bool:
        """Take a run's flattened result, and return whether the run should stop."""
        raise NotImplementedError

    def _add(self, name: str) -> None:
        super().on_trial_add(None, SimpleNamespace(trial_id=name))

    def _is_below_cutoff(self, name: str, result: dict[str, Any]) -> bool:
        verdict = super().on_trial_result(None, SimpleNamespace(trial_id=name), result)
        return bool(verdict == TrialScheduler.STOP)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> Any:
        if self._loses(trial.config["folder"], result):
            trial.temporary_state.ray_actor.stop_by_scheduler.remote()
        return TrialScheduler.CONTINUE

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        """All were added at the start, under names of our own."""

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: Any) -> None:
        """No trial is left to be judged against its last result."""


class RunASHA(_GentleASHA):
    """ASHA for a sweep, in which each run is a trial."""

    def __init__(self, options: Asha, runs: Sequence[Run]) -> None:
        super().__init__(options, max(run.trial.stop[options.time_attr] for run in runs))
        for run in runs:  # A resumed sweep still knows how the earlier trials did.
            self._add(str(run.folder))
            reached = run.resumes.description.result["training_iteration"] if run.resumes else 0
            for result in read_results(run.folder):
                if run.is_finished or result["training_iteration"] <= reached:
                    self._loses(str(run.folder), flattened(result, "/"))

    def _loses(self, folder: str, result: dict[str, Any]) -> bool:
        has_score = result.get(self._metric) is not None  # Not until an episode has ended.
        return has_score and self._is_below_cutoff(folder, result)


class SearchASHA(_GentleASHA):
    """ASHA for a search. It judges a trial by the mean of its runs, as far as all have come."""

    def __init__(
        self,
        options: Asha,
        limit: float,
        trials: Sequence[Mapping[Path, Trial]],
        objective: Objective,
    ) -> None:
        """`trials` are the runs of each trial so far, whose stored results are replayed."""
        super().__init__(options, limit)
        self._objective = objective
        self._runs = {str(folder): trial for runs in trials for folder, trial in runs.items()}
        self._siblings = {str(folder): list(map(str, runs)) for runs in trials for folder in runs}
        self._curves: dict[str, list[tuple[float, float]]] = {folder: [] for folder in self._runs}
        self._losers: set[str] = set()
        stopped = set()
        for runs in filter(None, trials):
            self._add(name := str(next(iter(runs))))
            for folder in runs:
                for result in read_results(folder):
                    self._loses(str(folder), flattened(result, "/"))
                    if result["stop_reason"] == BY_SCHEDULER:
                        stopped.add(name)
        self._losers = stopped  # The replay's order may differ, so its verdicts do not count.

    def _loses(self, folder: str, result: dict[str, Any]) -> bool:
        siblings = self._siblings[folder]
        if (score := self._objective.score(self._runs[folder], result)) is not None:
            self._curves[folder].append((result[self._time_attr], score))
            if all(curves := [self._curves[each] for each in siblings]):
                reached = min(curve[-1][0] for curve in curves)
                scores = (next(s for time, s in curve if time >= reached) for curve in curves)
                mean = {self._time_attr: reached, self._metric: statistics.fmean(scores)}
                if self._is_below_cutoff(siblings[0], mean):
                    self._losers.add(siblings[0])
        return siblings[0] in self._losers


class RunPBT(PopulationBasedTraining):
    """PBT in which a trial that exploits another keeps its own run directory, budget and clock."""

    def __init__(
        self, options: Population, runs: Sequence[Run], tell: Callable[[str], None]
    ) -> None:
        self._ranges, self._tell = options.ranges(), tell
        self._labels = {str(run.folder): run.trial.label for run in runs}
        generator = random.Random()
        mutations = {
            key: each.values if each.kind == "choice" else functools.partial(each.draw, generator)
            for key, each in self._ranges.items()
        }
        super().__init__(
            **options.model_dump(exclude={"type", "hyperparam_mutations"}),
            hyperparam_mutations={"experiment": {"config": mutations}},
            log_config=False,
        )

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> Any:
        if result.get(self._metric) is None:
            return TrialScheduler.CONTINUE
        return super().on_trial_result(tune_controller, trial, result)

    def _exploit(self, tune_controller: Any, trial: Any, trial_to_clone: Any) -> None:
        """Undo Tune's copying of the donor's times, which assumes that the counters move too."""
        state = self._trial_state[trial]
        own_times = state.last_perturbation_time, state.last_train_time
        super()._exploit(tune_controller, trial, trial_to_clone)
        state.last_perturbation_time, state.last_train_time = own_times

    def _get_new_config(self, trial: Any, trial_to_clone: Any) -> tuple[Any, Any]:
        explored, operations = super()._get_new_config(trial, trial_to_clone)
        values = {key: explored["experiment"]["config"][key] for key in self._ranges}
        for key, each in self._ranges.items():
            if each.kind != "choice":
                values[key] = each.nearest(values[key])
        own = resolve_trial(trial.config["name"], trial.config["experiment"])
        try:
            recipient = own.with_values(values)
        except InputError:  # Each value is valid, but not beside the others.
            values = {key: trial_to_clone.config["experiment"]["config"][key] for key in values}
            recipient = own.with_values(values)

        folder, donor = trial.config["folder"], trial_to_clone.config["folder"]
        iteration = ray.get(trial.temporary_state.ray_actor.checkpoint_now.remote())
        copy_donor_checkpoint(Path(donor), Path(folder))
        changes = ", ".join(f"{key}={value}" for key, value in values.items())
        self._tell(f"{self._labels[folder]} goes on from {self._labels[donor]}, with {changes}")
        return trial.config | {
            "experiment": recipient.to_dict(),
            "exploits_at": iteration,
        }, operations
