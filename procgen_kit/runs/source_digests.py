"""Digests of the plug-in code that a trial runs, by which a report tells versions apart.

A digest covers a plug-in's file and the workspace files that it imports, directly or not. Comments,
docstrings, formatting and the location of the workspace do not change it.
"""

import ast
import functools
import hashlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import gymnasium

from procgen_kit.evaluation.backend import backend_of
from procgen_kit.experiment.trial import Trial
from procgen_kit.plugins import registry, workspace

_DIGEST_LENGTH = 12


def source_digests(trial: Trial) -> dict[str, str]:
    """Return a digest for each of the trial's env, model, algorithm, preprocessor and callbacks."""
    section = getattr(trial.config, "model", None)
    has_model = section is not None and not trial.config.built_in_model_keys(section)
    name = (section or {}).get("custom_model") or "default"
    model = registry.find("models", name) if has_model else None
    preprocessors = workspace.find_file("preprocessors/__init__.py")
    parts: dict[str, Iterable[Path | None]] = {
        "env": _env_files(trial.experiment.env),
        "model": [model.file] if model else [],
        "algorithm": _algorithm_files(trial),
        "preprocessor": [preprocessors] if trial.config.preprocessor else [],
        "callbacks": [workspace.find_file("callbacks.py")],
    }
    files = {part: {file for file in each if file} for part, each in parts.items()}
    return {part: _digest(each) for part, each in files.items() if each}


def _env_files(name: str) -> list[Path | None]:
    if plugin := registry.find("envs", name):
        return [plugin.file]
    if name.startswith("pettingzoo/"):
        return [_loaded_file(name.removeprefix("pettingzoo/"))]
    module, _, env_id = name.removeprefix("gymnasium/").rpartition(":")
    entry_point = getattr(gymnasium.registry.get(env_id), "entry_point", None) or ""
    creator = entry_point if isinstance(entry_point, str) else entry_point.__module__
    # Gymnasium's own envs carry their version in their id, and EnvPool plays many of them.
    modules = (module, creator.partition(":")[0])
    return [_loaded_file(each) for each in modules if not each.startswith("gymnasium.")]


def _algorithm_files(trial: Trial) -> Iterator[Path | None]:
    if backend_of(trial.algorithm).trainable:  # RLlib's own are in no workspace.
        return
    # algorithms/registry.py imports every algorithm that it names, not only this one.
    file = registry.require("algorithms", trial.experiment.run).file
    if file not in [layer / "algorithms/registry.py" for layer in workspace.layers()]:
        yield file
    for base in trial.algorithm.__mro__:
        yield _workspace_file(base.__module__)


def _loaded_file(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(file) if file and file.endswith(".py") else None


def _workspace_file(module: str) -> Path | None:
    root, module = workspace.split_root(module)
    if module.partition(".")[0] == "procgen_kit":  # In a checkout, it lies in the workspace.
        return None
    path = module.replace(".", "/")
    if root == workspace.SHIPPED_ROOT:
        return workspace.DEFAULT / f"{path}.py"
    return workspace.find_file(f"{path}.py") or workspace.find_file(f"{path}/__init__.py")


def _digest(roots: set[Path]) -> str:
    sources: dict[Path, bytes] = {}
    pending = list(roots)
    while pending:
        if (file := pending.pop()) not in sources and file.is_file():
            sources[file], imports = _parse(file.read_bytes())
            pending += filter(None, (_imported_file(file, *each) for each in imports))
    return hashlib.sha256(b"\0".join(sorted(sources.values()))).hexdigest()[:_DIGEST_LENGTH]


def _imported_file(importer: Path, level: int, module: str) -> Path | None:
    if not level and workspace.is_shipped(importer) and module.startswith(workspace.PACKAGES):
        return _workspace_file(f"{workspace.SHIPPED_ROOT}.{module}")
    if not level:
        return _workspace_file(module)
    path = Path(importer.parents[min(level, len(importer.parents)) - 1], *module.split("."))
    # The package may span the workspace and the default one, so it is looked up by name first.
    for layer in (workspace.root(), workspace.DEFAULT):
        if path.is_relative_to(layer):
            return _workspace_file(".".join(path.relative_to(layer).parts))
    return Path(f"{path}.py")


@functools.cache
def _parse(source: bytes) -> tuple[bytes, list[tuple[int, str]]]:
    """Return the normalised source, and the level and name of each module that it may import."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # An import that never runs may name a broken file.
        return source, []
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            imports += [(node.level, prefix + alias.name) for alias in node.names]
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [each for each in node.body if not _is_docstring(each)]
    # Importing a.b.c also runs a and a.b, and c may be only a name in a.b.
    return ast.unparse(tree).encode(), [
        (level, name.rsplit(".", cut)[0])
        for level, name in imports
        for cut in range(name.count(".") + 1)
    ]


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
