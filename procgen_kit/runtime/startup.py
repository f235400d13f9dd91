"""Starting a private Ray that makes no request and listens on loopback only."""

import contextlib
import functools
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from procgen_kit.experiment.machine import Machine


def this_machine() -> Machine:
    """What this process may use, within any container's quota. Starts nothing."""
    import torch
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_num_cpus

    cpus = get_num_cpus()
    if hasattr(os, "sched_getaffinity"):
        cpus = min(cpus, len(os.sched_getaffinity(0)))
    return Machine(max(1, int(cpus)), torch.cuda.device_count(), get_system_memory())


@contextlib.contextmanager
def local_ray(machine: Machine, object_store_memory: int | None = None) -> Iterator[Path]:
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
        "num_cpus": machine.cpus_per_node or machine.cpus,
        "num_gpus": machine.gpus,
        "resources": {"TPU": 0},  # Finding a TPU would also ask a metadata address.
        "object_store_memory": object_store_memory,
        "include_dashboard": False,
    }
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        with _contained():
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
def _contained() -> Iterator[None]:
    """What `ray.init` has no argument for."""
    from ray._private import services
    from ray._private.node import Node

    detached = functools.partial(services.ConsolePopen, start_new_session=True)
    with (
        # The API server asks cloud metadata addresses where it runs, even with the dashboard and
        # usage statistics off. Training needs neither it nor the autoscaler.
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(Node, "start_monitor"),
        # A signal to our process group must not end Ray before the trials have saved. The kernel
        # still ends these processes when this one dies.
        mock.patch.object(services, "ConsolePopen", detached),
        keeping_our_signals(),
    ):
        yield


def keeping_our_signals() -> contextlib.AbstractContextManager[object]:
    """`ray.init` would install a SIGTERM handler that exits at once."""
    from ray._private import utils

    return mock.patch.object(utils, "set_sigterm_handler")
