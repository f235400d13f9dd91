"""Parsing a result.json into one array per metric."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.json

from procgen_kit.experiment.variants import flattened
from procgen_kit.layout import RESULTS
from procgen_kit.runs.result_files import parse_results

STEPS, SECONDS, ITERATION = "timesteps_total", "time_total_s", "training_iteration"
TRAINING, EVALUATION = "episode_reward_mean", "evaluation/episode_reward_mean"
ENV_FAULTS = "fault_tolerance/num_env_faults"


class ParsedResults(NamedTuple):
    metrics: dict[str, Any]
    """Each numeric result as floats, `[iteration]`, with NaN where an iteration lacks it."""
    stop_reason: str | None
    is_cut_short: bool
    """Whether the last line is incomplete, as it is during a write or after a kill."""


def parse_metrics(data: bytes) -> ParsedResults:
    """Parse the contents of a result.json. A ValueError says how it is damaged."""
    lines = data.rstrip().splitlines()
    is_cut_short = bool(lines) and not parse_results(lines[-1:])
    if is_cut_short:
        lines.pop()
    if not lines:
        return ParsedResults({STEPS: np.empty(0)}, None, is_cut_short)
    try:
        metrics = dict(_with_arrow(lines))
    except (pyarrow.ArrowException, UnicodeError):  # A damaged line, or a changing type.
        metrics = dict(_line_by_line(lines))
    if STEPS not in metrics or np.isnan(metrics[STEPS]).any():
        raise ValueError(f"a line of {RESULTS} lacks {STEPS}")
    return ParsedResults(metrics, parse_results(lines[-1:])[0].get("stop_reason"), is_cut_short)


def _with_arrow(lines: list[bytes]) -> Iterator[tuple[str, Any]]:
    """Parse all lines at once, without making a Python object for each value."""
    data = b"\n".join(lines)
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    table = pyarrow.json.read_json(pyarrow.BufferReader(data), options)
    pending = list(zip(table.column_names, table.columns, strict=True))
    for name, column in pending:
        if pyarrow.types.is_struct(column.type):
            names = (f"{name}/{child.name}" for child in column.type)
            pending.extend(zip(names, column.flatten(), strict=True))
        elif pyarrow.types.is_floating(column.type) or pyarrow.types.is_integer(column.type):
            yield name, np.asarray(column.to_numpy(), float)
        elif name in (TRAINING, EVALUATION) and not pyarrow.types.is_null(column.type):
            raise ValueError(f"{name} is not a number")


def _line_by_line(lines: list[bytes]) -> Iterator[tuple[str, Any]]:
    rows = [flattened(result, "/") for result in parse_results(lines)]
    if len(rows) < len(lines):
        raise ValueError(f"line {len(rows) + 1} of {RESULTS} is damaged")
    for name in dict.fromkeys(key for row in rows for key in row):
        values = [row.get(name) for row in rows]
        numbers = [value if type(value) in (int, float) else None for value in values]
        if name in (TRAINING, EVALUATION) and numbers != values:
            raise ValueError(f"{name} is not a number")
        if any(number is not None for number in numbers):
            yield name, np.array(numbers, float)
