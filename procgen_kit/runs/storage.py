"""Keeping a copy of a run's folder at a storage URI, such as s3://bucket/results.

A run always works in a local folder, because object stores can neither rename nor append.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from procgen_kit.checkpoints.files import try_lock
from procgen_kit.errors import InputError
from procgen_kit.layout import FOLDER_NAME, RECORD, SUPERSEDED
from procgen_kit.runs.remote import STORAGE_ERRORS, RemoteFolder
from procgen_kit.runs.transfer import Download, Upload


class Storage(RemoteFolder):
    """One run, or a folder above some, at a storage URI."""

    def check_writable(self) -> None:
        with self.refusing("cannot be written to"):
            self.create()

    def upload(self, folder: Path) -> None:
        """Send a run's folder. A RunError says that another machine has taken the run over."""
        Upload(self, folder, self.sizes()).run()

    def download(self, folder: Path) -> None:
        """Fetch the newest valid checkpoint, the best one and the results of each run."""
        with self.refusing("cannot be fetched"):
            sizes = self.sizes()
            runs = {run for name in sizes if (run := _run_of(name)) is not None}
            for prefix in sorted(runs):
                (folder / prefix).mkdir(parents=True, exist_ok=True)
                with ExitStack() as stack:
                    if try_lock(folder / prefix, stack):  # Otherwise it is training here.
                        Download(self, folder / prefix, sizes, prefix).run()
            for name in sizes:  # Such as a checkpoint that was copied out of its run.
                if not name.startswith(tuple(runs)) and not (folder / name).exists():
                    self.fetch(name, folder / name)

    @contextmanager
    def refusing(self, problem: str) -> Iterator[None]:
        """Turn a storage error into an InputError."""
        try:
            yield
        except STORAGE_ERRORS as error:
            raise InputError(f"{self.uri} {problem}: {error}") from None


def _run_of(name: str) -> str | None:
    """Return the prefix of the run that a run.json, or a checkpoint's file, belongs to."""
    *parents, file = name.split("/")
    if parents and FOLDER_NAME.fullmatch(parents[-1]) and parents[-3:-2] != [SUPERSEDED]:
        parents.pop()
    elif file != RECORD:
        return None
    return "".join(f"{parent}/" for parent in parents)
