"""A lease on an uploaded run, so that only one machine at a time writes to it.

The holder renews claim.json at the storage URI. It keeps the claim's token in the run's local
folder, where the trial's own process finds it. PyArrow has no conditional write, so two machines
can both take a free claim; the later write wins, and the other machine's next upload fails.
"""

import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from procgen_kit.checkpoints.files import replace_text
from procgen_kit.errors import InputError, RunError
from procgen_kit.runs.remote import STORAGE_ERRORS, RemoteFolder

CLAIM, TOKEN = "claim.json", ".claim"
HEARTBEAT_S, LEASE_S, POLL_S = 10.0, 90.0, 1.0


class Claim(BaseModel):
    format_version: int = 1
    token: str
    host: str
    expires: float
    """In seconds since 1970, and 0 once the claim is released."""


class Claims:
    """The claims of one command. A thread renews them until `stack` closes and releases them."""

    def __init__(self, stack: ExitStack, warn: Callable[[str], None]) -> None:
        self._stack, self._warn = stack, warn
        self._held: list[tuple[RemoteFolder, str]] = []
        self._closing = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="claims", daemon=True)

    def acquire(self, remote: RemoteFolder, folder: Path) -> None:
        """Claim a run. The caller has locked `folder`, so its own earlier claim is a dead one."""
        claim = _read(remote)
        if claim and claim.token != _token(folder):
            self._wait_out(remote, claim)
        token = secrets.token_hex(16)
        replace_text(folder / TOKEN, token)
        _write(remote, token, time.time() + LEASE_S)
        self._held.append((remote, token))
        if len(self._held) == 1:
            self._heartbeat.start()
            self._stack.callback(self._release)

    def _wait_out(self, remote: RemoteFolder, claim: Claim) -> None:
        """Return once `claim` has expired or is released, and refuse if it is renewed."""
        seconds = min(claim.expires - time.time(), LEASE_S)  # The holder's clock may be ahead.
        if seconds > 0:
            self._warn(
                f"{claim.host} has claimed {remote.uri}. Waiting up to {seconds:.0f} s to see"
                " whether it is still training."
            )
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(POLL_S)
            now = _read(remote)
            if not now or not now.expires:
                return
            if now != claim:
                raise InputError(
                    f"{remote.uri} is in use by a run on {now.host} that is still going."
                )

    def _beat(self) -> None:
        while not self._closing.wait(HEARTBEAT_S):
            self._renew(time.time() + LEASE_S)

    def _release(self) -> None:
        self._closing.set()
        self._heartbeat.join()
        self._renew(0)

    def _renew(self, expires: float) -> None:
        for remote, token in list(self._held):
            with suppress(*STORAGE_ERRORS):  # The next upload reports a storage that is down.
                claim = _read(remote)
                if not claim or claim.token == token:
                    _write(remote, token, expires)


def check_claim(remote: RemoteFolder, folder: Path) -> None:
    """Raise a RunError if another machine has claimed the run since `folder` did."""
    claim = _read(remote)
    if claim and claim.token != _token(folder):
        raise RunError(
            f"{claim.host} has taken over {remote.uri}, so nothing more is uploaded from here."
            f" This machine's results are in {folder}."
        )


def _token(folder: Path) -> str | None:
    file = folder / TOKEN
    return file.read_text(errors="replace") if file.exists() else None


def _read(remote: RemoteFolder) -> Claim | None:
    try:
        return Claim.model_validate_json(remote.read(CLAIM))
    except ValidationError:
        return None


def _write(remote: RemoteFolder, token: str, expires: float) -> None:
    claim = Claim(token=token, host=socket.gethostname(), expires=expires)
    remote.write(CLAIM, claim.model_dump_json().encode())
