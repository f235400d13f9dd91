"""The process that copies run folders into MLflow. `tracker.py` starts it and writes to its input.

Training only ever writes to its folder, so a slow or dead server cannot hold it up, and whatever
was missed is copied later. The process outlives a killed command just long enough to say so.
"""

import json
import logging
import os
import queue
import re
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from procgen_kit.evaluation.clips import CLIP, film_clips
from procgen_kit.experiment.variants import flattened
from procgen_kit.runs.result_files import RESULTS, parse_results

DATABASE, ARTIFACTS = "mlflow.db", ".mlflow-artifacts"
IDENTITY = "procgen_kit.run"
_SECONDS_BETWEEN_ROUNDS = 5
_NOT_METRICS = ("pid", "timestamp", "iterations_since_restore", "time_since_restore")
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # The next round tries again.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
}


@dataclass
class Mirrored:
    folder: str
    identity: str
    experiment: str
    name: str
    parameters: dict[str, Any]
    tags: dict[str, str]
    workspace: str
    status: str = "RUNNING"
    checkpoint: str | None = None
    run_id: str | None = None
    iteration: int = 0
    """The last one that MLflow has."""
    seen: tuple[int, int] = (0, 0)
    """The inode of result.json, and how many of its bytes have been copied."""
    was_filmed: bool = False


def _name(key: str) -> str:
    """MLflow takes few characters in a name, and no name that looks like an odd path."""
    parts = (re.sub(r"^\.*$|^\.\.|[^\w. -]", "_", part) for part in key[:240].split("/"))
    return "/".join(parts)


class Mirror:
    def __init__(self, root: Path) -> None:
        for name, value in _SETTINGS.items():
            os.environ.setdefault(name, value)
        import mlflow

        logging.disable(logging.WARNING)
        self._mlflow, self._root = mlflow, root
        self._uri = os.environ.get("MLFLOW_TRACKING_URI")
        self._client: Any = None
        if not self._uri:
            os.chdir(root)  # MLflow and SQLAlchemy disagree on how to quote a path in a URI.

    def copy(self, run: Mirrored) -> None:
        self._client = self._client or self._connect()
        if run.run_id is None:
            self._open(run)
        self._copy_results(run)
        if run.status == "RUNNING":
            return
        for file in ("policy.safetensors", "checkpoint.json") if run.checkpoint else ():
            self._client.log_artifact(run.run_id, f"{run.checkpoint}/{file}", "policy")
        for file in (CLIP, "error.txt"):
            if (path := Path(run.folder, file)).exists():
                self._client.log_artifact(run.run_id, str(path))
        self._client.set_terminated(run.run_id, run.status)

    def _connect(self) -> Any:
        if not self._uri and not os.path.exists(DATABASE):
            # Made aside, since a database whose set-up was cut short never opens again.
            with tempfile.TemporaryDirectory(dir=".", prefix=".mlflow-") as draft:
                uri = f"sqlite:///{Path(draft).name}/{DATABASE}"
                from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

                SqlAlchemyStore(uri, (self._root / ARTIFACTS).as_uri()).engine.dispose()
                if not os.path.exists(DATABASE):
                    os.rename(Path(draft, DATABASE), DATABASE)
        return self._mlflow.MlflowClient(self._uri or f"sqlite:///{DATABASE}")

    def _open(self, run: Mirrored) -> None:
        client, entities = self._client, self._mlflow.entities
        if experiment := client.get_experiment_by_name(run.experiment):
            number = experiment.experiment_id
            if experiment.lifecycle_stage == "deleted":  # Its name stays taken.
                client.restore_experiment(number)
        else:
            place = None if self._uri else (self._root / ARTIFACTS).as_uri()
            number = client.create_experiment(run.experiment, place)
        found = client.search_runs([number], f"tags.`{IDENTITY}` = '{run.identity}'")
        tags = {IDENTITY: run.identity}
        known = found[0] if found else client.create_run(number, tags=tags, run_name=run.name)

        # A parameter can never be changed, so a raised `stop` and the like become tags.
        given, before = {_name(k): str(v)[:6000] for k, v in run.parameters.items()}, known.data
        now = {f"now.{k}": v for k, v in given.items() if before.params.get(k, v) != v}
        client.log_batch(
            known.info.run_id,
            params=[entities.Param(k, v) for k, v in given.items() if k not in before.params],
            tags=[entities.RunTag(k, v[:5000]) for k, v in (run.tags | now).items()],
        )
        client.update_run(known.info.run_id, "RUNNING")
        run.iteration = int(before.metrics.get("training_iteration", 0))
        run.run_id = known.info.run_id

    def _copy_results(self, run: Mirrored) -> None:
        file = Path(run.folder, RESULTS)
        if not file.exists():
            return
        with file.open("rb") as stream:
            inode = os.fstat(stream.fileno()).st_ino  # A resumed trial writes a new file.
            stream.seek(offset := run.seen[1] if inode == run.seen[0] else 0)
            lines = [line for line in stream if line.endswith(b"\n")]
        results = [r for r in parse_results(lines) if r["training_iteration"] > run.iteration]
        for start in range(0, len(results), 10):
            chunk = results[start : start + 10]
            metrics = [
                self._mlflow.entities.Metric(
                    _name(key), value, 1000 * result.get("timestamp", 0), result["timesteps_total"]
                )
                for result in chunk
                for key, value in flattened(result, "/").items()
                if type(value) in (int, float) and key not in _NOT_METRICS
            ]
            self._client.log_batch(run.run_id, metrics)
            run.iteration = chunk[-1]["training_iteration"]
        run.seen = inode, offset + sum(map(len, lines))


