"""`procgen-kit train` for an experiment that has a `search`."""

import contextlib
import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from procgen_kit.checkpoints.files import replace_text
from procgen_kit.cli import output
from procgen_kit.cli.launch import Launch
from procgen_kit.errors import InputError
from procgen_kit.experiment.scheduler import Asha
from procgen_kit.experiment.search_space import NO_RANGE, dotted, parse_search
from procgen_kit.experiment.trial import Trial
from procgen_kit.experiment.variants import labelled
from procgen_kit.experiment.yaml_text import dump_yaml
from procgen_kit.loading.trials import LOCATION_KEYS, LoadedTrial, resolve_document
from procgen_kit.runs.folder import runs_in
from procgen_kit.runs.planning import Run
from procgen_kit.runs.result_files import writing_to
from procgen_kit.runs.study import Objective, Study, StudyTrial

BEST = "best.yaml"


class SearchLoop:
    """Suggests trials, trains their runs and scores them, until there are `num_samples`."""

    def __init__(self, requested: Sequence[Trial], launch: Launch) -> None:
        """`requested` are the experiment's trials, with random draws in place of suggestions."""
        first = next(trial for trial in requested if trial.experiment.search)
        options = parse_search(first.experiment.search)
        if not (options and isinstance(first, LoadedTrial) and first.space):
            raise InputError("search: is only for `procgen-kit train`.")
        if not first.space.ranges:
            raise InputError(NO_RANGE)
        if any(trial.name != first.name for trial in requested):
            raise InputError("search: should be in a file of its own, with no other experiment.")
        if not importlib.util.find_spec("optuna"):
            raise InputError("search: needs the optuna extra: pip install 'procgen-kit[optuna]'.")
        self._first, self._space, self._options, self._launch = first, first.space, options, launch
        self._objective = Objective(options.metric, requested)
        launch.prepare(requested)
        self._parent = parent = launch.destination.folder(first)
        study = Study.newest(parent, self._space, launch.last) if self._resumes else None
        if self._resumes and not study:
            output.notice(f"There is no search to resume in {parent}, so this one starts afresh.")
        self._study = study or Study.create(parent, self._space, launch.last)
        self._runs: dict[int, dict[Path, Trial]] = {}

    @property
    def has_failures(self) -> bool:
        return any(trial.state == "failed" for trial in self._study.trials)

    @property
    def _resumes(self) -> bool:
        return self._launch.destination.resume

    def run(self) -> None:
        from procgen_kit.rllib.optuna_search import suggest

        trials, seed = self._study.trials, self._first.experiment.search_seed
        for trial in trials:
            if trial.state == "failed":  # As in a sweep, a resume tries it again.
                trial.state = "running"
        while not self._launch.signals.received:
            if not any(trial.state == "running" for trial in trials):
                left = self._space.num_samples - len(trials)
                if (count := min(left, self._options.max_concurrent_trials)) <= 0:
                    return
                trials += suggest(self._space, self._options, seed, trials, count)
            self._study.save()
            self._train({n: trial for n, trial in enumerate(trials) if trial.state == "running"})
            self._study.save()

    def conclude(self) -> None:
        """Rank the trials, and print and write the best settings."""
        sign, space = (-1 if self._options.mode == "max" else 1), self._space
        ranked = sorted(
            enumerate(self._study.trials),
            key=lambda t: (t[1].state != "complete", t[1].score is None, sign * (t[1].score or 0)),
        )
        rows = [[n, self._label(t), t.score, len(t.runs), t.state] for n, t in ranked]
        output.table(["Trial", "Settings", self._objective.title, "Runs", "State"], rows)
        if self._launch.signals.received:
            output.console.print("Interrupted. To continue, run the same command with --resume.")
            return
        if not ranked or (best := ranked[0][1]).state != "complete":
            output.console.print("No trial is complete, so there are no best settings.")
            return
        values, file = space.values(best.params), self._study.folder / BEST
        experiment = {k: v for k, v in space.at(values).items() if k not in LOCATION_KEYS}
        with writing_to(file.parent):
            replace_text(file, dump_yaml({f"{self._first.name}-best": experiment}))
        output.console.print(f"Best settings, with {self._objective.title} {best.score:.3f}:")
        for path, value in zip(space.ranges, values, strict=True):
            output.console.print(f"  {labelled((dotted(path),), value)}")
        output.console.print(f"Experiment file: {file}")

    def _label(self, trial: StudyTrial) -> str:
        return ",".join(map(labelled, self._space.ranges, self._space.values(trial.params)))

    def _requested(self, number: int) -> list[Trial]:
        """Return the ordinary trials, one for each grid point and seed, that make up a trial."""
        trial = self._study.trials[number]
        experiment = self._space.at(self._space.values(trial.params))
        label = f"{self._label(trial)},search={self._study.id},sample={number}"
        return [
            replace(each, label=f"{each.label},{label}".lstrip(","))
            for each in resolve_document({self._first.name: experiment}, [], [])
        ]

    def _train(self, trials: dict[int, StudyTrial]) -> None:
        with contextlib.ExitStack() as locks:
            planned = {number: self._plan(number, locks) for number in trials}
            runs = [run for each in planned.values() for run in each]
            self._study.save()
            errors = self._launch.train(runs, self._asha())
        for number, trial in trials.items():
            for run in planned[number]:
                if run.folder in errors:
                    output.error(f"{run.title} failed: {errors[run.folder]}")
            if planned[number] and not any(run.folder in errors for run in planned[number]):
                trial.conclude(self._runs[number], self._objective)
            if trial.state == "running" and not self._launch.signals.received:
                trial.state = "failed"
            elif trial.state == "failed":
                output.error(
                    f"trial {number} has a run that never reported {self._options.metric}."
                )

    def _plan(self, number: int, locks: contextlib.ExitStack) -> list[Run]:
        try:
            requested = self._requested(number)
            fitted = self._launch.prepare(requested)
        except InputError as error:  # Each value is valid, but not beside the others.
            output.error(f"trial {number} cannot be trained: {error}")
            return []
        labels = {trial.label for trial in requested}
        earlier = runs_in(self._parent, output.notice) if self._resumes else []
        has_begun = any(run.record["label"] in labels for run in earlier)
        runs = self._launch.plan(requested, fitted, locks, resume=has_begun)
        self._study.trials[number].runs = [run.folder.name for run in runs]
        self._runs[number] = {run.folder: run.trial for run in runs}
        return runs

    def _asha(self) -> object:
        if not isinstance(options := self._first.scheduler, Asha):
            return None
        from procgen_kit.rllib.schedulers import SearchASHA

        for number, trial in enumerate(self._study.trials):
            if trial.runs and number not in self._runs:
                folders = (self._parent / name for name in trial.runs)
                self._runs[number] = dict(zip(folders, self._requested(number), strict=True))
        trials = [runs for _, runs in sorted(self._runs.items())]
        return SearchASHA(options, self._first.stop[options.time_attr], trials, self._objective)
