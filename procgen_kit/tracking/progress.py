"""The live display: steps, steps/s, return and time left. In a log it is a line now and then."""

import json
import math
import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn
from rich.table import Column

_SECONDS_BETWEEN_LINES = 10


class _Pace:
    """One trial's latest results, from which its speed and its end are estimated."""

    def __init__(self, stop: Mapping[str, float]) -> None:
        self.stop = stop
        self.printed = -math.inf
        self._results: deque[Mapping[str, Any]] = deque(maxlen=20)

    def describe(self, result: Mapping[str, Any]) -> tuple[str, float | None]:
        """The status line, and the share of the run that is done if it has a known end."""
        self._results.append(result)
        seconds = max(1e-9, sum(each["time_this_iter_s"] for each in self._results))
        speeds = {
            "timesteps_total": sum(each["timesteps_this_iter"] for each in self._results) / seconds,
            "training_iteration": len(self._results) / seconds,
            "time_total_s": 1,
        }
        limits = {key: self.stop[key] for key in speeds if key in self.stop and speeds[key]}
        left = [max(0, limit - result[key]) / speeds[key] for key, limit in limits.items()]
        done = max((result[key] / limit for key, limit in limits.items()), default=None)

        goal = f"/{self.stop['timesteps_total']:,}" if "timesteps_total" in self.stop else ""
        score = result["episode_reward_mean"]
        parts = [
            f"{result['timesteps_total']:,}{goal} steps",
            f"{speeds['timesteps_total']:,.0f} steps/s",
            "return " + ("-" if score is None else f"{score:.2f}"),
        ]
        if left and not result["done"]:
            parts.append(f"{timedelta(seconds=round(min(left)))} left")
        return "  ".join(parts), done


class ProgressDisplay:
    def __init__(self, console: Console, verbosity: int, is_live: bool = True) -> None:
        """At verbosity 1 each result gets a line, and at 2 it is printed whole."""
        self._console, self._verbosity = console, verbosity
        self._is_live = is_live and console.is_terminal
        self._trials: dict[str, tuple[str, TaskID, _Pace]] = {}
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[status]}", markup=False),
            console=console,
            refresh_per_second=2,
            disable=not self._is_live,
        )

    def __enter__(self) -> "ProgressDisplay":
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._progress.stop()

    def add(self, key: str, label: str, stop: Mapping[str, float]) -> None:
        task = self._progress.add_task(label, total=None, status="starting")
        self._trials[key] = label, task, _Pace(stop)

    def update(self, key: str, result: Mapping[str, Any]) -> None:
        label, task, pace = self._trials[key]
        status, done = pace.describe(result)
        self._progress.update(
            task, status=status, completed=done, total=None if done is None else 1
        )
        is_due = result["done"] or time.monotonic() - pace.printed >= _SECONDS_BETWEEN_LINES
        if self._verbosity or (is_due and not self._is_live):
            pace.printed = time.monotonic()
            self._console.print(f"{label}  {status}".strip())
        if self._verbosity > 1:
            self._console.print(json.dumps(result, default=str))

    def fail(self, key: str) -> None:
        self._progress.update(self._trials[key][1], status="failed", total=1)

    def tell(self, text: str) -> None:
        self._console.print(text)
