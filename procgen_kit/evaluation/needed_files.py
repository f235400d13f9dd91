"""Naming the workspace files that a checkpoint needs and the active workspace lacks."""

import json
import re
from contextlib import suppress
from pathlib import Path

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.errors import InputError
from procgen_kit.layout import RECORD
from procgen_kit.plugins import registry, workspace
from procgen_kit.plugins.env_lookup import find_env
from procgen_kit.plugins.registration import Kind


def require_plugin_files(checkpoint: Checkpoint) -> None:
    """Raise InputError, naming the files, if the checkpoint's env or model is not registered."""
    experiment = checkpoint.description.experiment
    model = ((experiment.get("config") or {}).get("model") or {}).get("custom_model")
    missing = []
    if model and not registry.find("models", model):
        missing.append(_describe(checkpoint, "models", model))
    if not registry.find("envs", env := experiment["env"]):
        try:
            find_env(env)
        except InputError as error:
            if not str(error).startswith("there is no env"):
                raise
            missing.append(_describe(checkpoint, "envs", env))
    if missing:
        summary = (
            f"{checkpoint.folder} needs {' and '.join(missing)}. A checkpoint holds no code: run"
            f" this in the workspace that trained it, or copy that into {workspace.root()}."
        )
        raise InputError("\n".join([summary, *registry.broken_files()]))


def _describe(checkpoint: Checkpoint, kind: Kind, name: str) -> str:
    """The run's record says where it was trained, and that workspace may still be there."""
    declaration = re.compile(rf"register\w*\(\s*(name\s*=\s*)?[\"']{re.escape(name)}[\"']".encode())
    what = f"the file in {kind}/ that registers the {kind[:-1]} '{name}'"
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads((checkpoint.folder.parent / RECORD).read_bytes())
        trained_in = Path(record["launches"][-1]["workspace"])
        for file in workspace.modules_in(trained_in, kind).values():
            if declaration.search(file.read_bytes()):
                return f"{file}, which registers the {kind[:-1]} '{name}'"
        return f"{what} (it was trained in {trained_in})"
    return what
