"""The run folder, format 1: `<local dir>/<experiment name>/<trial>/`."""

import json
import os
import re
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from pydantic import BaseModel, ValidationError

from procgen_kit.checkpoints.files import replace_text, try_lock
from procgen_kit.credentials import redact
from procgen_kit.errors import InputError
from procgen_kit.evaluation.clips import CLIP
from procgen_kit.experiment.trial import Trial
from procgen_kit.experiment.variants import with_value
from procgen_kit.experiment.yaml_text import dump_yaml
from procgen_kit.layout import ERROR, EXPERIMENT, RECORD, RUN_FORMAT_VERSION
from procgen_kit.loading.trials import LOCATION_KEYS, KeyTree, given_keys, key_tree, location
from procgen_kit.runs.remote import escaped, is_uri


@dataclass(frozen=True)
class Destination:
    """Where results go, as the command line has it. It overrides the experiment's own keys."""

    local_dir: str | None = field(default=None, repr=False)
    upload_dir: str | None = field(default=None, repr=False)
    resume: bool = False
    mlflow: bool = True

    def folder(self, trial: Trial) -> Path:
        """Return the local folder that holds the runs of the trial's experiment."""
        root = self.local_dir or trial.experiment.local_dir
        if not root or is_uri(root):
            root = "~/ray_results"
        return Path(os.path.abspath(os.path.expanduser(root)), trial.name)

    def storage(self, trial: Trial) -> str | None:
        """Return the URI that gets a copy. It may hold credentials: show `Storage.uri` instead."""
        root = self.local_dir or location(trial, "local_dir") or ""
        upload = self.upload_dir or location(trial, "upload_dir")
        if upload and is_uri(root):
            raise InputError("the local dir and the upload dir are both storage URIs. Keep one.")
        if upload and not is_uri(upload):
            upload = Path(upload).expanduser().absolute().as_uri()
        uri = root if is_uri(root) else upload
        if uri and uri.startswith("file://"):
            there = Path(unquote(urlsplit(escaped(uri)).path), trial.name)
            if there.resolve() == self.folder(trial).resolve():
                return None  # The results are there already.
        return uri


class _Record(BaseModel):
    """The keys that every run.json has."""

    created: float
    label: str
    seed: int
    launches: list[dict[str, Any]]
    requested: dict[str, Any]


@dataclass
class RunFolder:
    path: Path
    record: dict[str, Any]
    """The contents of run.json."""

    @classmethod
    def create(cls, parent: Path, requested: Trial, seed: int) -> "RunFolder":
        """Make a new folder, so that no earlier run is overwritten."""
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
            "format_version": RUN_FORMAT_VERSION,
            "created": now.timestamp(),
            "label": requested.label,
            "seed": seed,
            "launches": [],
        }
        return cls(path, record)

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        try:
            return cls.parse(path, (path / RECORD).read_bytes())
        except OSError as error:
            raise InputError(f"{path / RECORD} cannot be read: {error}") from None

    @classmethod
    def parse(cls, path: Path, data: bytes) -> "RunFolder":
        """Read the contents of a run.json, masking credentials that release 1 left in it."""
        try:
            record = json.loads(data)
            if (version := record["format_version"]) > RUN_FORMAT_VERSION:
                raise InputError(f"{path} has format {version}. Upgrade procgen-kit to read it.")
            _Record.model_validate(record)
        except (ValueError, LookupError, TypeError) as error:
            cause = "it lacks a run's keys" if isinstance(error, ValidationError) else error
            raise InputError(f"{path / RECORD} cannot be read: {cause}") from None
        record["label"] = redact(record["label"])
        for section in (record["requested"], *record["launches"]):
            for key in section.keys() & {"command", *LOCATION_KEYS}:
                section[key] = section[key] and redact(section[key])
        return cls(path, record)

    @property
    def given(self) -> KeyTree:
        """The keys that the run's file and `--set` gave. Release 1 recorded only the command."""
        if "given" in self.record:
            return dict(self.record["given"])
        overridden: dict[str, Any] = {}
        for launch in self.record["launches"]:
            for path in re.findall(r"--set[ =]'?(config\.[\w.]+)=", launch.get("command", "")):
                overridden = with_value(overridden, tuple(path.split(".")), None)
        return key_tree(overridden)

    def lock(self, stack: ExitStack) -> None:
        """Keep other commands out of the folder until `stack` closes or this process ends."""
        for _ in range(3):  # A report may be asking `is_in_use` just now.
            if try_lock(self.path, stack):
                return
            time.sleep(0.05)
        raise InputError(
            f"{self.path} is in use by a run that is still going. A Trainer holds its run directory"
            " until it is closed."
        )

    def is_in_use(self) -> bool:
        with ExitStack() as stack:
            return not try_lock(self.path, stack, shared=True)

    def describe(self, requested: Trial, running: Trial, launch: dict[str, Any]) -> None:
        """Record a launch. `requested` is what the file asks for; `running` fits the machine."""
        self.record.update(requested=requested.to_dict(), given=given_keys(requested))
        self.record["launches"].append(launch)
        replace_text(self.path / EXPERIMENT, dump_yaml({running.name: running.to_dict()}))
        self.save()
        for outdated in (ERROR, CLIP):
            (self.path / outdated).unlink(missing_ok=True)

    def save(self) -> None:
        replace_text(self.path / RECORD, json.dumps(self.record, indent=2) + "\n")


def runs_in(parent: Path, warn: Callable[[str], None]) -> list[RunFolder]:
    """Open the runs of one experiment, skipping any whose run.json cannot be read."""
    runs = []
    for record in sorted(parent.glob(f"*/{RECORD}")):
        try:
            runs.append(RunFolder.open(record.parent))
        except InputError as error:
            warn(f"Skipping a run: {error}")
    return runs
