"""The user's folder, laid over the default workspace that ships with the engine."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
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
    """The workspace that `folder` is in, or else `folder` itself."""
    for candidate in (folder, *folder.parents):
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


def root() -> Path:
    return _layers[0]


def find_file(relative: str | Path) -> Path | None:
    """The user's file of that name, or else the default workspace's."""
    return next((layer / relative for layer in _layers if (layer / relative).is_file()), None)


def is_users(file: Path) -> bool:
    """Whether `file` is the user's own, rather than the default that it overlays."""
    return len(_layers) == 1 or not any(file.is_relative_to(DEFAULT / p) for p in PACKAGES)


def modules(package: str) -> dict[str, Path]:
    """Each importable module below `package`, by its dotted name."""
    found: dict[str, Path] = {}
    for layer in _layers:
        for folder, subfolders, files in os.walk(layer / package, followlinks=True):
            # A folder called envs/ may hold virtual or conda environments instead of plug-ins.
            if "pyvenv.cfg" in files or "conda-meta" in subfolders:
                subfolders.clear()
                continue
            subfolders[:] = sorted(name for name in subfolders if "." not in name)
            for file in sorted(Path(folder, name) for name in files):
                if file.suffix == ".py" and "." not in file.stem and file.stem != "__init__":
                    name = ".".join(file.relative_to(layer).with_suffix("").parts)
                    found.setdefault(name, file)
    return found
