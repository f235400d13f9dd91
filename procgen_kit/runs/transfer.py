"""Copying one run to and from its storage, so that neither side ends up with less than it had."""

import json
import math
import re
import shutil
import tempfile
from pathlib import Path

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.checkpoints.search import numbered
from procgen_kit.layout import (
    DESCRIPTION,
    ERROR,
    FOLDER_NAME,
    POLICY,
    RECORD,
    RESULTS,
    SUPERSEDED,
    TABLE,
)
from procgen_kit.runs.claims import CLAIM, check_claim
from procgen_kit.runs.remote import RemoteFolder
from procgen_kit.runs.repair import (
    BEST_FOLDER_NAME,
    contents,
    is_checkpoint,
    set_aside,
    superseded_place,
    valid,
)
from procgen_kit.runs.result_files import (
    merge_results,
    read_results,
    readable_results,
    replace_results,
    results_text,
    superseded_name,
    table_text,
)

_NOT_COPIED_AS_THEY_ARE = (RESULTS, TABLE, CLAIM, ERROR)

Rank = tuple[float, float]
"""A best checkpoint's score, and when it was written."""


class _Transfer:
    def __init__(
        self, remote: RemoteFolder, folder: Path, sizes: dict[str, int], prefix: str = ""
    ) -> None:
        """`sizes` lists the files of `remote`, in which the run's names start with `prefix`."""
        self._remote, self._folder, self._prefix = remote, folder, prefix
        self._sizes = {n.removeprefix(prefix): s for n, s in sizes.items() if n.startswith(prefix)}

    def _read(self, name: str) -> bytes:
        return self._remote.read(self._prefix + name) if name in self._sizes else b""

    def _remote_checkpoints(self, kind: re.Pattern[str] = FOLDER_NAME) -> set[str]:
        return set(filter(kind.fullmatch, (name.partition("/")[0] for name in self._sizes)))

    def _remote_rank(self, best: str) -> Rank:
        return _rank(self._read(f"{best}/{DESCRIPTION}"))

    def _local_best(self) -> tuple[Rank, Path | None]:
        """Return the valid best checkpoint here, with its rank."""
        folders = (f for f in self._folder.iterdir() if BEST_FOLDER_NAME.fullmatch(f.name))
        ranked = ((_rank(contents(f / DESCRIPTION)), f) for f in folders if valid(f))
        return max(ranked, default=(_rank(b""), None))

    def _remote_files(self, checkpoint: str) -> list[str]:
        return [name for name in self._sizes if name.startswith(f"{checkpoint}/")]

    def _has_same_description(self, name: str) -> bool:
        local = contents(self._folder / name / DESCRIPTION)
        return bool(local) and local == self._read(f"{name}/{DESCRIPTION}")


class Upload(_Transfer):
    """Sends results, then checkpoints, and only then deletes what pruning has dropped."""

    def run(self) -> None:
        check_claim(self._remote, self._folder)
        self._send_other_files()
        self._send_results()
        checkpoints = numbered(self._folder)
        for checkpoint in checkpoints:
            self._send_checkpoint(checkpoint)
        if outdated := self._outdated(checkpoints) + self._send_best():
            check_claim(self._remote, self._folder)  # Sending may have taken a long time.
            for name in outdated:
                self._remote.delete_folder(name)
        if ERROR in self._sizes and not (self._folder / ERROR).exists():
            self._remote.delete_file(ERROR)

    def _send(self, name: str) -> None:
        self._remote.send(name, self._folder / name)
        self._sizes[name] = (self._folder / name).stat().st_size

    def _send_other_files(self) -> None:
        for top in sorted(self._folder.iterdir()):
            if top.name[0] == "." or is_checkpoint(top.name):
                continue
            for file in sorted(top.rglob("[!.]*")) if top.is_dir() else [top]:
                name = file.relative_to(self._folder).as_posix()
                if not file.is_file() or name in _NOT_COPIED_AS_THEY_ARE:
                    continue
                if name.startswith((f"{SUPERSEDED}/", "events.out.")):  # These can only grow.
                    is_due = file.stat().st_size > self._sizes.get(name, 0)
                else:
                    is_due = _is_json(file) if file.suffix == ".json" else file.stat().st_size > 0
                if is_due:
                    self._send(name)

    def _send_results(self) -> None:
        stored = readable_results(self._read(RESULTS))
        rows, displaced = merge_results(read_results(self._folder), stored)
        if displaced:
            self._remote.write(superseded_name(displaced), results_text(displaced).encode())
        if rows != stored:
            self._remote.write(TABLE, table_text(rows).encode())
            self._remote.write(RESULTS, results_text(rows).encode())

    def _send_checkpoint(self, folder: Path) -> None:
        name, description = folder.name, f"{folder.name}/{DESCRIPTION}"
        files = {f"{name}/{file.name}": file.stat().st_size for file in folder.iterdir()}
        is_same = self._has_same_description(name)
        if is_same and files.items() <= self._sizes.items():
            return
        # A valid policy alone is worth sending only where it replaces nothing.
        if not (valid(folder) if description in self._sizes else valid(folder, POLICY)):
            return
        if description in self._sizes and not is_same:  # It is from another attempt.
            check_claim(self._remote, self._folder)
            place = superseded_place(name, self._read(description))
            for file in self._remote_files(name):
                self._remote.copy(file, place + file.removeprefix(name))
        for file in sorted(files, key=lambda file: file == description):
            self._send(file)

    def _send_best(self) -> list[str]:
        """Send the best checkpoint, and list the remote ones that it has beaten."""
        rank, best = self._local_best()
        if not best or self._remote_rank(best.name) > rank:
            return []
        self._send_checkpoint(best)
        rivals = self._remote_checkpoints(BEST_FOLDER_NAME)
        return [name for name in sorted(rivals) if self._remote_rank(name) < rank]

    def _outdated(self, local: list[Path]) -> list[str]:
        """List the remote checkpoints that are superseded, or beyond `keep_checkpoints_num`."""
        remote = self._remote_checkpoints()
        gone = remote - {folder.name for folder in local}
        newest = next(filter(None, map(valid, local)), None) if gone else None
        if not newest or not self._has_same_description(newest.folder.name):
            return []
        last = _number(newest.folder.name)
        complete = (n for n in remote if f"{n}/{DESCRIPTION}" in self._sizes and _number(n) <= last)
        keep = newest.description.experiment.get("keep_checkpoints_num")
        kept = sorted(complete, key=_number, reverse=True)[:keep]
        return [
            name
            for name in sorted(gone.difference(kept))
            if _number(name) < last or self._is_superseded(name)
        ]

    def _is_superseded(self, name: str) -> bool:
        place = superseded_place(name, self._read(f"{name}/{DESCRIPTION}"))
        return all(
            self._sizes.get(place + file.removeprefix(name), -1) >= self._sizes[file]
            for file in self._remote_files(name)
        )


