"""The run folder, format 1: `<local dir>/<experiment name>/<trial>/`."""

import fcntl
import json
import os
import re
import secrets
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from procgen_kit.checkpoints.files import replace_text
from procgen_kit.errors import InputError
from procgen_kit.evaluation.clips import CLIP
from procgen_kit.experiment.trial import Trial
from procgen_kit.experiment.yaml_text import dump_yaml
from procgen_kit.runs.storage import is_uri

FORMAT_VERSION = 1
RECORD, EXPERIMENT, ERROR = "run.json", "experiment.yaml", "error.txt"


@dataclass(frozen=True)
class Destination:
    """Where results go, as the command line has it. It overrides the experiment's own keys."""

    local_dir: str | None = None
    upload_dir: str | None = None
    resume: bool = False
    mlflow: bool = True

    def folder(self, trial: Trial) -> Path:
        root = self.local_dir or trial.experiment.local_dir
        if not root or is_uri(root):
            root = "~/ray_results"
        return Path(os.path.abspath(os.path.expanduser(root)), trial.name)

    def storage(self, trial: Trial) -> str | None:
        root = self.local_dir or trial.experiment.local_dir or ""
        upload = self.upload_dir or trial.experiment.upload_dir
        if upload and is_uri(root):
            raise InputError("the local dir and the upload dir are both storage URIs. Keep one.")
        if upload and not is_uri(upload):
            upload = Path(upload).expanduser().absolute().as_uri()
        uri = root if is_uri(root) else upload
        if uri and uri.startswith("file://"):
            there = Path(unquote(urlsplit(uri).path), trial.name)
            if there.resolve() == self.folder(trial).resolve():
                return (
                    None  # The results are there already, and a copy onto itself would empty them.
                )
        return uri


@dataclass
class RunFolder:
    path: Path
    record: dict[str, Any]
    """The contents of run.json."""

    @classmethod
    def create(cls, parent: Path, requested: Trial, seed: int) -> "RunFolder":
        """Always a new folder, so that no earlier run is overwritten."""
        now = datetime.now()
        parts = (requested.experiment.run, requested.label, f"{now:%Y-%m-%d_%H-%M-%S}")
        stem = "_".join(re.sub(r"[^\w=,.-]+", "-", p, flags=re.ASCII)[:80] for p in parts if p)
        path = parent / f"{stem}_{secrets.token_hex(2)}"
        try:
            path.mkdir(parents=True)
        except OSError as error:
            raise InputError(
                f"results cannot be written to {parent}: {error.strerror}."
                " Choose another folder with --local-dir."
            ) from None
        record = {
            "format_version": FORMAT_VERSION,
            "created": now.timestamp(),
            "label": requested.label,
            "seed": seed,
            "launches": [],
        }
        return cls(path, record)

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        try:
            record = json.loads((path / RECORD).read_bytes())
            version = record["format_version"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"{path / RECORD} cannot be read: {error}") from None
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has format {version}. Upgrade procgen-kit to read it.")
        return cls(path, record)

    def lock(self) -> None:
        """Claim the folder until this process ends, however it ends."""
        for _ in range(3):  # A report may be asking `is_in_use` just now.
            if self._try_lock(fcntl.LOCK_EX, keep=True):
                return
            time.sleep(0.05)
        raise InputError(f"{self.path} is in use by a run that is still going.")

    def is_in_use(self) -> bool:
        return not self._try_lock(fcntl.LOCK_SH, keep=False)

    def _try_lock(self, kind: int, keep: bool) -> bool:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except OSError as error:  # Some network file systems have no locks.
            os.close(descriptor)
            return not isinstance(error, BlockingIOError)
        if not keep:
            os.close(descriptor)
        return True

    def describe(self, requested: Trial, running: Trial, launch: dict[str, Any]) -> None:
        """`requested` is what the file asks for. `running` has its seed and fits the machine."""
        self.record["requested"] = requested.to_dict()
        self.record["launches"].append(launch)
        replace_text(self.path / EXPERIMENT, dump_yaml({running.name: running.to_dict()}))
        replace_text(self.path / RECORD, json.dumps(self.record, indent=2) + "\n")
        for outdated in (ERROR, CLIP):
            (self.path / outdated).unlink(missing_ok=True)
