"""A search's trials and their scores, format 1: `<experiment's folder>/search_*/study.json`."""

import json
import secrets
import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from procgen_kit.checkpoints.files import replace_text, try_lock
from procgen_kit.credentials import redact
from procgen_kit.errors import InputError
from procgen_kit.experiment.search_space import SearchSpace
from procgen_kit.experiment.stop import BY_SCHEDULER, INTERRUPTED
from procgen_kit.experiment.trial import Trial
from procgen_kit.experiment.variants import flattened
from procgen_kit.games.facts import normalized
from procgen_kit.loading.trials import LOCATION_KEYS
from procgen_kit.runs.result_files import read_results, writing_to

FORMAT_VERSION = 1
STUDY = "study.json"
_MAY_CHANGE = ("num_samples", *LOCATION_KEYS)


class Objective:
    """Turns a run's result into a score that can be averaged with those of a trial's other runs."""

    def __init__(self, metric: str, trials: Sequence[Trial]) -> None:
        self._metric = metric
        self._normalizes = "episode_reward" in metric and len({t.game for t in trials}) > 1
        self.title = f"normalised {metric}" if self._normalizes else metric
        for trial in trials:
            if self.score(trial, {metric: 0.0}) is None:
                raise InputError(
                    f"search: cannot average returns over games, since {trial.game} has no score"
                    " range. Only Procgen's games in easy or hard mode have one."
                )

    def score(self, trial: Trial, result: Mapping[str, Any]) -> float | None:
        """`result` is flattened, with slashes."""
        value: float | None = result.get(self._metric)
        if value is None or not self._normalizes:
            return value
        return normalized(value, trial.game, trial.config.env_config.get("distribution_mode", ""))


class StudyTrial(BaseModel):
    """One suggestion of the searcher, which is trained once for each grid point and seed."""

    params: dict[str, int | float]
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    score: float | None = None
    runs: list[str] = []
    """The names of its run directories."""

    def conclude(self, runs: Mapping[Path, Trial], objective: Objective) -> None:
        """Score it from its run directories, unless one of the runs has yet to end."""
        scores, reasons = [], set()
        for folder, trial in runs.items():
            results = [flattened(result, "/") for result in read_results(folder)] or [{}]
            reasons.add(results[-1].get("stop_reason"))
            latest = (objective.score(trial, result) for result in reversed(results))
            scores.append(next((score for score in latest if score is not None), None))
        if reasons & {None, INTERRUPTED}:
            return
        if None in scores:
            self.state = "failed"
        else:
            self.score = statistics.fmean(score for score in scores if score is not None)
            self.state = "pruned" if BY_SCHEDULER in reasons else "complete"


class _Record(BaseModel):
    format_version: int = FORMAT_VERSION
    settings: dict[str, Any]
    trials: list[StudyTrial] = []


class Study:
    """The folder of one search, which is locked until `stack` closes."""

    def __init__(self, folder: Path, record: _Record, stack: ExitStack) -> None:
        if not try_lock(folder, stack):
            raise InputError(f"{folder} is in use by a search that is still going.")
        self.folder, self._record, self.trials = folder, record, record.trials
        self.id = folder.name.rpartition("_")[2]

    @classmethod
    def create(cls, parent: Path, space: SearchSpace, stack: ExitStack) -> "Study":
        folder = parent / f"search_{datetime.now():%Y-%m-%d_%H-%M-%S.%f}_{secrets.token_hex(2)}"
        with writing_to(parent):
            folder.mkdir(parents=True)
        return cls(folder, _Record(settings=_settings(space)), stack)

    @classmethod
    def newest(cls, parent: Path, space: SearchSpace, stack: ExitStack) -> "Study | None":
        """Open the newest search in `parent`, and refuse it if the experiment has changed."""
        if not (file := max(parent.glob(f"search_*/{STUDY}"), default=None)):
            return None
        try:
            record = _Record.model_validate_json(file.read_bytes())
        except (OSError, ValidationError):
            raise InputError(f"{file} is damaged. Train without --resume to start anew.") from None
        if record.format_version > FORMAT_VERSION:
            raise InputError(f"{file} has format {record.format_version}. Upgrade procgen-kit.")
        old, new = record.settings, _settings(space)
        if changed := [key for key in sorted(old | new) if old.get(key) != new.get(key)]:
            raise InputError(
                f"cannot resume {file.parent}: the experiment has changed in {', '.join(changed)}."
                " Undo the change, or train without --resume to start a new search."
            )
        return cls(file.parent, record, stack)

    def save(self) -> None:
        with writing_to(self.folder):
            replace_text(self.folder / STUDY, self._record.model_dump_json(indent=2) + "\n")


def _settings(space: SearchSpace) -> dict[str, Any]:
    written = {key: value for key, value in space.written.items() if key not in _MAY_CHANGE}
    return {key: redact(json.dumps(value)) for key, value in flattened(written, ".").items()}
