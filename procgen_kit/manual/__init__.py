"""The reference pages that `python -m procgen_kit.manual` generates from the code."""

from collections.abc import Callable

from procgen_kit.manual import catalog, commands, old_keys, options, python_api

PAGES: dict[str, Callable[[], str]] = {
    "catalog.md": catalog.page,
    "commands.md": commands.page,
    "python-api.md": python_api.page,
    "options.md": options.page,
    "old-keys.md": old_keys.page,
}
