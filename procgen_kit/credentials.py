"""Keeping the credentials that a URI may hold out of messages and stored files."""

import re

MASK = "***"

# An unescaped secret may hold "/", "?", "#" or "@", so the userinfo runs to the last "@" before
# the next URI. It starts with "user:" or "token@", which tells it from an "@" in a path.
_USERINFO = re.compile(r"(?<=://)(?:[^\s/:\"]*:(?!//)(?:(?!://)\S)*|(?:(?!://)[^\s/\"])+)@")
_URI = re.compile(r"://\S+")
_SECRET_PARAMETER = re.compile(
    r"([?&;][\w.-]*(?:key|secret|token|pass|pwd|sig|credential|auth)[\w.-]*=)[^\s&\"']+",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    """Mask the userinfo and the secret query values of every URI in `text`."""
    text = _USERINFO.sub(f"{MASK}@", text)
    return _URI.sub(lambda uri: _SECRET_PARAMETER.sub(rf"\1{MASK}", uri[0]), text)
