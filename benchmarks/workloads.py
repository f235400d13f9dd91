"""The PPO workloads that every trainer gets. This needs only torch, as a peer may lack the kit."""

import ctypes
import importlib.metadata
import json
import math
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

LR, GAMMA, LAMBDA, CLIP, ENTROPY, VALUE, GRAD_CLIP = 5e-4, 0.99, 0.95, 0.2, 0.01, 0.25, 0.5


class Residual(nn.Sequential):
    def forward(self, images: Tensor) -> Any:
        return images + super().forward(images)


class OnFrames(nn.Sequential):
    """The memory of `[batch, height, width, channel]` stays as it is: the fast layout."""

    def forward(self, frames: Tensor) -> Any:
        return super().forward(frames.permute(0, 3, 1, 2).float() / 255)


def impala() -> nn.Module:
    def conv(before: int, after: int) -> nn.Module:
        return nn.Conv2d(before, after, 3, padding=1)

    layers: list[nn.Module] = []
    for before, n in ((3, 16), (16, 32), (32, 32)):
        layers += [conv(before, n), nn.MaxPool2d(3, 2, 1)]
        layers += [Residual(nn.ReLU(), conv(n, n), nn.ReLU(True), conv(n, n)) for _ in range(2)]
    return OnFrames(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(2048, 256), nn.ReLU())


def nature() -> nn.Module:
    layers: list[nn.Module] = []
    for sizes in ((3, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
        layers += [nn.Conv2d(*sizes), nn.ReLU()]
    return OnFrames(*layers, nn.Flatten(), nn.Linear(1024, 512), nn.ReLU())


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())


@dataclass(frozen=True)
class Workload:
    """Policy and value share the network."""

    network: str
    width: int
    batch: int
    minibatch: int
    epochs: int
    envs: int = 64

    @property
    def has_frames(self) -> bool:
        return self.network != "mlp"

    def make_network(self) -> nn.Module:
        return {"impala": impala, "nature": nature, "mlp": mlp}[self.network]()

    def make_pool(self, envs: int) -> Any:
        wheel = importlib.metadata.distribution("PyQt5-Qt5")
        for library in ("libQt5Core.so.5", "libQt5Gui.so.5"):
            ctypes.CDLL(str(wheel.locate_file(f"PyQt5/Qt5/lib/{library}")), ctypes.RTLD_GLOBAL)
        import envpool

        warnings.filterwarnings("ignore", ".*precision lowered")
        if self.has_frames:
            return envpool.make_gymnasium("StarpilotEasy-v0", num_envs=envs, channel_first=False)
        return envpool.make_gymnasium("CartPole-v1", num_envs=envs)

    def flops_per_step(self) -> float:
        """One pass to act, and a pass with its gradient in each epoch."""
        network = self.make_network()
        seen = torch.zeros(1, 64, 64, 3) if self.has_frames else torch.zeros(1, 4)
        with FlopCounterMode(display=False) as counter:
            total = network(seen).sum()
            forward = counter.get_total_flops()
            total.backward()
        return math.fsum([forward, self.epochs * counter.get_total_flops()])


WORKLOADS = {
    "impala": Workload("impala", 256, batch=2048, minibatch=2048, epochs=3),
    "nature": Workload("nature", 512, batch=4096, minibatch=512, epochs=2),
    "mlp": Workload("mlp", 64, batch=8192, minibatch=1024, epochs=4),
}


def peers_orders() -> tuple[Workload, Path]:
    """From a peer's command line: its workload, and the folder for all that it writes."""
    return WORKLOADS[sys.argv[1]], Path(sys.argv[2])


def report_update(folder: Path, steps: int) -> None:
    with (folder / "result.json").open("a") as stream:
        stream.write(json.dumps({"timesteps_total": steps}) + "\n")
