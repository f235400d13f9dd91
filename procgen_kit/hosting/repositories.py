"""The entrants' repositories that the host makes, and the SSH keys that open them."""

import shlex
from pathlib import Path

from procgen_kit.checkpoints.files import replace_text
from procgen_kit.hosting.competition import Competition
from procgen_kit.submission.repository import Repository

AUTHORIZED_KEYS = "authorized_keys"
_CONFIG = {
    # A packed tag would lose the file whose time says when it was pushed.
    "receive.autogc": "false",
    "receive.fsckObjects": "true",
    "receive.maxInputSize": "1g",
    "core.fsync": "committed,reference",
}


def make_bare(path: Path) -> Repository:
    """Make a bare repository in a folder that only this user can open. One that exists is kept."""
    if not path.exists():
        path.parent.mkdir(0o700, exist_ok=True)
        draft = path.with_name(f".{path.name}.partial")
        Repository(path.parent).output("init", "--bare", "--template=", "-b", "main", str(draft))
        for key, value in _CONFIG.items():
            Repository(draft).output("config", key, value)
        draft.rename(path)
    return Repository(path)


def make_repositories(competition: Competition) -> None:
    """Make each entrant's repository, and write the lines that let each key reach only its own."""
    lines = []
    for entrant in (each for each in competition.entrants() if not each.repository):
        path = shlex.quote(str(make_bare(Path(competition.url(entrant))).root))
        services = " ".join(
            f"git-{name}\\ *) exec git {name} {path};;" for name in ("upload-pack", "receive-pack")
        )
        script = f"case $SSH_ORIGINAL_COMMAND in {services} esac; echo Only git works here. >&2"
        command = shlex.join(["sh", "-c", f"{script}; exit 1"]).replace('"', '\\"')
        if entrant.ssh_key:
            lines.append(f'restrict,command="{command}" {entrant.ssh_key} {entrant.id}\n')
    replace_text(competition.root / AUTHORIZED_KEYS, "".join(lines))
