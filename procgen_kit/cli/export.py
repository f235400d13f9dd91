"""`procgen-kit export`."""

from contextlib import closing
from pathlib import Path

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.cli import output
from procgen_kit.cli.destinations import make_writable
from procgen_kit.errors import InputError
from procgen_kit.evaluation.needed_files import require_plugin_files
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.export.onnx_file import export_onnx
from procgen_kit.export.saved_model import export_saved_model


def export(checkpoint: Checkpoint, out: Path) -> None:
    if out.exists():
        raise InputError(f"--out: {out} exists. Remove it, or choose another name.")
    require_plugin_files(checkpoint)
    make_writable(out.parent, "--out")
    write = export_onnx if out.suffix.lower() == ".onnx" else export_saved_model
    rollout = Rollout.of(checkpoint, {}, episodes=3, seed=0)
    with closing(rollout.env):
        write(rollout, out)
    output.console.print(f"Exported {checkpoint.folder} to {out}")
