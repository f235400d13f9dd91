"""The pages of the docs that are made from the code. `python -m procgen_kit.manual` writes them."""

from collections.abc import Callable

from procgen_kit.manual import catalog, old_keys, options

PAGES: dict[str, Callable[[], str]] = {
    "catalog.md": catalog.page,
    "options.md": options.page,
    "old-keys.md": old_keys.page,
}
