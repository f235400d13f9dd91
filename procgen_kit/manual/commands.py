"""Generates docs/commands.md: every command, with its arguments and flags."""

import inspect
from typing import Any

import typer

from procgen_kit.cli.app import app

_INTRODUCTION = """\
# Commands

This page lists every subcommand of `procgen-kit`, as its `--help` does. [Running](running.md) shows
them in use, and describes `run.sh`. `python -m procgen_kit.manual` generates the page.

The exit status is 0 for success, 2 for bad input, 1 if any trial failed, and 128 plus the signal's
number after an interruption.
"""


def _escaped(text: str) -> str:
    """Return help text on one line, with the characters escaped that would end a cell or a tag."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [part.replace("<", "&lt;").replace("|", "\\|") for part in parts[::2]]
    return "`".join(parts)


def _section(name: str, command: Any) -> list[str]:
    context = command.context_class(command, info_name=name)
    usage = " ".join(["procgen-kit", name, *command.collect_usage_pieces(context)])
    lines = [f"## {name}\n", inspect.cleandoc(command.help) + "\n", f"```text\n{usage}\n```\n"]
    records = [parameter.get_help_record(context) for parameter in command.params]
    rows = [
        f"| `{flag.replace('|', ',')}` | {_escaped(effect)} |"
        for flag, effect in filter(None, records)
    ]
    return [*lines, "| Argument | Effect |", "|---|---|", *rows, ""] if rows else lines


def page() -> str:
    group: Any = typer.main.get_command(app)
    commands = dict(sorted(group.commands.items()))
    lines = [_INTRODUCTION, "| Command | Purpose |", "|---|---|"]
    for name, command in commands.items():
        summary = _escaped(command.help.partition("\n\n")[0])
        lines.append(f"| [`{name}`](#{name}) | {summary} |")
    lines.append("")
    for name, command in commands.items():
        lines += _section(name, command)
    return "\n".join(lines).rstrip()
