"""Keeping an MLflow run equal to its run folder."""

import contextlib
import hashlib
import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag, ViewType
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from procgen_kit.credentials import redact
from procgen_kit.evaluation.clips import CLIP
from procgen_kit.layout import DESCRIPTION, POLICY, RESULTS
from procgen_kit.runs.result_files import parse_results
from procgen_kit.tracking.messages import numbers_in
from procgen_kit.tracking.mlflow_database import ARTIFACTS, open_database

IDENTITY, REPLACES = "procgen_kit.run", "procgen_kit.replaces"
_ERROR = "error.txt"
_CLOCK, _ITERATION = "time_total_s", "training_iteration"
_RESULTS_PER_BATCH = 10


@dataclass
class MirroredRun:
    """A run folder as the tracker describes it, and how much of it MLflow has."""

    folder: str
    identity: str
    experiment: str
    name: str
    parameters: dict[str, Any]
    tags: dict[str, str]
    workspace: str
    group: str = ""
    status: str = "RUNNING"
    checkpoint: str | None = None
    run_id: str | None = None
    is_deleted: bool = False
    offset: int = 0
    """How many bytes of result.json MLflow has."""
    last_line: bytes = b""
    """The line that ends at `offset`."""


def mlflow_name(key: str) -> str:
    """Return `key` if MLflow accepts it as a name, and otherwise a valid name unique to it."""
    name = "/".join(re.sub(r"^\.*$|^\.\.|[^\w. -]", "_", part) for part in key.split("/"))
    if name == key and len(name) <= 240:
        return name
    return f"{name[:230]}-{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:8]}"


