"""Writing a report's page, and its tables and plots beside it, without replacing a user's files.

The page lists the SHA-256 of each file that was written beside it. Only a file that still has one
of those digests is replaced or removed by the next report of that name.
"""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from procgen_kit.errors import InputError, RunError

_LISTED_DIGESTS = re.compile(rb'<meta name="procgen-kit-files" content="([0-9a-f ]*)">')


class ReportFiles:
    """The files of one report. The constructor refuses to go on if one is in the way."""

    def __init__(self, page: Path, attachments: Mapping[str, bytes | None]) -> None:
        """`attachments` maps each possible end of a file name to its contents, or to None."""
        self._page = page
        paths = {page.with_name(page.stem + end): data for end, data in attachments.items()}
        self._contents = {path: data for path, data in paths.items() if data is not None}
        self.digests = [hashlib.sha256(data).hexdigest() for data in self._contents.values()]

        listed = _LISTED_DIGESTS.search(_read(page) or b"")
        known = {*self.digests, *(listed[1].decode().split() if listed else ())}
        self._replaceable = [
            path
            for path in paths
            if not path.is_symlink()
            and (data := _read(path)) is not None
            and hashlib.sha256(data).hexdigest() in known
        ]
        taken = (path for path in self._contents if os.path.lexists(path))
        if names := [str(path) for path in taken if path not in self._replaceable]:
            raise InputError(
                f"--out: the report would replace {', '.join(names)}, which it did not write or"
                " which has changed since. Choose another name, or move what is in the way."
            )

    def write(self, html: str) -> list[Path]:
        """Write the page and its attachments, and return their paths with the page first."""
        files = {self._page: html.encode(errors="replace")} | self._contents
        try:
            for path in self._replaceable:  # Also a plot that this report no longer has.
                path.unlink(missing_ok=True)
            for path, contents in files.items():
                path.write_bytes(contents)
        except OSError as error:
            raise RunError(f"cannot write {path}: {error.strerror}.") from None
        return list(files)


def _read(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() and os.access(file, os.R_OK) else None
