"""Reading and writing the files below a storage URI, through PyArrow."""

import io
import secrets
import shutil
from pathlib import Path
from typing import BinaryIO

from pyarrow import ArrowException, fs

from procgen_kit.credentials import MASK, redact
from procgen_kit.errors import InputError

STORAGE_ERRORS = (OSError, ArrowException)
_OBJECT_STORES = ("s3", "gcs", "abfs")
_READS = 3


def is_uri(location: str) -> bool:
    return "://" in location


def escaped(uri: str) -> str:
    """Escape what PyArrow would drop: a fragment, and the query of a file:// URI."""
    uri = uri.replace("#", "%23")
    return uri.replace("?", "%3F") if uri.startswith("file://") else uri


class RemoteFolder:
    """A folder at any URI that Ray takes, which is any that PyArrow does."""

    def __init__(self, uri: str, *below: str) -> None:
        shown = redact(uri)
        base, mark, query = (shown, "", "") if uri.startswith("file://") else shown.partition("?")
        self.uri = "/".join([base.rstrip("/"), *below]) + mark + query
        """With its credentials masked, for messages."""
        if f"://{MASK}@" in uri or f"={MASK}" in uri:
            raise InputError(f"{shown} was stored without its credentials. Give --upload-dir.")
        try:
            self._files, root = fs.FileSystem.from_uri(
                escaped(uri) if is_uri(uri) else Path(uri).absolute()
            )
        except STORAGE_ERRORS as error:
            # PyArrow quotes parts of the URI, which `redact` could not recognise.
            cause = error if shown == uri else "check it, and write '/' in a secret as %2F."
            raise InputError(f"{shown} is not a storage URI that can be used: {cause}") from None
        self._root = "/".join([root.rstrip("/"), *below])

    def create(self) -> None:
        self._files.create_dir(self._root)

    def sizes(self) -> dict[str, int]:
        """List all files but hidden ones, by their paths below this folder."""
        found = self._files.get_file_info(fs.FileSelector(self._root, True, recursive=True))
        sizes = {f.path.removeprefix(f"{self._root}/"): f.size for f in found if f.is_file}
        # This also leaves out a name that would lead out of the folder that it is fetched into.
        return {
            n: size for n, size in sizes.items() if all(p and p[0] != "." for p in n.split("/"))
        }

    def read(self, name: str) -> bytes:
        """Return a file's contents, which are empty if it is missing."""
        # PyArrow asks an object store for the size first, so a file that another machine replaces
        # just then, as it does a claim, comes back cut short.
        for _ in range(_READS):
            data = self._read_once(name)
            if len(data) == (self._files.get_file_info(self._path(name)).size or 0):
                break
        return data

    def fetch(self, name: str, file: Path) -> None:
        """Copy a file here. It appears whole or not at all."""
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{file.name}.partial")
        try:
            source = self._files.open_input_stream(self._path(name), compression=None)
            with source, draft.open("wb") as target:
                shutil.copyfileobj(source, target)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)

    def write(self, name: str, data: bytes) -> None:
        self._write(name, io.BytesIO(data))

    def send(self, name: str, file: Path) -> None:
        with file.open("rb") as source:
            self._write(name, source)

    def copy(self, name: str, to: str) -> None:
        self._make_parent(to)
        self._files.copy_file(self._path(name), self._path(to))

    def delete_file(self, name: str) -> None:
        self._files.delete_file(self._path(name))

    def delete_folder(self, name: str) -> None:
        self._files.delete_dir(self._path(name))

    def _read_once(self, name: str) -> bytes:
        try:
            with self._files.open_input_stream(self._path(name), compression=None) as stream:
                return bytes(stream.read())
        except FileNotFoundError:
            return b""

    def _write(self, name: str, source: BinaryIO) -> None:
        """Replace a file atomically: an object store does so itself, and others can rename."""
        self._make_parent(name)
        path = draft = self._path(name)
        if self._files.type_name not in _OBJECT_STORES:
            draft = f"{path.rpartition('/')[0]}/.{secrets.token_hex(8)}.partial"
        with self._files.open_output_stream(draft, compression=None) as target:
            shutil.copyfileobj(source, target)
        if draft != path:
            self._files.move(draft, path)

    def _make_parent(self, name: str) -> None:
        if self._files.type_name not in _OBJECT_STORES:
            self._files.create_dir(self._path(name).rpartition("/")[0])

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"
