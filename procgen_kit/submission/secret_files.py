"""Files that by convention hold credentials, and so belong in no commit and no image."""

from fnmatch import fnmatchcase
from pathlib import PurePath

_SECRETS = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".git-credentials"),
    *(".aws", ".ssh", "credentials.json", "*.pem", "*.key"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"),
)
_TEMPLATES = (".env.example", ".env.sample", ".env.template")
GITIGNORE_LINES = (*_SECRETS, *(f"!{name}" for name in _TEMPLATES))


def is_secret(path: PurePath) -> bool:
    """Return whether `GITIGNORE_LINES` would ignore this path, relative to the workspace."""
    names = (name for name in path.parts if name not in _TEMPLATES)
    return any(fnmatchcase(name, pattern) for name in names for pattern in _SECRETS)
