"""The user's folder, laid over the default workspace that ships with the engine."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGES = ("algorithms", "models", "envs", "preprocessors")
CONTENTS = (
    *PACKAGES,
    *("experiments", "callbacks.py", "run.sh", "train.py", "rollout.py", "requirements.txt"),
    *("aicrowd.json", "Dockerfile", ".dockerignore"),
)
"""What the wheel carries, and `procgen-kit init` copies."""

_ENGINE = Path(__file__).resolve().parents[1]
# A wheel carries the default workspace inside the package. A checkout is the default workspace.
_BUNDLED = _ENGINE / "default_workspace"
DEFAULT = _BUNDLED if _BUNDLED.is_dir() else _ENGINE.parent

_layers: list[Path] = []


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
    """Make `models`, `envs` and `algorithms` import from `folder` first. False if they did."""
    wanted = list(dict.fromkeys([folder.resolve(), DEFAULT]))
    if wanted == _layers:
        return False
    _layers[:] = wanted
    for name in list(sys.modules):
        if name.partition(".")[0] in (*PACKAGES, "callbacks"):
            del sys.modules[name]
    for package in PACKAGES:
        spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(layer / package) for layer in _layers]
        sys.modules[package] = importlib.util.module_from_spec(spec)
    if str(_layers[0]) not in sys.path:
        sys.path.append(str(_layers[0]))  # For the user's helper modules.
    importlib.invalidate_caches()
    return True


def is_active() -> bool:
    return bool(_layers)


def root() -> Path:
    return _layers[0]


def find_file(relative: str | Path) -> Path | None:
    """The user's file of that name, or else the default workspace's."""
    return next((layer / relative for layer in _layers if (layer / relative).is_file()), None)


def is_users(file: Path) -> bool:
    """Whether `file` is the user's own, rather than the default that it overlays."""
    return len(_layers) == 1 or not any(file.is_relative_to(DEFAULT / p) for p in PACKAGES)


def has_imported(module: str) -> bool:
    """Return whether `module` is a loaded plug-in file, or a helper module of the workspace."""
    top, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None)
    if not file or top == _ENGINE.name:
        return False
    is_helper = any(
        Path(file).is_relative_to(layer / place)
        for layer in _layers
        for place in (top, f"{top}.py")
    )
    return top in PACKAGES or is_helper


def is_plugin_module(module: str) -> bool:
    """Return whether `module` is one of the plug-in files, or a package that holds one."""
    top = module.partition(".")[0]
    return top in PACKAGES and (
        module in sys.modules or any(f"{name}.".startswith(f"{module}.") for name in modules(top))
    )


def run_folders(folder: Path) -> Iterator[Path]:
    """Yield each folder at or below `folder` that has a run's record or a checkpoint's."""
    for each, _, files in os.walk(folder):
        if {"run.json", "checkpoint.json"}.intersection(files):
            yield Path(each)


def _is_run_folder(folder: Path) -> bool:
    if os.path.isfile(folder / "run.json"):
        return os.path.isfile(folder / "result.json") or any(folder.glob("checkpoint_*"))
    return os.path.isfile(folder / "checkpoint.json")


def modules(package: str) -> dict[str, Path]:
    """Each importable module below `package`, by its dotted name."""
    found: dict[str, Path] = {}
    for layer in _layers:
        for folder, subfolders, files in os.walk(layer / package, followlinks=True):
            # envs/ may also hold virtual or conda environments, and models/ someone's trained runs.
            if "pyvenv.cfg" in files or "conda-meta" in subfolders or _is_run_folder(Path(folder)):
                subfolders.clear()
                continue
            subfolders[:] = sorted(name for name in subfolders if "." not in name)
            for file in sorted(Path(folder, name) for name in files):
                if file.suffix == ".py" and "." not in file.stem and file.stem != "__init__":
                    name = ".".join(file.relative_to(layer).with_suffix("").parts)
                    found.setdefault(name, file)
    return found
