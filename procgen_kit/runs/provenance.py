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
    packages = {package.name: package.version for package in importlib.metadata.distributions()}
    return sorted(packages.items(), key=lambda item: str(item[0]).lower())


def _git(*arguments: str) -> str | None:
    if not shutil.which("git"):
        return None
    command = ["git", "--no-optional-locks", "-C", str(workspace.root()), *arguments]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return process.stdout.strip() if process.returncode == 0 else None
