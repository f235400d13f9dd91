"""PBT's exploit step: handing one run's checkpoint to another."""

import shutil
from pathlib import Path

from procgen_kit.checkpoints.checkpoint import Checkpoint, Snapshot
from procgen_kit.checkpoints.search import numbered

_INHERITED = ".inherited"


def bequeath(donor: Path, heir: Path) -> None:
    """Copy the donor's newest checkpoint, which it may prune before the heir restarts."""
    for _ in range(3):
        discard_inheritance(heir)
        try:
            shutil.copytree(numbered(donor)[0], heir / _INHERITED)
        except OSError:  # It was dropped just now.
            continue
        return
    shutil.copytree(numbered(donor)[0], heir / _INHERITED, dirs_exist_ok=True)


def with_inheritance(own: Snapshot, heir: Path) -> Snapshot:
    """Return the donor's snapshot, with the heir's own episode count and random state."""
    given = Checkpoint.open(heir / _INHERITED).snapshot()
    given.state["random"] = own.state["random"]
    given.state["episodes"]["total"] = own.state["episodes"]["total"]
    return given


def discard_inheritance(heir: Path) -> None:
    shutil.rmtree(heir / _INHERITED, ignore_errors=True)
