"""`procgen-kit export`."""

from pathlib import Path

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.cli import output
from procgen_kit.cli.destinations import make_writable
from procgen_kit.errors import InputError
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.export.policies import export_onnx, export_saved_model


def export(checkpoint: Checkpoint, out: Path) -> None:
    if out.exists():
        raise InputError(f"--out: {out} exists. Remove it, or choose another name.")
    make_writable(out.parent, "--out")
    write = export_onnx if out.suffix.lower() == ".onnx" else export_saved_model
    write(Rollout.of(checkpoint, {}, episodes=1, seed=0), out)
    output.console.print(f"Exported {checkpoint.folder} to {out}")
