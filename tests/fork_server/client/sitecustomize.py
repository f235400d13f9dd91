"""Python runs this as it starts. It hands `procgen-kit` and Ray's workers to the fork server."""

import contextlib
import json
import os
import signal
import socket
import sys

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_in_a_fork():
    """Have the server run this command line, and return its exit status."""
    request = {"argv": sys.orig_argv, "path": sys.path, "env": dict(os.environ)}
    request |= {"cwd": os.getcwd(), "pid": os.getpid()}
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ["FORK_SERVER"])
    socket.send_fds(connection, [b" "], [0, 1, 2])
    connection.sendall(json.dumps(request).encode() + b"\n")
    replies = connection.makefile()
    pid = int(replies.readline())

    def forward(number, _):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    for number in SIGNALS:
        signal.signal(number, forward)
    return int(replies.readline())


is_worker = "".join(sys.orig_argv[1:2]).endswith(("/start_worker.py", "/default_worker.py"))
if "FORK_SERVER" in os.environ and (is_worker or sys.orig_argv[1:3] == ["-m", "procgen_kit"]):
    status = run_in_a_fork()
    if status < 0:
        for number in SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
