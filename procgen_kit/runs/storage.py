"""Keeping a copy of a run's folder at a storage URI, such as s3://bucket/results.

A run always works in a local folder, because object stores can neither rename nor append.
"""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from pyarrow import ArrowException, fs

from procgen_kit.checkpoints.checkpoint import DESCRIPTION, FOLDER_NAME
from procgen_kit.errors import InputError

STORAGE_ERRORS = (OSError, ArrowException)


def is_uri(location: str) -> bool:
    return "://" in location


class Storage:
    """A folder at any URI that Ray takes, which is any that PyArrow does."""

    def __init__(self, uri: str, *below: str) -> None:
        self.uri = "/".join([uri.rstrip("/"), *below])
        try:
            self._files, root = fs.FileSystem.from_uri(uri if is_uri(uri) else Path(uri).absolute())
        except STORAGE_ERRORS as error:
            raise InputError(f"{uri} is not a storage URI that can be used: {error}") from None
        self._root = "/".join([root.rstrip("/"), *below])

    def check_writable(self) -> None:
        try:
            self._files.create_dir(self._root)
        except STORAGE_ERRORS as error:
            raise InputError(f"results cannot be written to {self.uri}: {error}") from None

    def upload(self, folder: Path) -> None:
        """New checkpoints go up before old ones are deleted, each with its description last."""
        there = self._sizes()
        files = [path for path in folder.rglob("*") if path.is_file()]
        for file in sorted(files, key=lambda path: (path.name == DESCRIPTION, path)):
            name = file.relative_to(folder)
            is_checkpoint = len(name.parts) > 1
            if name.parts[0].startswith(".") or (
                is_checkpoint and self._has(folder, name.parent, there)
            ):
                continue
            self._files.create_dir(f"{self._root}/{name.parent}".removesuffix("/."))
            with file.open("rb") as source, self._open_to_write(name) as target:
                shutil.copyfileobj(source, target)
        for top in {Path(name).parts[0] for name in there}:
            if FOLDER_NAME.fullmatch(top) and not (folder / top).exists():
                self._files.delete_dir(f"{self._root}/{top}")

    def download(self, folder: Path) -> None:
        """Fetch each subfolder that `folder` lacks, or that has come further elsewhere."""
        try:
            there = self._sizes()
            for top in sorted({Path(name).parts[0] for name in there}):
                names = [name for name in there if Path(name).parts[0] == top]
                if (folder / top).exists() and _newest(names) <= _newest(
                    map(str, (folder / top).iterdir())
                ):
                    continue
                folder.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=folder, prefix=".") as draft:
                    for name in names:
                        self._fetch(name, Path(draft, name))
                    for name in sorted(names, key=lambda name: name.endswith(".json")):
                        (folder / name).parent.mkdir(parents=True, exist_ok=True)
                        Path(draft, name).replace(folder / name)
        except STORAGE_ERRORS as error:
            raise InputError(f"{self.uri} cannot be fetched: {error}") from None

    def _has(self, folder: Path, checkpoint: Path, there: dict[str, int]) -> bool:
        name = f"{checkpoint}/{DESCRIPTION}"
        if name not in there or not (folder / name).exists():
            return False
        with self._files.open_input_stream(f"{self._root}/{name}", compression=None) as stream:
            return bool(stream.read() == (folder / name).read_bytes())

    def _sizes(self) -> dict[str, int]:
        found = self._files.get_file_info(fs.FileSelector(self._root, True, recursive=True))
        return {
            each.path.removeprefix(f"{self._root}/"): each.size for each in found if each.is_file
        }

    def _open_to_write(self, name: Path) -> Any:
        return self._files.open_output_stream(f"{self._root}/{name}", compression=None)

    def _fetch(self, name: str, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        source = self._files.open_input_stream(f"{self._root}/{name}", compression=None)
        with source, file.open("wb") as target:
            shutil.copyfileobj(source, target)


def _newest(paths: Any) -> int:
    matches = (FOLDER_NAME.fullmatch(part) for path in paths for part in Path(path).parts[-2:])
    return max((int(match[1]) for match in matches if match), default=-1)
