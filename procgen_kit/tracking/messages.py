"""What the MLflow and W&B mirrors share: the tracker's messages, and reading a run directory."""

import json
import queue
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from procgen_kit.evaluation.clips import CLIP, record_clips
from procgen_kit.experiment.variants import flattened

Message = dict[str, Any]
_NOT_METRICS = ("pid", "timestamp", "iterations_since_restore", "time_since_restore")


def rounds(lines: Iterable[str], seconds: float) -> Iterator[tuple[list[Message], bool]]:
    """Start reading JSON lines. Each round gives the new messages, and whether it is the last.

    A round comes when messages have arrived, and otherwise after `seconds`.
    """
    messages: queue.Queue[Message | None] = queue.Queue()

    def listen() -> None:
        for line in lines:
            if line.endswith("\n"):
                messages.put(json.loads(line))
        messages.put(None)

    def receive() -> Iterator[tuple[list[Message], bool]]:
        while True:
            received = []
            try:
                message = messages.get(timeout=seconds)
                while message is not None:
                    received.append(message)
                    message = messages.get(timeout=0.2)
            except queue.Empty:
                yield received, False
            else:
                yield received, True
                return

    threading.Thread(target=listen, daemon=True).start()
    return receive()


def numbers_in(result: dict[str, Any]) -> dict[str, float]:
    """Return the metrics of a result, with slashes in the names of nested ones."""
    items = flattened(result, "/").items()
    return {k: v for k, v in items if type(v) in (int, float) and k not in _NOT_METRICS}


def record_missing_clips(runs: list[Any], launch_folder: Path) -> None:
    """Record a clip of each run that has a `checkpoint` and no clip in its `folder`."""
    jobs = [(Path(run.checkpoint), Path(run.folder, CLIP)) for run in runs if run.checkpoint]
    if jobs := [(checkpoint, clip) for checkpoint, clip in jobs if not clip.exists()]:
        record_clips(Path(runs[0].workspace), jobs, launch_folder)