class Mirror:
    """Copies run folders to `MLFLOW_TRACKING_URI`, or else to the database in `root`."""

    def __init__(self, root: Path) -> None:
        self._root, self._uri = root, os.environ.get("MLFLOW_TRACKING_URI")
        self._client: Any = None

    def sync(self, run: MirroredRun) -> None:
        """Send whatever MLflow lacks. After an exception it is safe to call again."""
        if run.is_deleted:
            return
        self._client = self._client or MlflowClient(self._uri or open_database(self._root))
        try:
            self._send_results(run)
            if run.status != "RUNNING" and not run.is_deleted:
                self._finish(run)
        except Exception as error:
            run_id, run.run_id = run.run_id, None  # Part of a batch may have arrived.
            is_refused = run_id and getattr(error, "error_code", "") == "INVALID_PARAMETER_VALUE"
            if not is_refused or self._client.get_run(run_id).info.lifecycle_stage != "deleted":
                raise
            _stop_tracking(run)

    def _send_results(self, run: MirroredRun) -> None:
        lines = _lines_from(run, run.offset - len(run.last_line)) if run.run_id else []
        if run.run_id and (not run.last_line or lines[:1] == [run.last_line]):
            lines, sent = lines[bool(run.last_line) :], 0
        else:  # This is the first round, or a resume has cut result.json back to a checkpoint.
            lines, run.offset, run.last_line = _lines_from(run, 0), 0, b""
            sent = self._open(run, parse_results(lines))
            if run.is_deleted:
                return
        results = parse_results(lines)
        unsent = [result for result in results if result[_ITERATION] > sent]
        for start in range(0, len(unsent), _RESULTS_PER_BATCH):
            batch = unsent[start : start + _RESULTS_PER_BATCH]
            self._client.log_batch(run.run_id, [m for result in batch for m in _metrics(result)])
        for line in lines[: len(results)]:
            run.offset, run.last_line = run.offset + len(line), line

    def _open(self, run: MirroredRun, results: Sequence[dict[str, Any]]) -> int:
        """Find or create the MLflow run, and return the last iteration that it has."""
        client, experiments = self._client, list(self._experiments(run.experiment))
        query = f"tags.`{IDENTITY}` = '{run.identity}'"
        ids = [each.experiment_id for each in experiments]
        found = list(client.search_runs(ids, query, ViewType.ALL)) if ids else []
        replaced = {each.data.tags.get(REPLACES) for each in found}
        current = next((each for each in found if each.info.run_id not in replaced), None)
        if current is None:
            number = self._active_experiment(run.experiment, experiments)
            current = client.create_run(number, tags={IDENTITY: run.identity}, run_name=run.name)
        elif current.info.lifecycle_stage == "deleted":
            _stop_tracking(run)
            return 0
        elif not self._agrees(current, results):
            # MLflow cannot remove a metric's values, so a new run takes this one's place.
            tags = current.data.tags | {REPLACES: current.info.run_id}
            current = client.create_run(current.info.experiment_id, current.info.start_time, tags)

        run_id, before = current.info.run_id, current.data
        parameters = {mlflow_name(k): redact(str(v))[:6000] for k, v in run.parameters.items()}
        first = parameters | before.params
        for old in found if not before.metrics else ():
            if old.info.run_id == before.tags.get(REPLACES):
                first = parameters | old.data.params | before.params
                if old.info.lifecycle_stage != "deleted":
                    client.delete_run(old.info.run_id)
        # A parameter can never be changed, so a raised `stop` and the like become tags.
        tags = run.tags | {
            f"now.{key}": value
            for key, value in parameters.items()
            if first[key] != value or f"now.{key}" in before.tags
        }
        client.log_batch(
            run_id,
            params=[Param(key, value) for key, value in first.items() if key not in before.params],
            tags=[RunTag(key, redact(value)[:5000]) for key, value in tags.items()],
        )
        if current.info.status == "FAILED":
            with contextlib.suppress(Exception):  # A server may not allow it.
                artifacts = get_artifact_repository(current.info.artifact_uri, client.tracking_uri)
                artifacts.delete_artifacts(_ERROR)
        client.update_run(run_id, "RUNNING")
        run.run_id = run_id
        return int(before.metrics.get(_ITERATION, 0))

    def _experiments(self, name: str) -> Iterator[Any]:
        """Yield the experiment called `name`, and those that succeeded it after a deletion."""
        for number in itertools.count(1):
            if not (found := self._client.get_experiment_by_name(_numbered(name, number))):
                return
            yield found

    def _active_experiment(self, name: str, experiments: Sequence[Any]) -> Any:
        for experiment in experiments:
            if experiment.lifecycle_stage != "deleted":
                return experiment.experiment_id
        # A deleted experiment keeps its name, and restoring it would restore all of its runs.
        location = None if self._uri else (self._root / ARTIFACTS).as_uri()
        return self._client.create_experiment(_numbered(name, len(experiments) + 1), location)

    def _agrees(self, current: Any, results: Sequence[dict[str, Any]]) -> bool:
        """Return whether the MLflow run holds the first so many `results`, and no others."""
        last = current.data.metrics.get(_ITERATION, 0)
        keys = {key for each in results if each[_ITERATION] <= last for key in numbers_in(each)}
        # No two attempts at an iteration end at the same time.
        times = {(each["timesteps_total"], each.get(_CLOCK)) for each in results}
        history = self._client.get_metric_history(current.info.run_id, _CLOCK)
        return set(map(mlflow_name, keys)) <= current.data.metrics.keys() and all(
            (metric.step, metric.value) in times for metric in history
        )

    def _finish(self, run: MirroredRun) -> None:
        for file in (POLICY, DESCRIPTION) if run.checkpoint else ():
            self._client.log_artifact(run.run_id, f"{run.checkpoint}/{file}", "policy")
        if (clip := Path(run.folder, CLIP)).exists():
            self._client.log_artifact(run.run_id, str(clip))
        if (error := Path(run.folder, _ERROR)).exists():
            self._client.log_text(run.run_id, redact(error.read_text(errors="replace")), _ERROR)
        self._client.set_terminated(run.run_id, run.status)


def _stop_tracking(run: MirroredRun) -> None:
    run.is_deleted = True
    print(f"Note: {run.name} has been deleted in MLflow, so it is not tracked.", file=sys.stderr)


def _numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name} ({number})"


def _lines_from(run: MirroredRun, offset: int) -> list[bytes]:
    """Return the complete lines of result.json from byte `offset` on."""
    file = Path(run.folder, RESULTS)
    if not file.exists() and not run.last_line:
        return []
    with file.open("rb") as stream:
        stream.seek(offset)
        return [line for line in stream if line.endswith(b"\n")]


def _metrics(result: dict[str, Any]) -> list[Metric]:
    numbers, milliseconds = numbers_in(result), int(1000 * result.get("timestamp", 0))
    # A batch may arrive in part. The clock marks a result as begun, and the iteration as complete.
    keys = sorted(numbers, key=lambda key: (key == _ITERATION) - (key == _CLOCK))
    step = result["timesteps_total"]
    return [Metric(mlflow_name(key), numbers[key], milliseconds, step) for key in keys]
