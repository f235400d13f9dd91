"""Writing a report's tables and plots without replacing a user's files.

An index, which is the page or a hidden file among the figures, lists the SHA-256 of each file that
was written beside it. The next report replaces or removes only files that still have one of those.
"""

import csv
import hashlib
import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from procgen_kit.errors import InputError, RunError

_LISTED_DIGESTS = re.compile(rb'<meta name="procgen-kit-files" content="([0-9a-f ]*)">')


class ReportFiles:
    """The files of one report. The constructor refuses to go on if one is in the way."""

    def __init__(self, index: Path, attachments: Mapping[str, bytes | None], flag: str) -> None:
        """`attachments` maps each file name that such a report may have to its contents or None."""
        self._index = index
        paths = {index.with_name(name): data for name, data in attachments.items()}
        self._contents = {path: data for path, data in paths.items() if data is not None}
        self.digests = [hashlib.sha256(data).hexdigest() for data in self._contents.values()]

        listed = _LISTED_DIGESTS.search(_read(index) or b"")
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
                f"{flag}: the report would replace {', '.join(names)}, which it did not write or"
                " which has changed since. Choose another name, or move what is in the way."
            )

    def write(self, page: str | None = None) -> list[Path]:
        """Write the files and return their paths, index first. A `page` must list `digests`."""
        index = page or f'<meta name="procgen-kit-files" content="{" ".join(self.digests)}">\n'
        files = {self._index: index.encode(errors="replace")} | self._contents
        try:
            for path in self._replaceable:  # Also a plot that this report no longer has.
                path.unlink(missing_ok=True)
            for path, contents in files.items():
                path.write_bytes(contents)
        except OSError as error:
            raise RunError(f"cannot write {path}: {error.strerror}.") from None
        return list(files)


def csv_bytes(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """Return a CSV file. Text that a spreadsheet would take for a formula gets a leading `'`."""

    def as_text(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    csv.writer(text).writerows([list(rows[0]), *(map(as_text, row.values()) for row in rows)])
    return text.getvalue().encode(errors="replace")


def _read(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() and os.access(file, os.R_OK) else None
