"""result.json, progress.csv and TensorBoard events, written straight into the run's folder.

Tune's own loggers write to a staging folder that is copied over now and then, so a killed run
would lose its latest lines. Its CSV also drops any column that the first result lacks.
"""

import csv
import io
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from procgen_kit.checkpoints.files import replace_text
from procgen_kit.experiment.variants import flattened

RESULTS, TABLE = "result.json", "progress.csv"


def plain(value: Any) -> Any:
    """As strict JSON can hold it: arrays become lists, and NaN and infinity become None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else str(value)


def read_results(folder: Path) -> list[dict[str, Any]]:
    file = folder / RESULTS
    return parse_results(file.read_bytes().splitlines()) if file.exists() else []


def parse_results(lines: Iterable[bytes]) -> list[dict[str, Any]]:
    """Up to any line that a crash cut short."""
    results = []
    for line in lines:
        try:
            results.append(json.loads(line))
        except ValueError:
            break
    return results


class ResultFiles:
    def __init__(self, folder: Path, iteration: int, timesteps: int) -> None:
        """Carries on after `iteration`. Later lines belong to work that was lost, and go."""
        from tensorboardX import SummaryWriter

        self._folder = folder
        kept = [row for row in read_results(folder) if row["training_iteration"] <= iteration]
        replace_text(folder / RESULTS, "".join(json.dumps(row) + "\n" for row in kept))
        self._columns: dict[str, None] = {}
        self._rewrite_table(kept)
        purge_step = timesteps + 1 if any(folder.glob("events.out.*")) else None
        self._events = SummaryWriter(str(folder), purge_step=purge_step, flush_secs=5)

    def write(self, result: dict[str, Any]) -> None:
        with (self._folder / RESULTS).open("a") as stream:
            stream.write(json.dumps(result) + "\n")
        row = flattened(result, "/")
        if row.keys() <= self._columns.keys():
            with (self._folder / TABLE).open("a", newline="", encoding="utf-8") as stream:
                csv.DictWriter(stream, self._columns).writerow(row)
        else:
            self._rewrite_table(read_results(self._folder))
        for key, value in row.items():
            if type(value) in (int, float):
                self._events.add_scalar(key, value, result["timesteps_total"])

    def close(self) -> None:
        self._events.close()

    def _rewrite_table(self, results: Iterable[dict[str, Any]]) -> None:
        rows = [flattened(result, "/") for result in results]
        self._columns = {key: None for row in rows for key in row}
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        if rows:
            writer.writeheader()
        writer.writerows(rows)
        replace_text(self._folder / TABLE, text.getvalue())
