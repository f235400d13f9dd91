"""The process group of remote learners. Ray Train's own would listen on every interface."""

import contextlib
import socket
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig
from torch import distributed
from torch._C._distributed_c10d import TCPStore

from procgen_kit.runtime.ray_internals import with_learner_backend

_listeners: list[socket.socket] = []


def private_process_groups(config: Any) -> contextlib.AbstractContextManager[object]:
    """Make learner groups that are built within the block listen on one Ray address only."""
    group = _ProcessGroupConfig("nccl" if config.num_gpus_per_learner == 1 else "gloo")
    return with_learner_backend(group)


@dataclass
class _ProcessGroupConfig(BackendConfig):
    transport: str

    @property
    def backend_cls(self) -> type:
        return _Backend


class _Backend(Backend):
    def on_start(self, workers: Any, group: _ProcessGroupConfig) -> None:
        if (count := len(workers)) > 1:
            address = workers.execute_single(0, _listen)
            arguments = (*address, group.transport, count)
            ray.get([workers.execute_single_async(i, _join, *arguments, i) for i in range(count)])


def _listen() -> tuple[str, int]:
    host = ray.util.get_node_ip_address()
    _listeners.append(socket.create_server((host, 0)))
    return host, _listeners[0].getsockname()[1]


def _join(host: str, port: int, transport: str, count: int, rank: int) -> None:
    listener = None if rank else _listeners.pop().detach()
    store = TCPStore(host, port, count, not rank, master_listen_fd=listener)
    distributed.init_process_group(transport, store=store, rank=rank, world_size=count)
