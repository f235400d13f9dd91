"""Imports torch, Ray and the engine, and then runs each client's command line in a fork."""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import threading
from pathlib import Path

from procgen_kit.runtime.settings import apply_ray_settings
from procgen_kit.subprocesses import end_with_parent

MODULES = ("torch._dynamo", "procgen_kit.rllib.tuning", "procgen_kit.rllib.stock", "typer")


def accept(listener):
    """Fork for each connection, and return it in the fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()


def supervise(connection, pid, link):
    """Tell the proxy the fork's id and then its exit status. If the proxy dies, kill the fork."""

    def end_with_proxy():
        try:
            connection.recv(1)
        finally:
            os.kill(pid, signal.SIGKILL)

    try:
        link.symlink_to(str(pid))
        threading.Thread(target=end_with_proxy).start()
        connection.sendall(b"%d\n" % pid)
    finally:
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        link.unlink(missing_ok=True)
    connection.sendall(b"%d\n" % status)


def run(request, streams):
    """Take on the client's streams, folder and environment, and run its module or script."""
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].seed()
    sys.orig_argv = _, first, *rest = request["argv"]
    if first == "-m":
        sys.path[:], sys.argv[:] = [request["cwd"], *request["path"]], rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[:], sys.argv[:] = [os.path.dirname(first), *request["path"]], [first, *rest]
        runpy.run_path(first, run_name="__main__")


def main():
    end_with_parent()
    apply_ray_settings()
    gc.disable()
    for name in MODULES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    with accept(socket.socket(fileno=int(sys.argv[1]))) as connection:
        streams = socket.recv_fds(connection, 1, 3)[1]
        with connection.makefile() as lines:
            request = json.loads(lines.readline())
        if pid := os.fork():
            link = Path(request["env"]["FORK_SERVER"]).with_name(str(request["pid"]))
            try:
                supervise(connection, pid, link)
            finally:
                os._exit(0)
    run(request, streams)


if __name__ == "__main__":
    main()
