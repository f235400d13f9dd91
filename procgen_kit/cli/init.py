"""`procgen-kit init`."""

import importlib.metadata
import json
import shlex
import shutil
from pathlib import Path

from procgen_kit.cli import output
from procgen_kit.errors import InputError
from procgen_kit.plugins import workspace
from procgen_kit.submission.secret_files import GITIGNORE_LINES


def init(folder: Path) -> None:
    if taken := [name for name in workspace.CONTENTS if (folder / name).exists()]:
        raise InputError(f"{folder} already has {', '.join(taken)}. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in workspace.CONTENTS:
            source = workspace.DEFAULT / name
            if source.is_dir():
                shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copyfile(source, folder / name)
        for script in ("run.sh", "train.py", "rollout.py"):
            (folder / script).chmod(0o755)
        with (folder / "requirements.txt").open("a") as requirements:
            requirements.write(f"\n# The engine, from where `init` had it.\n{_engine_source()}\n")
        with (folder / ".gitignore").open("a") as ignored:
            lines = (".venv/", "__pycache__/", *GITIGNORE_LINES)
            ignored.write("\n" * bool(ignored.tell()) + "\n".join(lines) + "\n")
    except OSError as error:
        raise InputError(f"cannot make a workspace in {folder}: {error.strerror}.") from None
    output.console.print(f"Made a workspace in {folder}. Next:")
    output.console.print(f"  cd {shlex.quote(str(folder))} && ./run.sh --train")


def _engine_source() -> str:
    """A requirement for this very engine. The name alone would fetch whatever an index holds."""
    origin = importlib.metadata.distribution("procgen-kit").read_text("direct_url.json")
    if origin is None:
        return "# Add where to install it from here, as: procgen-kit @ git+https://..."
    source = json.loads(origin)
    if vcs := source.get("vcs_info"):
        return f"procgen-kit @ {vcs['vcs']}+{source['url']}@{vcs['commit_id']}"
    return f"procgen-kit @ {source['url']}"
