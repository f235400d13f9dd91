"""The checkpoint folder, format 1. docs/api.md describes it."""

import hashlib
import io
import json
import pickle
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lz4.frame
import safetensors.torch
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from procgen_kit.checkpoints import safe_pickle
from procgen_kit.checkpoints.files import sync
from procgen_kit.errors import InputError, RunError, located
from procgen_kit.layout import BUFFERS, DESCRIPTION, POLICY, STATE

FORMAT_VERSION = 1


class DamagedError(InputError):
    """The checkpoint is not as it was written."""


class Description(BaseModel):
    format_version: int = FORMAT_VERSION
    created: float
    """In seconds since 1970. Unlike a file's date, it survives a copy."""
    name: str
    experiment: dict[str, Any]
    result: dict[str, Any]
    """The line of result.json after which it was written."""
    sha256: dict[str, str]


@dataclass(frozen=True)
class Snapshot:
    """What a checkpoint holds beside its description."""

    weights: dict[str, Tensor]
    state: dict[str, Any]
    buffers: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    description: Description

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        file = folder / DESCRIPTION
        try:
            values = json.loads(file.read_bytes())
            if (version := values["format_version"]) > FORMAT_VERSION:
                raise InputError(f"{folder} has format {version}. Upgrade procgen-kit to read it.")
            if values.pop("description_sha256") != _digest_of(values):
                raise DamagedError(f"{file} is damaged: it does not match its checksum.")
            return cls(folder, Description.model_validate(values))
        except (OSError, ValueError, LookupError, TypeError, ValidationError) as error:
            raise DamagedError(f"{file} is damaged or missing: {error!s:.200}") from None

    def verify(self, *names: str) -> None:
        """Check the named files, or else all files, against their checksums."""
        for file in (self.folder / name for name in names or self.description.sha256):
            if not file.is_file():
                raise DamagedError(f"{file} is missing.")
            if _digest(file) != self.description.sha256.get(file.name):
                raise DamagedError(f"{file} is damaged: it does not match its checksum.")

    def weights(self) -> dict[str, Tensor]:
        """Return the policy's weights, on the CPU."""
        self.verify(POLICY)
        return safetensors.torch.load((self.folder / POLICY).read_bytes())

    def snapshot(self) -> Snapshot:
        """Load the weights and the training state. Anything but data in it is an InputError."""
        self.verify()
        with located(self.folder / STATE), (self.folder / STATE).open("rb") as stream:
            state = _load_state(stream)
        buffers = {}
        if BUFFERS in self.description.sha256:
            with located(self.folder / BUFFERS), lz4.frame.open(self.folder / BUFFERS) as stream:
                buffers = _load_state(io.BytesIO(stream.read()))
        return Snapshot(self.weights(), state, buffers)


def write_checkpoint(
    folder: Path, name: str, experiment: dict[str, Any], result: dict[str, Any], snapshot: Snapshot
) -> None:
    """Write a checkpoint atomically: `folder` appears whole or not at all.

    State that could not be loaded again is a RunError, raised once the checkpoint is written.
    """
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir()
        weights = {
            key: value.detach().cpu().clone(memory_format=torch.contiguous_format)
            for key, value in snapshot.weights.items()
        }
        (draft / POLICY).write_bytes(safetensors.torch.save(weights))
        with (draft / STATE).open("wb") as stream:
            unregistered = _save_state(snapshot.state, stream)
        if snapshot.buffers:
            with lz4.frame.open(draft / BUFFERS, "wb") as stream:
                unregistered += _save_state(snapshot.buffers, stream)
        describe(draft, name, experiment, result)
        for path in (*draft.iterdir(), draft):
            sync(path)
        draft.rename(folder)
        sync(folder.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if unregistered:
        raise RunError(
            f"the training state holds {', '.join(dict.fromkeys(unregistered))}, which a checkpoint"
            " loads only if your plug-in passes it to `register_saved_types`"
            f" (docs/extending.md#saved-state). {folder} is complete: add that call, then train"
            " again with --resume."
        )


def describe(folder: Path, name: str, experiment: dict[str, Any], result: dict[str, Any]) -> None:
    """Make a checkpoint of the files in `folder`, by writing its description."""
    values = Description(
        created=time.time(),
        name=name,
        experiment=experiment,
        result=result,
        sha256={file.name: _digest(file) for file in sorted(folder.iterdir())},
    ).model_dump(mode="json")
    values["description_sha256"] = _digest_of(values)
    (folder / DESCRIPTION).write_text(json.dumps(values, indent=2) + "\n")


def _save_state(state: dict[str, Any], stream: Any) -> list[str]:
    try:
        return safe_pickle.save(state, stream)
    except RuntimeError as error:  # torch buries a full disk under a complaint about positions.
        raise error.__context__ or error from None


def _load_state(stream: Any) -> dict[str, Any]:
    try:
        return dict(safe_pickle.load(stream))
    except (pickle.UnpicklingError, EOFError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot be loaded: {error!s:.200}") from None


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _digest_of(values: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
