"""The terminal. Users' text is never read as markup."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def notice(text: str) -> None:
    errors.print(f"Note: {text}", style="yellow")


def error(text: str) -> None:
    errors.print(f"Error: {text}", style="red")


def table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Never narrowed to the terminal, which would cut labels and figures short."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column, heading in enumerate(headings):
        is_text = any(isinstance(row[column], str) for row in rows)
        grid.add_column(Text(heading), justify="left" if is_text else "right", no_wrap=True)
    for row in rows:
        grid.add_row(*(Text(_cell(value)) for value in row))
    Console(width=10_000, highlight=False).print(grid)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.3f}"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else "".join(c if c.isprintable() else " " for c in str(value))
