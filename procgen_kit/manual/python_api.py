"""Generates docs/python-api.md: the signature and docstring of every public name.

It reads the source, since constants, type aliases and attributes have no docstring at run time.
"""

import ast
import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import procgen_kit

_INTRODUCTION = """\
# Python API

A script imports `procgen_kit` to train and load agents, as [Python](python.md) shows. A model, env
or algorithm imports `procgen_kit.api`, as [Extending](extending.md) shows.
[Compatibility](api.md) groups these names by purpose, and says what later releases keep.
`python -m procgen_kit.manual` generates this page from the docstrings.
"""
_ROOT = Path(procgen_kit.__file__).parents[1]
_WIDTH = 100


@functools.cache
def _parsed(module: str) -> tuple[str, ast.Module]:
    """Return a module's path in the repository, and its syntax tree."""
    stem = module.replace(".", "/")
    path = f"{stem}/__init__.py" if (_ROOT / stem).is_dir() else f"{stem}.py"
    return path, ast.parse((_ROOT / path).read_text("utf-8"))


def _definitions(body: list[ast.stmt]) -> Iterator[tuple[str, ast.stmt, str]]:
    """Yield the name, the statement and the docstring of all that a module or a class defines."""
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node, ast.get_docstring(node) or ""
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            match following:
                case ast.Expr(value=ast.Constant(value=str(docstring))):
                    yield ast.unparse(target), node, inspect.cleandoc(docstring)
                case _:
                    yield ast.unparse(target), node, ""


def _find(module: str, name: str) -> tuple[str, ast.stmt, str]:
    """Follow imports to a name's definition, and return its file, statement and docstring."""
    path, tree = _parsed(module)
    found = [(node, text) for each, node, text in _definitions(tree.body) if each == name]
    if found:
        return path, *found[-1]  # Overloads come before the implementation.
    (source,) = (
        str(node.module)
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]
    )
    return _find(source, name)


def _signature(node: ast.stmt) -> str:
    if isinstance(node, ast.ClassDef):
        bases = ", ".join(map(ast.unparse, node.bases))
        return f"class {node.name}({bases})".removesuffix("()")
    if isinstance(node, ast.FunctionDef):
        returns = ast.unparse(node.returns) if node.returns else "Any"
        if "property" in "".join(map(ast.unparse, node.decorator_list)):
            return f"{node.name}: {returns}"
        arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))
        return f"{node.name}({arguments}) -> {returns}"
    text = ast.unparse(node)
    return text if len(text) <= _WIDTH else text.partition(" = ")[0]


def _prose(docstring: str) -> str:
    """Return a docstring as Markdown, with its `Args:` section as a list."""
    text, _, arguments = docstring.partition("\nArgs:\n")
    arguments = re.sub(r"(?m)^    ([*\w]+): ", r"- `\1`: ", arguments)
    return "\n".join([text, re.sub(r"(?m)^ +", "  ", arguments)]).strip()


def _members(node: ast.ClassDef) -> list[str]:
    """Return list items for a class's constructor, fields and documented methods."""
    rows = []
    for name, member, docstring in _definitions(node.body):
        is_shown = docstring or isinstance(member, ast.AnnAssign)
        if name == "__init__" or (is_shown and not name.startswith("_")):
            signature = _signature(member)
            if name == "__init__":
                signature = signature.replace(name, node.name, 1).removesuffix(" -> None")
            rows.append(f"- `{signature}`" + ("<br>" if docstring else ""))
            rows += [f"    {line}".rstrip() for line in _prose(docstring).splitlines()]
            rows.append("")
    return rows


def _section(module: str) -> list[str]:
    _, exported, _ = _find(module, "__all__")
    assert isinstance(exported, ast.Assign)
    names = sorted(ast.literal_eval(exported.value), key=str.lower)
    lines = [f"## `{module}`\n"]
    for name in names:
        path, node, docstring = _find(module, name)
        lines += [f"### `{name}`\n", f"`{_signature(node)}`, in [{path}](../{path})\n"]
        lines += [_prose(docstring) + "\n"] if docstring else []
        if isinstance(node, ast.ClassDef) and (members := _members(node)):
            lines += ["Members:\n", *members]
    return lines


def page() -> str:
    return "\n".join(
        [_INTRODUCTION, *_section("procgen_kit"), *_section("procgen_kit.api")]
    ).rstrip()
