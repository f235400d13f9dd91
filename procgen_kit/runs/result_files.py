"""result.json, progress.csv and TensorBoard events, written straight into the run's folder.

Tune's own loggers write to a staging folder that is copied over now and then, so a killed run
would lose its latest lines. Its CSV also drops any column that the first result lacks.
"""

import csv
import hashlib
import io
import json
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from procgen_kit.checkpoints.files import replace_text
from procgen_kit.errors import RunError
from procgen_kit.experiment.variants import flattened
from procgen_kit.layout import RESULTS, SUPERSEDED, TABLE

Row = dict[str, Any]


def plain(value: Any) -> Any:
    """Convert to strict JSON: arrays become lists, and NaN and infinity become None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else str(value)


def read_results(folder: Path) -> list[Row]:
    """Return every line of a run's result.json that can be read."""
    file = folder / RESULTS
    return readable_results(file.read_bytes()) if file.exists() else []


def readable_results(data: bytes) -> list[Row]:
    """Parse the contents of a result.json, skipping damaged lines."""
    rows = (row for line in data.splitlines() for row in parse_results([line]))
    return [row for row in rows if isinstance(row, dict)]


def parse_results(lines: Iterable[bytes]) -> list[Row]:
    """Parse lines of result.json, up to the first that a crash cut short."""
    results = []
    for line in lines:
        try:
            results.append(json.loads(line))
        except ValueError:
            break
    return results


def merge_results(first: list[Row], second: list[Row]) -> tuple[list[Row], list[Row]]:
    """Fill the gaps in `first` from `second`, up to the iteration at which the two disagree.

    Return the merged results, and those of `second` that have no place among them.
    """
    rows = {_iteration(row): row for row in first}
    conflicts = (_iteration(row) for row in second if rows.get(_iteration(row), row) != row)
    fork = min(conflicts, default=math.inf)
    rows = {_iteration(row): row for row in second if _iteration(row) < fork} | rows
    displaced = [row for row in second if rows.get(_iteration(row)) != row]
    return [rows[iteration] for iteration in sorted(rows)], displaced


def results_text(results: Iterable[Row]) -> str:
    return "".join(json.dumps(row) + "\n" for row in results)


def table_text(results: Iterable[Row]) -> str:
    """Return the contents of progress.csv."""
    rows = [flattened(result, "/") for result in results]
    text = io.StringIO()
    writer = csv.DictWriter(text, {key: None for row in rows for key in row})
    if rows:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def superseded_name(results: list[Row]) -> str:
    """Name the file that keeps these results. Equal results get one name on every machine."""
    digest = hashlib.sha256(results_text(results).encode()).hexdigest()[:12]
    return f"{SUPERSEDED}/results_{digest}.jsonl"


def replace_results(folder: Path, results: list[Row], displaced: list[Row]) -> None:
    """Rewrite result.json and progress.csv, having first saved the `displaced` results."""
    if displaced:
        (folder / SUPERSEDED).mkdir(exist_ok=True)
        replace_text(folder / superseded_name(displaced), results_text(displaced))
    replace_text(folder / RESULTS, results_text(results))
    replace_text(folder / TABLE, table_text(results))


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn a failed write, such as on a full disk, into a RunError."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write to {folder}: {error.strerror or error}. Earlier checkpoints are intact."
            " Make room or repair the folder, then train again with --resume."
        ) from None


def _iteration(row: Row) -> int:
    return int(row.get("training_iteration", 0))


class ResultFiles:
    def __init__(self, folder: Path, iteration: int, timesteps: int) -> None:
        """Continue after `iteration`. Later results, which no checkpoint holds, are superseded."""
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        self._folder, rows = folder, read_results(folder)
        kept = [row for row in rows if _iteration(row) <= iteration]
        self._columns = {key: None for row in kept for key in flattened(row, "/")}
        with writing_to(folder):
            replace_results(folder, kept, [row for row in rows if _iteration(row) > iteration])
            launches = len(list(folder.glob("events.out.*")))
            # SummaryWriter writes from a thread, which a full disk ends with a traceback.
            self._events = EventsWriter(str(folder / "events"), f".{launches}")
            if launches:  # Either event makes TensorBoard drop what it has from that step on.
                self._write_event(timesteps + 1, file_version="brain.Event:2")
                self._write_event(timesteps + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, result: Row) -> None:
        from tensorboardX.summary import scalar

        with (self._folder / RESULTS).open("a") as stream:
            stream.write(json.dumps(result) + "\n")
        row = flattened(result, "/")
        if row.keys() <= self._columns.keys():
            with (self._folder / TABLE).open("a", newline="", encoding="utf-8") as stream:
                csv.DictWriter(stream, self._columns).writerow(row)
        else:
            self._columns |= dict.fromkeys(row)
            replace_text(self._folder / TABLE, table_text(read_results(self._folder)))
        for key, value in row.items():
            if type(value) in (int, float):
                self._write_event(result["timesteps_total"], summary=scalar(key, value))
        self._events.flush()

    def close(self) -> None:
        """Close the event file. This may be called twice, and after a write that failed."""
        with suppress(OSError, ValueError):
            self._events.close()

    def _write_event(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._events.write_event(Event(wall_time=time.time(), step=step, **content))
