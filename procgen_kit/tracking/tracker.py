"""Starting the MLflow and W&B mirrors, and sending them the status of each run."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import re
import signal
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from procgen_kit.checkpoints.search import valid_checkpoints
from procgen_kit.credentials import redact
from procgen_kit.errors import InputError
from procgen_kit.experiment.stop import INTERRUPTED
from procgen_kit.experiment.variants import flattened
from procgen_kit.layout import POLICY
from procgen_kit.plugins import workspace
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.planning import Run
from procgen_kit.subprocesses import module_command

WANDB_VARIABLE = "PROCGEN_KIT_WANDB"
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


def wandb_project(given: str | None = None) -> str | None:
    """Return the W&B project that was asked for, if any, once it is known to be usable."""
    if not (project := given or os.environ.get(WANDB_VARIABLE)):
        return None
    if not re.fullmatch(r"([^/\\#?%:]+/)?[^/\\#?%:]{1,128}", project):
        raise InputError(
            f"W&B: {redact(project)!r:.60} should be PROJECT or ENTITY/PROJECT, without \\#?%:."
        )
    if not any(importlib.metadata.distributions(name="wandb")):
        raise InputError("W&B needs the wandb extra: pip install 'procgen-kit[wandb]'.")
    return project


class Tracker:
    """Tracks runs in MLflow and W&B, through a mirror process for each and each results folder."""

    def __init__(
        self,
        runs: Sequence[Run],
        warn: Callable[[str], None],
        mlflow: bool = True,
        wandb: str | None = None,
    ) -> None:
        """`wandb` names a project."""
        self._warn = warn
        self._services = {"MLflow": ["procgen_kit.tracking.mlflow_mirror"]} if mlflow else {}
        if wandb:
            self._services["W&B"] = ["procgen_kit.tracking.wandb_mirror", wandb]
        self._runs: dict[Path, Run] = {}
        self._mirrors: dict[tuple[str, Path], subprocess.Popen[str]] = {}
        self._statuses: dict[Path, str] = {}
        self.add(runs)

    def add(self, runs: Sequence[Run]) -> None:
        """Track these runs too."""
        if runs and "MLflow" in self._services:
            check_tracking_uri()
        for run in runs if self._services else ():
            self._runs[run.folder] = run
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
            valid = valid_checkpoints(folder, lambda _: None, POLICY)
            message["checkpoint"] = next((str(each.folder) for each in valid), None)
        self._statuses[folder], root = status, folder.parents[1]
        for service, (module, *arguments) in self._services.items():
            if (service, root) not in self._mirrors:
                # In a session of its own, so that it can mark the runs after a kill of our group.
                self._mirrors[service, root] = subprocess.Popen(
                    [*module_command(module), str(root), *arguments],
                    stdin=subprocess.PIPE,
                    text=True,
                    start_new_session=True,
                )
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps(message), file=self._mirrors[service, root].stdin, flush=True)

    def close(self, is_in_a_hurry: bool) -> None:
        """Wait for the mirrors to send the rest, and end those that take too long."""
        for mirror in self._mirrors.values():
            stream, mirror.stdin = mirror.stdin, None
            with contextlib.suppress(BrokenPipeError):
                if stream:
                    stream.close()
        for (service, _), mirror in self._mirrors.items():
            try:
                mirror.wait(_SECONDS_AFTER_A_SIGNAL if is_in_a_hurry else _SECONDS_TO_CATCH_UP)
            except subprocess.TimeoutExpired:
                self._warn(f"{service} is behind. To send the rest, train again with --resume.")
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
        "group": _group(run, record["requested"]),
        "parameters": flattened(run.trial.with_config(seed=record["seed"]).to_dict(), "."),
        "tags": {key: value for key, value in tags.items() if value},
        "workspace": str(workspace.root()),
    }


def _group(run: Run, requested: dict[str, Any]) -> str:
    """Return a name that is shared by exactly the runs that differ only in their seed."""
    settings = flattened({key: requested[key] for key in ("env", "run", "config")}, ".")
    digest = hashlib.sha256(json.dumps(settings | {"config.seed": None}, sort_keys=True).encode())
    label = re.sub(r"(^|,)(seed|sample)=\d+", "", run.trial.label).lstrip(",")
    return f"{run.trial.name} {label}".strip()[:110] + f" ({digest.hexdigest()[:6]})"
