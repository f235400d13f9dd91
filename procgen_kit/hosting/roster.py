"""The roster: a CSV of entrants, as a spreadsheet saves it."""

import codecs
import csv
import io
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from procgen_kit.errors import InputError, located

_HEADINGS = {
    "name": ("name", "fullname", "entrant", "team", "teamname", "student", "studentname"),
    "first name": ("firstname", "givenname"),
    "last name": ("lastname", "surname", "familyname"),
    "repository": ("repository", "repo", "url", "giturl", "repourl", "repositoryurl", "git"),
    "ssh key": ("sshkey", "key", "publickey", "sshpublickey"),
}
_SSH_KEY = re.compile(r"((?:ssh|ecdsa|sk)-[\w@.-]+ [A-Za-z0-9+/]+=*)(?: .*)?", re.ASCII)


@dataclass(frozen=True)
class Entrant:
    id: str
    """The name in lower case, with hyphens. It names files, and identifies the entrant."""
    name: str
    repository: str = ""
    """A git URL or an absolute path. If it is empty, the host makes the repository."""
    ssh_key: str = ""


def entrant_id(name: str) -> str:
    letters = unicodedata.normalize("NFKC", name).casefold()
    kept = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in letters)
    return "-".join(kept.split())[:50]


def is_local(url: str) -> bool:
    """Return whether git takes `url` for a path, as it does unless a colon precedes any slash."""
    return not re.match(r"[^/]*:", url)


def read_roster(file: Path) -> tuple[list[Entrant], list[str]]:
    """Return the entrants, and the headings of the columns that are not used."""
    with located(file):
        rows = _rows(file)
        headings = rows[0][1] if rows else []
        plain = [re.sub(r"[\W_]", "", heading).lower() for heading in headings]
        columns = {
            column: plain.index(found)
            for column, spellings in _HEADINGS.items()
            if (found := next((each for each in spellings if each in plain), None))
        }
        if not columns.keys() & {"name", "first name", "last name"}:
            raise InputError(
                "its first row should name the columns: `name`, and optionally `repository` and"
                " `ssh key`."
            )
        entrants: list[Entrant] = []
        seen: dict[tuple[str, str], int] = {}
        for number, cells in rows[1:]:
            with located(f"line {number}"):
                if any(cells[len(headings) :]):
                    raise InputError(
                        "has more cells than the first row. Quote a name with a comma."
                    )
                values = {column: "".join(cells[at : at + 1]) for column, at in columns.items()}
                entrants.append(entrant := _entrant(values, file.absolute().parent))
                unique = {"name": entrant.id, "SSH key": entrant.ssh_key}
                unique["repository"] = entrant.repository.rstrip("/").removesuffix(".git")
                for what, value in unique.items():
                    if value and (first := seen.setdefault((what, value), number)) != number:
                        raise InputError(f"has the same {what} as line {first}.")
        if not entrants:
            raise InputError("lists no entrant.")
    return entrants, [h for at, h in enumerate(headings) if h and at not in columns.values()]


def _rows(file: Path) -> list[tuple[int, list[str]]]:
    """Return each row that is not blank, with its line number."""
    try:
        data = file.read_bytes()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError("is a spreadsheet. Save it as CSV.")
    try:
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # Excel's plain "CSV".
    text = re.sub(r"\Asep=.", "", text)
    first_line = re.split(r"[\r\n]", text.lstrip("\r\n"))[0]
    delimiter = max(",;\t", key=first_line.count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [" ".join(cell.split()) for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"is not CSV: {error}.") from None
    return [(number, cells) for number, cells in rows if any(cells)]


def _entrant(values: dict[str, str], folder: Path) -> Entrant:
    parts = (values.get("first name", ""), values.get("last name", ""))
    name = values.get("name") or " ".join(filter(None, parts))
    name = "".join(c for c in name if c.isprintable() or c in "\u200c\u200d")
    if not entrant_id(name):
        raise InputError("needs a name with a letter or a digit.")
    url, key = values.get("repository", ""), values.get("ssh key", "")
    if url.startswith("-") or not url.isprintable():
        raise InputError("its repository is not a git URL or a path.")
    url = url.removeprefix("file://")
    if url and is_local(url):
        url = str((folder / Path(url).expanduser()).resolve())
    if key and url:
        raise InputError("an SSH key is for a repository that the host makes. Leave out one.")
    if not (match := _SSH_KEY.fullmatch(key)) and key:
        raise InputError(
            "its SSH key should be the line of a .pub file, as in `ssh-ed25519 AAAA…`."
        )
    return Entrant(entrant_id(name), name, url, match[1] if match else "")
