"""Joining a Ray cluster, and shipping the workspace to it."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from procgen_kit.errors import InputError
from procgen_kit.experiment.machine import Machine, this_machine
from procgen_kit.plugins import workspace
from procgen_kit.runtime.ray_internals import keeping_our_signals
from procgen_kit.runtime.settings import worker_settings


@contextlib.contextmanager
def joined_cluster(address: str) -> Iterator[tuple[Machine, Path]]:
    """Yields the cluster's resources, and a scratch folder."""
    import ray

    if address.startswith("ray://"):
        raise InputError(
            "--ray-address: run this on a node of the cluster, with HOST:PORT or auto."
        )
    with tempfile.TemporaryDirectory(prefix="pk-") as scratch:
        shipped = Path(scratch, "workspace")
        _copy_code(workspace.root(), shipped)
        try:
            with keeping_our_signals():
                ray.init(
                    address=address,
                    logging_level=logging.CRITICAL,
                    runtime_env={"working_dir": str(shipped), "env_vars": worker_settings()},
                )
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise InputError(f"--ray-address: cannot join {address}: {error}") from None
        try:
            here = ray.get_runtime_context().get_node_id()
            nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
            sizes = [int(node.get("CPU", 0)) for node in nodes.values()]
            if not nodes[here].get("CPU"):
                raise InputError(
                    "--ray-address: trials run on this node, but it offers Ray no CPU."
                )
            gpus = sum(int(node.get("GPU", 0)) for node in nodes.values())
            yield (
                Machine(sum(sizes), gpus, this_machine().memory, min(filter(None, sizes))),
                Path(scratch),
            )
        finally:
            ray.shutdown()


def _copy_code(root: Path, target: Path) -> None:
    """The plug-in folders, and the modules and packages beside them. Not results or data."""
    target.mkdir()
    for path in root.iterdir():
        if path.is_dir() and (path.name in workspace.PACKAGES or (path / "__init__.py").exists()):
            shutil.copytree(
                path, target / path.name, ignore=shutil.ignore_patterns("__pycache__", ".*")
            )
        elif path.suffix == ".py":
            shutil.copy(path, target)
    (target / "README").write_text("The workspace of a procgen-kit run.\n")  # Ray wants one file.
