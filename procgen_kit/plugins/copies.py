"""The workspace's files that hide shipped ones, such as the copies that release 1's `init` made."""

import ast
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from procgen_kit.plugins import workspace
from procgen_kit.plugins.workspace import DEFAULT, EDITABLE, PACKAGES

_RELEASE_1_DIGESTS = Path(__file__).with_name("release_1_files.json")


def describe_copies() -> list[str]:
    """Return a notice of the copies that can be deleted, and one of the other hiding files."""
    if (root := workspace.root()) == DEFAULT:
        return []
    own = {file for each in PACKAGES for file in workspace.modules_in(root, each).values()}
    shipped = (name for each in PACKAGES for name in workspace.modules_in(DEFAULT, each))
    editable = {root / name for name in EDITABLE}
    hiding = set(filter(None, map(workspace.file_that_hides, shipped))) - editable
    digests = json.loads(_RELEASE_1_DIGESTS.read_text())
    deletable = {file for file in own - editable if _is_unedited(file, digests)}
    kept = {file for file in root.glob("*.py") if file.is_file()} | own
    while needed := deletable & {each for file in kept - deletable for each in _needs(file)}:
        deletable -= needed
    headings = {
        "These are unedited copies of the kit's files, which get no fixes. Delete them, and the"
        " installed ones take their place:": deletable,
        "These files hide shipped ones. Your own files import them, and the names that they"
        " register replace the shipped names:": hiding - deletable,
    }
    return [
        "\n  ".join([heading, *sorted(str(file.relative_to(root)) for file in files)])
        for heading, files in headings.items()
        if files
    ]


def _is_unedited(file: Path, digests: dict[str, str]) -> bool:
    relative = file.relative_to(workspace.root())
    source = file.read_bytes().replace(b"\r\n", b"\n")
    if hashlib.sha256(source).hexdigest()[:16] == digests.get(relative.as_posix()):
        return True
    return (DEFAULT / relative).is_file() and source == (DEFAULT / relative).read_bytes()


def _needs(file: Path) -> Iterator[Path]:
    """Yield the workspace's files from which `file` imports a name that is no longer shipped."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):
        return
    root, package = workspace.root(), file.relative_to(workspace.root()).parts
    for node in nodes:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        parent: list[str] = []
        if isinstance(node, ast.ImportFrom):
            parent = [*package[: -node.level or 0], *filter(None, (node.module or "").split("."))]
        for alias in node.names:
            # The name is either a module or something that `parent` defines.
            module = "/".join([*parent, *alias.name.split(".")]) + ".py"
            if not (DEFAULT / module).is_file():
                yield root / module
            shipped = DEFAULT / (module := "/".join(parent) + ".py")
            word = rf"\b{re.escape(alias.name)}\b".encode()
            if not shipped.is_file() or not re.search(word, shipped.read_bytes()):
                yield root / module
