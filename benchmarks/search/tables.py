"""The CSV files that hold the search's results."""

from pathlib import Path
from typing import Any

import pandas

WORKSPACE = Path(__file__).resolve().parent


def has_row(table: Path, key: dict[str, Any]) -> bool:
    if not table.exists():
        return False
    return key in pandas.read_csv(table)[list(key)].to_dict("records")


def add_row(table: Path, row: dict[str, Any]) -> None:
    pandas.DataFrame([row]).to_csv(table, mode="a", header=not table.exists(), index=False)
