"""A fork server, which spares the tests' commands and Ray workers from importing torch and Ray.

The imports take far longer than a tiny training run. So a process whose environment comes from
`ForkServer.environment` stops in `client/sitecustomize.py`, and has a fork of `server.py` run its
command line. It stays behind as a proxy, which passes on signals and the exit status.

Tests of start-up itself, of process groups and of what gets imported start real processes.
"""

import atexit
import contextlib
import functools
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

HERE = Path(__file__).parent


class ForkServer(contextlib.AbstractContextManager):
    def __init__(self, env=None):
        self._folder = tempfile.TemporaryDirectory(prefix="forks-", dir="/tmp")  # A short path.
        self._address = Path(self._folder.name, "socket")
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self._address))
            listener.listen()
            self._process = subprocess.Popen(
                [sys.executable, "-P", HERE / "server.py", str(listener.fileno())],
                env=os.environ | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
            )

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()

    @property
    def environment(self):
        """The variables that send a process, and those that it starts, to this server."""
        path = filter(None, [os.environ.get("PYTHONPATH"), str(HERE / "client")])
        return {"PYTHONPATH": os.pathsep.join(path), "FORK_SERVER": str(self._address)}

    def descendants(self, process):
        """Return the processes below `process`, with each fork counted as its proxy's child."""
        found = []
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
            found += process.children()
            found.append(psutil.Process(int(os.readlink(self._address.parent / str(process.pid)))))
        return found + [each for child in found for each in self.descendants(child)]


@functools.cache
def shared_server():
    """Return the server of this test process, which starts when it is first wanted."""
    atexit.register((server := ForkServer()).__exit__)
    return server
