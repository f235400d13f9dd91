"""Finding run folders on disk or at a storage URI, and reading their files."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from procgen_kit.checkpoints.files import try_lock
from procgen_kit.errors import InputError
from procgen_kit.layout import FOLDER_NAME, RECORD, RESULTS
from procgen_kit.runs.remote import STORAGE_ERRORS, RemoteFolder, is_uri

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class RunSource:
    """The files of one run."""

    location: str
    """Its path, or its URI without credentials."""
    experiment: str
    entries: frozenset[str]
    """The names of the files and folders directly in it."""
    storage: RemoteFolder | None = None
    prefix: str = ""
    """Its path below `storage`."""

    def read(self, name: str) -> bytes | None:
        """Return a file's contents, or None if the run has no such file."""
        if self.storage:
            is_listed = name.partition("/")[0] in self.entries
            return self.storage.read(self.prefix + name) if is_listed else None
        try:
            return Path(self.location, name).read_bytes()
        except FileNotFoundError:
            return None

    def checkpoints(self) -> list[str]:
        """Return the names of the checkpoint folders, newest first."""
        matches = filter(None, map(FOLDER_NAME.fullmatch, self.entries))
        return [match[0] for match in sorted(matches, key=lambda match: -int(match[1]))]

    def is_live(self) -> bool:
        """Return whether a process on this file system is training the run."""
        with ExitStack() as stack:
            return not self.storage and not try_lock(Path(self.location), stack, shared=True)


def find_sources(locations: Sequence[Location]) -> list[RunSource]:
    """Return each run in or below these folders or URIs, once."""
    found: dict[str, RunSource] = {}
    for location in (os.fspath(each) for each in locations):
        if is_uri(location):
            storage = RemoteFolder(location)
            location, below = storage.uri, list(_in_storage(storage))
        elif (folder := Path(location).expanduser()).is_dir():
            below = list(_on_disk(folder.resolve()))
        else:
            raise InputError(f"{folder}: there is no such folder.")
        if not below:
            raise InputError(f"{location}: there is no run in or below this folder.")
        found |= {source.location: source for source in below}
    return list(found.values())


def _on_disk(top: Path) -> Iterator[RunSource]:
    for folder, subfolders, files in os.walk(top):
        if RECORD in files or RESULTS in files:
            yield RunSource(folder, Path(folder).parent.name, frozenset(subfolders + files))
        subfolders[:] = sorted(
            s for s in subfolders if s[0] != "." and not FOLDER_NAME.fullmatch(s)
        )


def _in_storage(storage: RemoteFolder) -> Iterator[RunSource]:
    try:
        files = [name.split("/") for name in storage.sizes()]
    except STORAGE_ERRORS as error:
        raise InputError(f"{storage.uri} cannot be listed: {error}") from None
    entries: dict[tuple[str, ...], set[str]] = {}
    for parts in files:
        for depth, name in enumerate(parts):
            entries.setdefault(tuple(parts[:depth]), set()).add(name)
    root = storage.uri.partition("?")[0]
    for path, names in sorted(entries.items()):
        if names & {RECORD, RESULTS} and not any(map(FOLDER_NAME.fullmatch, path)):
            location, prefix = "/".join([root, *path]), "".join(f"{part}/" for part in path)
            experiment = PurePosixPath(location).parent.name
            yield RunSource(location, experiment, frozenset(names), storage, prefix)
