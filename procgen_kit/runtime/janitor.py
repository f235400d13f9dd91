"""A script that clears up after a launch, however the launch ends.

It reads the ids of Ray's daemons, each of which leads a session, until the command closes the pipe
or dies. Then it ends what is left of those sessions, and removes the scratch folder. Ray's agents
would otherwise linger for a minute after a SIGKILL.
"""

import contextlib
import os
import shutil
import signal
import sys

import psutil

if __name__ == "__main__":
    sessions = set(map(int, sys.stdin))
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) in sessions:
                os.kill(pid, signal.SIGKILL)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