def _film(runs: list[Mirrored], launch_folder: Path) -> None:
    due = [run for run in runs if run.status == "FINISHED" and not run.was_filmed]
    for run in due:
        run.was_filmed = True
    jobs = [(Path(run.checkpoint), Path(run.folder, CLIP)) for run in due if run.checkpoint]
    if jobs := [(checkpoint, clip) for checkpoint, clip in jobs if not clip.exists()]:
        film_clips(Path(due[0].workspace), jobs, launch_folder)


def main(root: Path) -> None:
    messages: queue.Queue[dict[str, Any] | None] = queue.Queue()

    def listen() -> None:
        for line in sys.stdin:
            if line.endswith("\n"):
                messages.put(json.loads(line))
        messages.put(None)

    threading.Thread(target=listen, daemon=True).start()
    launch_folder, mirror = Path.cwd(), Mirror(root)
    runs: dict[str, Mirrored] = {}
    is_last, warned_at = False, None
    while not is_last:
        is_last = _take_messages(messages, runs)
        for run in runs.values():
            if is_last and run.status == "RUNNING":
                run.status = "KILLED"
        _film(list(runs.values()), launch_folder)
        for run in list(runs.values()):
            try:
                mirror.copy(run)
            except Exception as error:
                if warned_at != is_last:
                    _warn(error, is_last)
                warned_at = is_last
                if "API request to" in str(error):  # No answer, so the others would wait in vain.
                    break
            else:
                if run.status != "RUNNING":
                    del runs[run.folder]


def _warn(error: Exception, is_last: bool) -> None:
    advice = "To send the rest, train again with --resume." if is_last else "Training goes on."
    cause = " ".join(str(error).split())[:300]
    print(f"Note: MLflow cannot be written to ({cause}). {advice}", file=sys.stderr)


def _take_messages(
    messages: "queue.Queue[dict[str, Any] | None]", runs: dict[str, Mirrored]
) -> bool:
    """Waits for one round. True once the command has ended."""
    try:
        message = messages.get(timeout=_SECONDS_BETWEEN_ROUNDS)
        while message is not None:
            if message["folder"] in runs:
                vars(runs[message["folder"]]).update(message)
            else:
                runs[message["folder"]] = Mirrored(**message)
            message = messages.get(timeout=0.2)
    except queue.Empty:
        return False
    return True


if __name__ == "__main__":
    main(Path(sys.argv[1]))
