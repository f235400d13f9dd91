"""Which checkpoint a command's PATH, -f and --best mean."""

import atexit
import contextlib
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.checkpoints.search import best_of_run, find_checkpoint, numbered
from procgen_kit.cli import output
from procgen_kit.compat.old_rollouts import todays_path
from procgen_kit.errors import InputError
from procgen_kit.experiment.trial import Trial
from procgen_kit.experiment.variants import flattened
from procgen_kit.layout import ERROR, RECORD
from procgen_kit.loading.trials import load_trials
from procgen_kit.runs.folder import Destination, RunFolder
from procgen_kit.runs.ranking import rank, sweep_of
from procgen_kit.runs.remote import is_uri
from procgen_kit.runs.storage import Storage


def choose_checkpoint(
    path: str | None, file: Path | None = None, local_dir: str | None = None, best: bool = False
) -> Checkpoint:
    """Return the newest checkpoint at `path` or of `file`, or with `best` that run's best."""
    if path and not (file or local_dir):
        checkpoint = _at(path)
    elif file and not path:
        checkpoint = _of_file(file, Destination(local_dir))
    else:
        raise InputError(
            "give either a checkpoint's PATH, or -f FILE with an optional --local-dir."
        )
    return best_of_run(checkpoint) if best else checkpoint


def _at(path: str) -> Checkpoint:
    if not is_uri(path):
        return find_checkpoint(todays_path(Path(path).expanduser()), output.notice)
    copy = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, copy)
    Storage(path).download(copy)
    return find_checkpoint(copy, output.notice)


def _of_file(file: Path, destination: Destination) -> Checkpoint:
    """Take the file's newest run or, if that was part of a sweep, the sweep's first."""
    trials = load_trials(file)
    places = {(destination.folder(trial), destination.storage(trial)) for trial in trials}
    for folder, uri in places:
        if uri:
            Storage(uri, folder.name).download(folder)
    folders = [folder for folder, _ in places]
    trained = [folder for folder in folders if folder.is_dir()] or folders
    found = [find_checkpoint(folder, output.notice) for folder in trained]
    checkpoint = max(found, key=lambda each: each.description.created)

    runs = _runs_with_checkpoints(trained)
    if not (run := runs.get(checkpoint.folder.parent)):
        return checkpoint
    if len(sweep := sweep_of(run, runs.values())) > 1:
        (ranking,) = rank(sweep, [each.path for each in sweep if (each.path / ERROR).exists()])
        run = runs[ranking.standings[0].folder]
        output.console.print(f"This is the first of {len(sweep)} trials, by {ranking.metric}.")
        checkpoint = find_checkpoint(run.path, output.notice)
    if changes := _changes_from(trials, run):
        output.notice(f"This run differs from {file}. It has {', '.join(changes)}.")
    return checkpoint


def _runs_with_checkpoints(parents: Sequence[Path]) -> dict[Path, RunFolder]:
    runs = {}
    for record in sorted(record for parent in parents for record in parent.glob(f"*/{RECORD}")):
        if numbered(record.parent):
            with contextlib.suppress(InputError):
                runs[record.parent] = RunFolder.open(record.parent)
    return runs


def _changes_from(trials: Sequence[Trial], run: RunFolder) -> list[str]:
    """Return the `--set` values that turn the most alike of `trials` into `run`."""
    ran = flattened(run.record["requested"], ".")
    written = (flattened(trial.to_dict(), ".") for trial in trials)
    differences = ([f"{k}={v}" for k, v in ran.items() if each.get(k) != v] for each in written)
    return min(differences, key=len)
