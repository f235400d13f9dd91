"""Judging the checkpoints in a run's folder, and making way for a resume without losing any."""

import hashlib
import itertools
import re
import shutil
from pathlib import Path

from procgen_kit.checkpoints.checkpoint import Checkpoint, DamagedError
from procgen_kit.checkpoints.search import numbered
from procgen_kit.layout import DESCRIPTION, FOLDER_NAME, POLICY, RESULTS, SUPERSEDED
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.result_files import merge_results, read_results, replace_results, results_text

BEST_FOLDER_NAME = re.compile(r"best_checkpoint_\d+")


def valid(folder: Path, *files: str) -> Checkpoint | None:
    """Open a checkpoint if `files`, or else all its files, match their checksums."""
    try:
        checkpoint = Checkpoint.open(folder)
        checkpoint.verify(*files)
    except DamagedError:
        return None
    return checkpoint


def contents(file: Path) -> bytes:
    """Return a file's contents, which are empty if it is missing."""
    return file.read_bytes() if file.is_file() else b""


def is_checkpoint(name: str) -> bool:
    """Tell whether this is the name of a numbered checkpoint's folder or of a best one's."""
    return bool(FOLDER_NAME.fullmatch(name) or BEST_FOLDER_NAME.fullmatch(name))


def superseded_place(name: str, description: bytes) -> str:
    """Return where a superseded checkpoint goes, which is the same on every machine."""
    return f"{SUPERSEDED}/{hashlib.sha256(description).hexdigest()[:12]}/{name}"


def set_aside(checkpoint: Path) -> None:
    """Free a checkpoint's name. If its policy is valid, it stays where rollout can find it."""
    run, name = checkpoint.parent, checkpoint.name
    place = run / superseded_place(name, contents(checkpoint / DESCRIPTION))
    if not valid(checkpoint, POLICY) or place.exists():
        hidden = (run / f".damaged_{number}_{name}" for number in itertools.count(1))
        place = next(path for path in hidden if not path.exists())
    place.parent.mkdir(parents=True, exist_ok=True)
    checkpoint.rename(place)


def clear_the_way(folder: Path, resumed: Checkpoint | None) -> None:
    """Remove drafts, and set aside the damaged checkpoints whose numbers will be used again."""
    for draft in folder.glob(".*checkpoint_*.partial"):
        shutil.rmtree(draft)
    for newer in numbered(folder):
        if resumed and newer == resumed.folder:
            break
        set_aside(newer)


def is_restored(run: RunFolder, checkpoint: Checkpoint) -> bool:
    """Tell whether a checkpoint is the copy of another run's with which this run began."""
    restores = run.record["requested"].get("restore")
    return bool(restores) and checkpoint.description.created < run.record["created"]


def repair_results(run: RunFolder) -> None:
    """Drop the damaged lines of result.json, and put back those that a checkpoint holds."""
    rows = read_results(run.path)
    present = {f"checkpoint_{row.get('training_iteration', 0):06d}" for row in rows}
    checkpoints = (valid(each, POLICY) for each in numbered(run.path) if each.name not in present)
    lost = [each.description.result for each in checkpoints if each and not is_restored(run, each)]
    if lost:
        rows, _ = merge_results(rows, lost)
    if results_text(rows).encode() != contents(run.path / RESULTS):
        replace_results(run.path, rows, [])
