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
    from ray._private.utils import get_num_cpus

    cpus = get_num_cpus()
    if hasattr(os, "sched_getaffinity"):
        cpus = min(cpus, len(os.sched_getaffinity(0)))
    return Machine(max(1, int(cpus)), torch.cuda.device_count())


@contextlib.contextmanager
def local_ray(machine: Machine) -> Iterator[Path]:
    """Yields a scratch folder, which is removed with Ray's own files afterwards."""
    import ray
    from ray._private import ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("Ray was imported before apply_ray_settings(), so it would go online")
    # Socket paths have a length limit, which a long TMPDIR would break.
    short = tempfile.gettempdir() if len(tempfile.gettempdir()) < 20 else "/tmp"
    scratch = Path(tempfile.mkdtemp(prefix="pk-", dir=short))
    try:
        with _contained():
            ray.init(
                address="local",  # Otherwise Ray joins any cluster that was left running.
                num_cpus=machine.cpus,
                num_gpus=machine.gpus,
                resources={"TPU": 0},  # Finding a TPU would also ask a metadata address.
                include_dashboard=False,
                logging_level=logging.CRITICAL,
                _temp_dir=str(scratch),
            )
        yield scratch
    finally:
        ray.shutdown()
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    """What `ray.init` has no argument for."""
    from ray._private import services, utils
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
        mock.patch.object(utils, "set_sigterm_handler"),
    ):
        yield
