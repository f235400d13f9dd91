"""The terminal. Users' text is never read as markup."""

from rich.console import Console

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def notice(text: str) -> None:
    errors.print(f"Note: {text}", style="yellow")


def error(text: str) -> None:
    errors.print(f"Error: {text}", style="red")
