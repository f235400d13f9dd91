"""How remote learners find each other. Ray Train's own way listens on every interface."""

import contextlib
import socket
from dataclasses import dataclass
from typing import Any
from unittest import mock

import ray
from ray.rllib.core.learner import learner_group
from ray.train.backend import Backend, BackendConfig
from torch import distributed
from torch._C._distributed_c10d import TCPStore

_listeners: list[socket.socket] = []


def private_meetings(config: Any) -> contextlib.AbstractContextManager[object]:
    """Learner groups that are built within the block meet on one node's Ray address only."""
    meeting = _Meeting("nccl" if config.num_gpus_per_learner == 1 else "gloo")
    return mock.patch.object(learner_group, "_get_backend_config", return_value=meeting)


@dataclass
class _Meeting(BackendConfig):
    transport: str

    @property
    def backend_cls(self) -> type:
        return _Backend


class _Backend(Backend):
    def on_start(self, workers: Any, meeting: _Meeting) -> None:
        if (count := len(workers)) > 1:
            address = workers.execute_single(0, _listen)
            arguments = (*address, meeting.transport, count)
            ray.get([workers.execute_single_async(i, _meet, *arguments, i) for i in range(count)])


def _listen() -> tuple[str, int]:
    host = ray.util.get_node_ip_address()
    _listeners.append(socket.create_server((host, 0)))
    return host, _listeners[0].getsockname()[1]


def _meet(host: str, port: int, transport: str, count: int, rank: int) -> None:
    listener = None if rank else _listeners.pop().detach()
    store = TCPStore(host, port, count, not rank, master_listen_fd=listener)
    distributed.init_process_group(transport, store=store, rank=rank, world_size=count)
