"""Starting the MLflow mirror, and sending it the status of each run."""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from procgen_kit.checkpoints.checkpoint import POLICY
from procgen_kit.checkpoints.search import sound_checkpoints
from procgen_kit.credentials import redact
from procgen_kit.errors import InputError
from procgen_kit.experiment.stop import INTERRUPTED
from procgen_kit.experiment.variants import flattened
from procgen_kit.plugins import workspace
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.planning import Run
from procgen_kit.subprocesses import module_command

_SECONDS_TO_CATCH_UP, _SECONDS_AFTER_A_SIGNAL = 300, 20


def check_tracking_uri() -> None:
    """Refuse an `MLFLOW_TRACKING_URI` that names a folder, as MLflow itself would."""
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    is_folder = uri.startswith("file:") or (":" not in uri and uri not in ("", "databricks"))
    if is_folder and os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() not in ("true", "1"):
        raise InputError(
            f"MLFLOW_TRACKING_URI: MLflow no longer tracks into a folder such as {redact(uri)}."
            " Name a server or a database (sqlite:///mlflow.db), or unset it to track beside the"
            " results."
        )


class Tracker:
    """Tracks runs in MLflow, through one mirror process for each folder of results."""

    def __init__(self, runs: list[Run], warn: Callable[[str], None]) -> None:
        if runs:
            check_tracking_uri()
        self._runs, self._warn = {run.folder: run for run in runs}, warn
        self._mirrors: dict[Path, subprocess.Popen[str]] = {}
        self._statuses: dict[Path, str] = {}
        for run in runs:
            if run.is_finished:  # In case the server was down when it finished.
                self.note(run.folder, "FINISHED")

    def note_result(self, folder: Path, result: dict[str, Any]) -> None:
        ending = "KILLED" if result["stop_reason"] == INTERRUPTED else "FINISHED"
        self.note(folder, ending if result["done"] else "RUNNING")

    def note(self, folder: Path, status: str) -> None:
        if folder not in self._runs or self._statuses.get(folder) == status:
            return
        message: dict[str, Any] = {"folder": str(folder), "status": status}
        if folder not in self._statuses:
            message |= _description(self._runs[folder])
        if status != "RUNNING" and folder.is_dir():
            valid = sound_checkpoints(folder, lambda _: None, POLICY)
            message["checkpoint"] = next((str(each.folder) for each in valid), None)
        self._statuses[folder], root = status, folder.parents[1]
        if root not in self._mirrors:
            command = [*module_command("procgen_kit.tracking.mlflow_mirror"), str(root)]
            # In a session of its own, so that it can mark the runs after a kill of our group.
            self._mirrors[root] = subprocess.Popen(
                command, stdin=subprocess.PIPE, text=True, start_new_session=True
            )
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(message), file=self._mirrors[root].stdin, flush=True)

    def close(self, is_in_a_hurry: bool) -> None:
        for mirror in self._mirrors.values():
            try:
                mirror.communicate(
                    timeout=_SECONDS_AFTER_A_SIGNAL if is_in_a_hurry else _SECONDS_TO_CATCH_UP
                )
            except subprocess.TimeoutExpired:
                self._warn("MLflow is behind. To send the rest, train again with --resume.")
            finally:
                if mirror.poll() is None:
                    os.killpg(mirror.pid, signal.SIGKILL)
                    mirror.wait()


def _description(run: Run) -> dict[str, Any]:
    record = RunFolder.open(run.folder).record
    launch = record["launches"][-1]
    tags = {
        "folder": str(run.folder),
        "mlflow.source.name": launch["command"],
        "mlflow.source.git.commit": launch["commit"],
    }
    return {
        "identity": hashlib.sha256(f"{record['created']} {record['seed']}".encode()).hexdigest(),
        "experiment": run.trial.name,
        "name": run.folder.name,
        "parameters": flattened(run.trial.with_config(seed=record["seed"]).to_dict(), "."),
        "tags": {key: value for key, value in tags.items() if value},
        "workspace": str(workspace.root()),
    }
