"""`procgen-kit train --in-process`: the trials one after another, without Ray."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from procgen_kit import interruption
from procgen_kit.errors import InputError, RunError, report
from procgen_kit.layout import ERROR
from procgen_kit.runs.planning import Run
from procgen_kit.tracking.progress import ProgressDisplay
from procgen_kit.tracking.tracker import Tracker
from procgen_kit.training.trainer import Trainer


def train_in_process(
    runs: Sequence[Run], display: ProgressDisplay, tracker: Tracker
) -> dict[Path, str]:
    """Train the runs, and return the error of each that failed for a known cause.

    Any other exception is passed on, so that a debugger can stop where it was raised.
    """
    errors = {}
    for run in runs:
        if interruption.requested():
            break
        try:
            _train(run, display, tracker)
        except Exception as error:
            errors[run.folder] = report(error)
            with contextlib.suppress(OSError):
                (run.folder / ERROR).write_text(errors[run.folder] + "\n")
            tracker.note(run.folder, "FAILED")
            if not isinstance(error, InputError | RunError):
                raise
    return errors


def _train(run: Run, display: ProgressDisplay, tracker: Tracker) -> None:
    tracker.note(run.folder, "RUNNING")
    with Trainer.of_run(run.trial, run.folder, run.storage) as trainer:
        result = {"done": False}
        while not result["done"]:
            result = trainer.step()
            display.update(str(run.folder), result)
            tracker.note_result(run.folder, result)
