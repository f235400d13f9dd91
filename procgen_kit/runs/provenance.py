"""What made a run: the command, the commit and the packages."""

import functools
import importlib.metadata
import platform
import shlex
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from typing import Any

from procgen_kit.credentials import redact
from procgen_kit.plugins import workspace


def this_launch() -> dict[str, Any]:
    """Describe this launch for run.json, with the credentials in its command masked."""
    commit = _git("rev-parse", "HEAD")
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": shlex.join(map(redact, sys.argv)),
        "workspace": str(workspace.root()),
        "commit": commit,
        "uncommitted_changes": bool(_git("status", "--porcelain")) if commit else None,
        "python": platform.python_version(),
        "packages": dict(_packages()),
    }


@functools.cache
def _packages() -> list[tuple[str, str]]:
    packages = dict(map(_name_and_version, importlib.metadata.distributions()))
    return sorted(packages.items(), key=lambda item: str(item[0]).lower())


def _name_and_version(package: importlib.metadata.Distribution) -> tuple[str, str]:
    """Look at the first lines, since `package.name` and `.version` each parse its whole README."""
    first_lines = (package.read_text("METADATA") or "").split("\n", 3)[:3]
    fields = dict(line.strip().partition(": ")[::2] for line in first_lines)
    return fields.get("Name") or package.name, fields.get("Version") or package.version


def _git(*arguments: str) -> str | None:
    if not shutil.which("git"):
        return None
    command = ["git", "--no-optional-locks", "-C", str(workspace.root()), *arguments]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return process.stdout.strip() if process.returncode == 0 else None
