"""`procgen-kit eject`."""

import inspect
import re
from pathlib import Path
from typing import Annotated, get_args

import typer

from procgen_kit.errors import InputError, suggest

_DECORATOR = re.compile(r'^@register_\w+\(\s*"([^"]+)"[^)]*\)\n', re.MULTILINE)
_KEYS = {"algorithms": "run", "models": "custom_model", "envs": "env"}


def eject(
    name: Annotated[str, typer.Argument(help="A name from `procgen-kit list`.")],
    new_name: Annotated[
        str | None, typer.Option("--as", metavar="NAME", help="The name of the copy.")
    ] = None,
) -> None:
    """Copy a shipped algorithm, model or env into the workspace under a new name, to edit."""
    from procgen_kit.cli import output
    from procgen_kit.plugins import registry, workspace
    from procgen_kit.plugins.registration import Kind

    kinds = {each: kind for kind in get_args(Kind) for each in registry.shipped(kind)}
    if name not in kinds:
        raise InputError(
            f"no shipped algorithm, model or env is called '{name}'.{suggest(name, kinds)}"
        )
    kind, short = kinds[name], name.rpartition("/")[2]
    if new_name is None:
        new_name = f"My{short}" if short[0].isupper() else f"my_{short}"
    if not re.fullmatch(r"[A-Za-z][\w-]*", new_name, re.ASCII):
        raise InputError(
            f"--as: '{new_name}' should be letters, digits, _ and -, from a letter on."
        )
    stem = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", new_name).lower()
    target = workspace.root() / kind / f"{stem}.py"
    if taken := workspace.find_file(f"{kind}/{stem}.py"):
        raise InputError(f"{taken} exists already. Choose another name with --as.")
    if rival := registry.find(kind, new_name):
        raise InputError(f"'{new_name}' is registered in {rival.file}. Choose another with --as.")
    plugin = registry.shipped(kind)[name]
    definition = plugin.source or plugin.factory
    source = Path(inspect.getfile(definition)).read_text("utf-8")
    try:
        target.parent.mkdir(exist_ok=True)
        with target.open("x", encoding="utf-8") as file:
            file.write(_renamed(source, definition.__name__, name, new_name))
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}.") from None
    output.console.print(f"Wrote {target}. Select it with `{_KEYS[kind]}: {new_name}`.")


def _renamed(source: str, class_name: str, name: str, new_name: str) -> str:
    """Return `source` with `new_name` for `name`, and registering no other name."""
    if name not in _DECORATOR.findall(source):  # algorithms/registry.py names it.
        source = source.replace(
            "from procgen_kit.api import ",
            "from procgen_kit.api import register_algorithm\nfrom procgen_kit.api import ",
            1,
        )
        return re.sub(
            rf"(?m)^(?=class {class_name}\b)", f'@register_algorithm("{new_name}")\n', source
        )
    return _DECORATOR.sub(
        lambda found: found[0].replace(f'"{name}"', f'"{new_name}"') if found[1] == name else "",
        source,
    )
