"""The user's folder, laid over the default workspace that ships with the engine."""

import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from procgen_kit.layout import DESCRIPTION, RECORD, RESULTS

PACKAGES = ("algorithms", "models", "envs", "preprocessors")
CONTENTS = (
    *PACKAGES,
    *("experiments", "callbacks.py", "run.sh", "train.py", "rollout.py", "requirements.txt"),
    *("aicrowd.json", "Dockerfile", ".dockerignore", "examples"),
)
"""What the wheel carries beside the engine."""
EDITABLE = (
    *("algorithms/registry.py", "models/my_vision_network.py", "callbacks.py"),
    *("preprocessors/__init__.py", "preprocessors/custom_preprocessor.py"),
)
"""The shipped Python files that are meant to be edited, and that `procgen-kit init` copies."""
SHIPPED_ROOT, WORKSPACE_ROOT = "procgen_kit._shipped", "procgen_kit._workspace"
"""The packages below which a plug-in file is imported when its own name is taken."""

_ENGINE = Path(__file__).resolve().parents[1]
# A wheel carries the default workspace inside the package. A checkout is the default workspace.
_BUNDLED = _ENGINE / "default_workspace"
DEFAULT = _BUNDLED if _BUNDLED.is_dir() else _ENGINE.parent

_layers: list[Path] = []
_added_to_path: list[str] = []


def around(folder: Path) -> Path:
    """Return the workspace that `folder` is in, or else `folder` itself.

    A run folder is never a workspace, because its files may have come from someone else.
    """
    candidates = [folder, *folder.parents]
    if runs := [each for each in candidates if _is_run_folder(each)]:
        candidates, folder = candidates[candidates.index(runs[-1]) + 1 :], DEFAULT
    for candidate in candidates:
        if all((candidate / name).is_file() for name in ("run.sh", "train.py", "rollout.py")):
            return candidate
        if candidate == folder and any((folder / package).is_dir() for package in PACKAGES):
            break
    return folder


def activate(folder: Path) -> bool:
    """Make `folder` the workspace. Return False if it already was."""
    wanted = list(dict.fromkeys([folder.resolve(), DEFAULT]))
    if wanted == _layers:
        return False
    _layers[:] = wanted
    sys.path[:] = [entry for entry in sys.path if entry not in _added_to_path]
    _added_to_path[:] = {str(root())}.difference(sys.path)
    sys.path += _added_to_path  # For the user's helper modules.
    importlib.invalidate_caches()
    return True


def ensure_active() -> None:
    """Use the workspace around the current folder, unless one has been chosen."""
    if not _layers:
        activate(around(Path.cwd()))


def layers() -> list[Path]:
    """Return the workspace and then the default one. In a checkout they are one folder."""
    return list(_layers)


def root() -> Path:
    return _layers[0]


def find_file(relative: str | Path) -> Path | None:
    """Return the user's file of that name, or else the default workspace's."""
    return next((layer / relative for layer in _layers if (layer / relative).is_file()), None)


def is_shipped(file: Path) -> bool:
    """Return whether `file` is in one of the default workspace's plug-in folders."""
    return any(file.is_relative_to(DEFAULT / package) for package in PACKAGES)


def file_that_hides(module: str) -> Path | None:
    """Return the user's file that an import of this shipped module would run, if any."""
    parts = module.split(".")
    for depth in range(2, len(parts) + 1) if len(_layers) > 1 else ():
        place = root().joinpath(*parts[:depth])
        for file in (place / "__init__.py", place.with_suffix(".py")):
            if file.is_file():
                return file
    return None


def split_root(module: str) -> tuple[str, str]:
    """Return `SHIPPED_ROOT`, `WORKSPACE_ROOT` or "", and the rest of the module's name."""
    for prefix in (SHIPPED_ROOT, WORKSPACE_ROOT):
        if module == prefix or module.startswith(f"{prefix}."):
            return prefix, module[len(prefix) + 1 :]
    return "", module


def has_imported(module: str) -> bool:
    """Return whether `module` is a loaded plug-in file, or a helper module of the workspace."""
    top = split_root(module)[1].partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None)
    if not file or top == _ENGINE.name:
        return False
    return any(
        Path(file).is_relative_to(layer / place)
        for layer in _layers
        for place in (top, f"{top}.py")
    )


def is_plugin_module(module: str) -> bool:
    """Return whether `module` is one of the plug-in files, or a package that holds one."""
    relative = split_root(module)[1]
    top = relative.partition(".")[0]
    return top in PACKAGES and (
        module in sys.modules or any(f"{name}.".startswith(f"{relative}.") for name in modules(top))
    )


def run_folders(folder: Path) -> Iterator[Path]:
    """Yield each folder at or below `folder` that has a run's record or a checkpoint's."""
    for each, _, files in os.walk(folder):
        if {RECORD, DESCRIPTION}.intersection(files):
            yield Path(each)


def _is_run_folder(folder: Path) -> bool:
    if os.path.isfile(folder / RECORD):
        return os.path.isfile(folder / RESULTS) or any(folder.glob("checkpoint_*"))
    return os.path.isfile(folder / DESCRIPTION)


def modules(package: str) -> dict[str, Path]:
    """Return each importable module below `package`, by its dotted name."""
    return {
        name: file for layer in _layers[::-1] for name, file in modules_in(layer, package).items()
    }


def modules_in(layer: Path, package: str) -> dict[str, Path]:
    """Return the modules below `package` in this one workspace, by their dotted names."""
    found: dict[str, Path] = {}
    for folder, subfolders, files in os.walk(layer / package, followlinks=True):
        # envs/ may also hold virtual or conda environments, and models/ someone's trained runs.
        if "pyvenv.cfg" in files or "conda-meta" in subfolders or _is_run_folder(Path(folder)):
            subfolders.clear()
            continue
        subfolders[:] = sorted(name for name in subfolders if "." not in name)
        for file in sorted(Path(folder, name) for name in files):
            is_module = file.suffix == ".py" and "." not in file.stem and file.stem != "__init__"
            if is_module and file.is_file():  # It may be a link to nothing.
                found[".".join(file.relative_to(layer).with_suffix("").parts)] = file
    return found
