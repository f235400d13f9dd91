"""The private names of Ray that the kit reads or replaces, where Ray has no public hook.

Each function imports its own, so that Ray is not imported before its settings are applied.
tests/rllib/test_rllib_contract.py pins them, and the methods that procgen_kit/rllib overrides.
"""

import contextlib
import importlib.util
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from procgen_kit.errors import InputError

_PRESTART = "--num_prestart_python_workers="


@contextlib.contextmanager
def contained_start_up(on_start: Callable[[int], object]) -> Iterator[None]:
    """Start Ray within the block with what `ray.init` has no argument for."""
    from ray._private import ray_constants, services, utils
    from ray._private.node import Node

    start = services.ConsolePopen

    def detached(command: list[str], **keywords: Any) -> Any:
        # Where workers are started ahead, Ray would start one for each CPU.
        command = [f"{_PRESTART}1" if part.startswith(_PRESTART) else part for part in command]
        process = start(command, **keywords, start_new_session=True)
        on_start(process.pid)
        return process

    with (
        # The API server asks cloud metadata addresses where it runs, even with the dashboard and
        # usage statistics off. Training needs neither it nor the autoscaler.
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(Node, "start_monitor"),
        # Each node's agent then runs as in Ray's minimal install, without the dashboard's modules.
        mock.patch.object(utils, "get_dashboard_dependency_error", return_value=ImportError()),
        # A signal to our process group must not end Ray before the trials have saved. The kernel
        # still ends these processes when this one dies.
        mock.patch.object(services, "ConsolePopen", detached),
        mock.patch.object(ray_constants, "SETUP_WORKER_FILENAME", script_path("start_worker.py")),
        keeping_our_signals(),
    ):
        yield


@contextlib.contextmanager
def keeping_our_signals() -> Iterator[None]:
    """Undo the SIGTERM handlers that `ray.init` installs, which would exit at once."""
    from ray._private import utils

    ours = signal.getsignal(signal.SIGTERM)
    with mock.patch.object(utils, "set_sigterm_handler"):
        yield
    signal.signal(signal.SIGTERM, ours)


def script_path(name: str) -> str:
    return str(Path(__file__).with_name(name))


def may_join_a_cluster() -> bool:
    """Return whether Ray was imported with the setting that listens beyond loopback."""
    from ray._private import ray_constants

    return bool(ray_constants.ENABLE_RAY_CLUSTER)


def without_usage_tags() -> contextlib.AbstractContextManager[object]:
    """Keep Tune from importing MLflow and every other tracker for its usage statistics."""
    from ray.air._internal import usage

    return mock.patch.object(usage, "tag_callbacks")


def without_runtime_env() -> contextlib.AbstractContextManager[object]:
    """Keep Tune from giving its actors environment variables, which a private Ray's inherit.

    An actor with a runtime environment cannot take the worker that was started ahead for it.
    """
    from ray.tune.execution import class_cache

    return mock.patch.multiple(class_cache, DEFAULT_ENV_VARS={}, ENV_VARS_TO_PROPAGATE=())


def with_learner_backend(backend: Any) -> contextlib.AbstractContextManager[object]:
    """Give this Ray Train backend config to the learner groups that are built in the block."""
    from ray.rllib.core.learner import learner_group

    return mock.patch.object(learner_group, "_get_backend_config", return_value=backend)


def put_value(key: str, value: str) -> None:
    """Write to Ray's key-value store, which a busy actor's threads can still read."""
    from ray.experimental import internal_kv

    internal_kv._internal_kv_put(key, value)


def get_value(key: str) -> str | None:
    """Read what `put_value` has written, if it has."""
    from ray.experimental import internal_kv

    value = internal_kv._internal_kv_get(key)
    return value.decode() if value else None


def set_iteration(trainable: Any, iteration: int) -> None:
    """Set the count behind `Trainable.iteration`, which only Tune's own `train` advances."""
    trainable._iteration = iteration


@contextlib.contextmanager
def arrays_without_pickle() -> Iterator[None]:
    """Override the `np.load(allow_pickle=True)` with which RLlib decodes filters and spaces."""
    import numpy as np

    load = np.load

    def load_array(file: Any, **_: Any) -> Any:
        try:
            return load(file, allow_pickle=False)
        except ValueError:
            raise InputError(
                "holds an array that is not plain data, so it was not loaded."
            ) from None

    with mock.patch.object(np, "load", load_array):
        yield


@contextlib.contextmanager
def unpickling_with(loads: Callable[[bytes], Any]) -> Iterator[None]:
    """Have RLlib decode compressed columns and episodes with `loads` in place of pickle's."""
    decoders = ["ray.rllib.utils.compression"]
    decoders += ["msgpack_numpy"] if importlib.util.find_spec("msgpack_numpy") else []
    with contextlib.ExitStack() as stack:
        for module in decoders:
            stack.enter_context(mock.patch(f"{module}.pickle", SimpleNamespace(loads=loads)))
        yield