class Download(_Transfer):
    """Fetches the newest valid checkpoint unless it is here, the best one, and the results."""

    def run(self) -> None:
        # These come first, so that a kill cannot leave a checkpoint without its run.json.
        self._fetch_other_files(only_missing=True)
        newest, is_fetched = self._newest_valid()
        local, remote = read_results(self._folder), readable_results(self._read(RESULTS))
        # Two machines may have gone on from one checkpoint. The one that got further wins.
        is_ahead = newest is not None and not self._has_same_description(newest.folder.name)
        lacks_newest = newest is not None and newest.description.result not in local
        remote_wins = not is_ahead and (is_fetched or len(remote) > len(local) or lacks_newest)
        rows, displaced = merge_results(*((remote, local) if remote_wins else (local, remote)))
        if remote_wins:
            self._fetch_other_files(only_missing=False)
            for folder in numbered(self._folder) if displaced else ():
                checkpoint = valid(folder, POLICY)
                if (
                    checkpoint
                    and checkpoint != newest
                    and checkpoint.description.result in displaced
                ):
                    set_aside(folder)
        if rows != local:
            replace_results(self._folder, rows, displaced)
        self._fetch_best()

    def _newest_valid(self) -> tuple[Checkpoint | None, bool]:
        """Return the newest checkpoint that is valid on either side, and if it was fetched."""
        names = self._remote_checkpoints() | {each.name for each in numbered(self._folder)}
        for name in sorted(names, key=_number, reverse=True):
            if checkpoint := valid(self._folder / name):
                return checkpoint, False
            if checkpoint := self._fetch_checkpoint(name):
                return checkpoint, True
        return None, False

    def _fetch_checkpoint(self, name: str) -> Checkpoint | None:
        """Replace a damaged or missing checkpoint, if the remote one is better."""
        if f"{name}/{DESCRIPTION}" not in self._sizes:  # Its upload was cut short.
            return None
        local = self._folder / name
        with tempfile.TemporaryDirectory(".partial", ".checkpoint_", self._folder) as drafts:
            for file in self._remote_files(name):
                self._remote.fetch(self._prefix + file, Path(drafts, file))
            fetched = Path(drafts, name)
            is_valid = bool(valid(fetched))
            if local.exists():
                if not is_valid and (valid(local, POLICY) or not valid(fetched, POLICY)):
                    return None
                if is_valid and self._has_same_description(name):
                    shutil.rmtree(local)
                else:
                    set_aside(local)
            fetched.rename(local)
        return Checkpoint.open(local) if is_valid else None

    def _fetch_best(self) -> None:
        rank, local = self._local_best()
        remote = ((self._remote_rank(n), n) for n in self._remote_checkpoints(BEST_FOLDER_NAME))
        for remote_rank, name in sorted(remote, reverse=True):
            if remote_rank > rank and self._fetch_checkpoint(name):
                if local and local.name != name:
                    set_aside(local)
                return

    def _fetch_other_files(self, *, only_missing: bool) -> None:
        for name, size in self._sizes.items():
            top, file = name.partition("/")[0], self._folder / name
            if top in (*_NOT_COPIED_AS_THEY_ARE, SUPERSEDED) or is_checkpoint(top):
                continue
            if name == RECORD:
                is_due = _launches(self._read(name)) > _launches(contents(file))
            elif name.startswith("events.out."):
                is_due = size > (file.stat().st_size if file.exists() else 0)
            else:
                is_due = size > 0 and not (only_missing and file.exists())
            if is_due:
                self._remote.fetch(self._prefix + name, file)


def _number(checkpoint: str) -> int:
    return int(checkpoint.removeprefix("checkpoint_"))


def _rank(description: bytes) -> Rank:
    try:
        values = json.loads(description)
        return float(values["result"]["best"]["value"]), float(values["created"])
    except (ValueError, LookupError, TypeError):
        return -math.inf, -math.inf


def _is_json(file: Path) -> bool:
    try:
        json.loads(contents(file))
    except ValueError:
        return False
    return True


def _launches(record: bytes) -> int:
    try:
        return len(json.loads(record)["launches"])
    except (ValueError, LookupError, TypeError):
        return -1
