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

_EXAMPLES = {
    "algorithms/new_loss.py": "examples/new_loss.py",
    "envs/new_env.py": "examples/new_env.py",
}
_LEFT_OUT = (*workspace.PACKAGES, "examples")
_COPIED = {
    name: name for name in (*workspace.CONTENTS, *workspace.EDITABLE) if name not in _LEFT_OUT
} | _EXAMPLES
"""Each path of a new workspace, and its source in the default one."""


def init(folder: Path) -> None:
    """Write the scripts, the experiments and a few examples. The library stays in the package."""
    tops = dict.fromkeys(Path(name).parts[0] for name in _COPIED)
    if taken := [name for name in tops if (folder / name).exists()]:
        raise InputError(f"{folder} already has {', '.join(taken)}. Choose another folder.")
    try:
        for name, shipped in _COPIED.items():
            source, target = workspace.DEFAULT / shipped, folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, target)
            else:
                shutil.copyfile(source, target)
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
    """Return a requirement for the installed engine. Its name alone could fetch another package."""
    origin = importlib.metadata.distribution("procgen-kit").read_text("direct_url.json")
    if origin is None:
        return "# Add where to install it from here, as: procgen-kit @ git+https://..."
    source = json.loads(origin)
    if vcs := source.get("vcs_info"):
        return f"procgen-kit @ {vcs['vcs']}+{source['url']}@{vcs['commit_id']}"
    return f"procgen-kit @ {source['url']}"
