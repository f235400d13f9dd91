"""Starting a private Ray that makes no request and listens on loopback only."""

import contextlib
import logging
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from procgen_kit.experiment.machine import Machine
from procgen_kit.runtime.ray_internals import (
    contained_start_up,
    may_join_a_cluster,
    script_path,
)


def object_store_room() -> int:
    """Ray refuses a store that exceeds the free memory, or the shared memory that backs it."""
    shared = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else math.inf
    return int(0.8 * min(psutil.virtual_memory().available, shared))


@contextlib.contextmanager
def local_ray(
    machine: Machine,
    object_store_memory: int | None = None,
    spare_cpus: int = 0,
    preload: str | None = None,
) -> Iterator[Path]:
    """Yields a scratch folder, which is removed with Ray's own files afterwards.

    With `cpus_per_node`, several nodes are emulated on this machine. Otherwise, with `preload`,
    a worker starts at once and imports that module, while this process goes on to import Tune.
    """
    import ray

    if may_join_a_cluster():
        raise RuntimeError("Ray was imported before apply_ray_settings(), so it would go online")
    # Socket paths have a length limit, which a long TMPDIR would break.
    short = tempfile.gettempdir() if len(tempfile.gettempdir()) < 20 else "/tmp"
    scratch = Path(tempfile.mkdtemp(prefix="pk-", dir=short))
    node: dict[str, object] = {
        "num_cpus": (machine.cpus_per_node or machine.cpus) + spare_cpus,
        "num_gpus": machine.gpus,
        "resources": {"TPU": 0},  # Finding a TPU would also ask a metadata address.
        "object_store_memory": object_store_memory,
        "include_dashboard": False,
    }
    with contextlib.ExitStack() as stack:
        script = [sys.executable, "-P", script_path("janitor.py"), str(scratch)]
        janitor = stack.enter_context(
            subprocess.Popen(script, stdin=subprocess.PIPE, text=True, start_new_session=True)
        )
        with contained_start_up(lambda pid: print(pid, file=janitor.stdin, flush=True)):
            if machine.cpus_per_node:
                from ray.cluster_utils import Cluster

                cluster = Cluster()
                stack.callback(cluster.shutdown)
                cluster.add_node(**node, temp_dir=str(scratch))
                for _ in range(1, machine.cpus // machine.cpus_per_node):
                    cluster.add_node(**node | {"num_gpus": 0})
                ray.init(cluster.address, logging_level=logging.CRITICAL)
            else:
                if preload:
                    node["_system_config"] = {
                        "enable_worker_prestart": True,
                        "preload_python_modules": [preload],
                        "idle_worker_killing_time_threshold_ms": 60_000,
                    }
                # Without "local", Ray joins any cluster that was left running.
                ray.init("local", logging_level=logging.CRITICAL, _temp_dir=str(scratch), **node)
        stack.callback(ray.shutdown)
        yield scratch
