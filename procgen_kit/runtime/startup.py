"""Starting a private Ray that makes no request and listens on loopback only."""

import contextlib
import logging
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from procgen_kit.experiment.machine import Machine


def object_store_room() -> int:
    """Ray refuses a store that exceeds the free memory, or the shared memory that backs it."""
    shared = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else math.inf
    return int(0.8 * min(psutil.virtual_memory().available, shared))


@contextlib.contextmanager
def local_ray(
    machine: Machine, object_store_memory: int | None = None, spare_cpus: int = 0
) -> Iterator[Path]:
    """Yields a scratch folder, which is removed with Ray's own files afterwards.

    With `cpus_per_node`, several nodes are emulated on this machine.
    """
    import ray
    from ray._private import ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("Ray was imported before apply_ray_settings(), so it would go online")
    # Socket paths have a length limit, which a long TMPDIR would break.
    short = tempfile.gettempdir() if len(tempfile.gettempdir()) < 20 else "/tmp"
    scratch = Path(tempfile.mkdtemp(prefix="pk-", dir=short))
    node = {
        "num_cpus": (machine.cpus_per_node or machine.cpus) + spare_cpus,
        "num_gpus": machine.gpus,
        "resources": {"TPU": 0},  # Finding a TPU would also ask a metadata address.
        "object_store_memory": object_store_memory,
        "include_dashboard": False,
    }
    with contextlib.ExitStack() as stack:
        script = [sys.executable, "-P", _script("janitor.py"), str(scratch)]
        janitor = stack.enter_context(
            subprocess.Popen(script, stdin=subprocess.PIPE, text=True, start_new_session=True)
        )
        with _contained(lambda pid: print(pid, file=janitor.stdin, flush=True)):
            if machine.cpus_per_node:
                from ray.cluster_utils import Cluster

                cluster = Cluster()
                stack.callback(cluster.shutdown)
                cluster.add_node(**node, temp_dir=str(scratch))
                for _ in range(1, machine.cpus // machine.cpus_per_node):
                    cluster.add_node(**node | {"num_gpus": 0})
                ray.init(cluster.address, logging_level=logging.CRITICAL)
            else:
                # Without "local", Ray joins any cluster that was left running.
                ray.init("local", logging_level=logging.CRITICAL, _temp_dir=str(scratch), **node)
        stack.callback(ray.shutdown)
        yield scratch


@contextlib.contextmanager
def _contained(on_start: Callable[[int], object]) -> Iterator[None]:
    """What `ray.init` has no argument for."""
    from ray._private import ray_constants, services
    from ray._private.node import Node

    start = services.ConsolePopen

    def detached(*arguments: Any, **keywords: Any) -> Any:
        process = start(*arguments, **keywords, start_new_session=True)
        on_start(process.pid)
        return process

    with (
        # The API server asks cloud metadata addresses where it runs, even with the dashboard and
        # usage statistics off. Training needs neither it nor the autoscaler.
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(Node, "start_monitor"),
        # A signal to our process group must not end Ray before the trials have saved. The kernel
        # still ends these processes when this one dies.
        mock.patch.object(services, "ConsolePopen", detached),
        mock.patch.object(ray_constants, "SETUP_WORKER_FILENAME", _script("start_worker.py")),
        keeping_our_signals(),
    ):
        yield


@contextlib.contextmanager
def keeping_our_signals() -> Iterator[None]:
    """`ray.init` installs SIGTERM handlers, in Python and in C++, that exit at once."""
    from ray._private import utils

    ours = signal.getsignal(signal.SIGTERM)
    with mock.patch.object(utils, "set_sigterm_handler"):
        yield
    signal.signal(signal.SIGTERM, ours)


def _script(name: str) -> str:
    return str(Path(__file__).with_name(name))
