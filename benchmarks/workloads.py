"""The PPO workloads that every trainer gets. It does not import the kit, which a peer may lack."""

import ctypes
import importlib.metadata
import json
import math
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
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


class Differences:
    """A pool that shows the change since the last frame, and then the newest frame."""

    def __init__(self, pool: Any) -> None:
        import gymnasium  # The CUDA benchmark uses this file with torch and NumPy alone.

        self.pool, self.action_space = pool, pool.action_space
        self.observation_space = gymnasium.spaces.Box(0, 255, (64, 64, 6), np.uint8)
        self.halves = np.zeros((len(pool), 64, 64, 3), np.uint8)

    def reset(self, *rows: Any) -> Any:
        frames, info = self.pool.reset(*rows)
        self.halves[rows] = frames >> 1
        return self._joined(np.full_like(frames, 128), frames), info

    def step(self, actions: Any) -> Any:
        frames, *rest = self.pool.step(actions)
        before, self.halves = self.halves, frames >> 1
        return self._joined(self.halves - before + 128, frames), *rest

    def _joined(self, change: Any, frames: Any) -> Any:
        """Whole pixels are copied, which is the fastest way that NumPy has."""
        seen = np.empty((len(frames), 64, 64, 2), "V3")
        seen[..., :1], seen[..., 1:] = change.view("V3"), frames.view("V3")
        return seen.view(np.uint8)


def conv(before: int, after: int) -> nn.Module:
    return nn.Conv2d(before, after, 3, padding=1)


def residual(n: int) -> nn.Module:
    return Residual(nn.ReLU(), conv(n, n), nn.ReLU(True), conv(n, n))


def impala() -> nn.Module:
    layers: list[nn.Module] = []
    for before, n in ((3, 16), (16, 32), (32, 32)):
        layers += [conv(before, n), nn.MaxPool2d(3, 2, 1), residual(n), residual(n)]
    return OnFrames(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(2048, 256), nn.ReLU())


def nature() -> nn.Module:
    layers: list[nn.Module] = []
    for sizes in ((3, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
        layers += [nn.Conv2d(*sizes), nn.ReLU()]
    return OnFrames(*layers, nn.Flatten(), nn.Linear(1024, 512), nn.ReLU())


def compact() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(6, 16, 4, 2, padding=1), nn.MaxPool2d(3, 2, 1), nn.ReLU()]
    for before, n in ((16, 32), (32, 64)):
        layers += [conv(before, n), nn.MaxPool2d(3, 2, 1), residual(n)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 256), nn.ReLU()
    return OnFrames(*layers, nn.ReLU(), *head)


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
        return {"cpu-hour": compact, "impala": impala, "nature": nature, "mlp": mlp}[self.network]()

    def make_pool(self, envs: int) -> Any:
        wheel = importlib.metadata.distribution("PyQt5-Qt5")
        for library in ("libQt5Core.so.5", "libQt5Gui.so.5"):
            ctypes.CDLL(str(wheel.locate_file(f"PyQt5/Qt5/lib/{library}")), ctypes.RTLD_GLOBAL)
        import envpool

        warnings.filterwarnings("ignore", ".*precision lowered")
        if not self.has_frames:
            return envpool.make_gymnasium("CartPole-v1", num_envs=envs)
        pool = envpool.make_gymnasium("StarpilotEasy-v0", num_envs=envs, channel_first=False)
        return Differences(pool) if self.network == "cpu-hour" else pool

    def flops_per_step(self) -> float:
        """Count direct convolutions: a pass to act, and a pass with its gradient in each epoch."""
        network = self.make_network()
        channels = 6 if self.network == "cpu-hour" else 3
        seen = torch.zeros(1, 64, 64, channels) if self.has_frames else torch.zeros(1, 4)
        with FlopCounterMode(display=False) as counter:
            total = network(seen).sum()
            forward = counter.get_total_flops()
            total.backward()
        return math.fsum([forward, self.epochs * counter.get_total_flops()])


WORKLOADS = {
    "cpu-hour": Workload("cpu-hour", 256, batch=4096, minibatch=512, epochs=1),
    "impala": Workload("impala", 256, batch=2048, minibatch=2048, epochs=3),
    "nature": Workload("nature", 512, batch=4096, minibatch=512, epochs=2),
    "mlp": Workload("mlp", 64, batch=8192, minibatch=1024, epochs=4),
}


def peer_arguments() -> tuple[Workload, Path]:
    """Return, from a peer's command line, its workload and the folder for all that it writes."""
    return WORKLOADS[sys.argv[1]], Path(sys.argv[2])


def report_update(folder: Path, steps: int) -> None:
    with (folder / "result.json").open("a") as stream:
        stream.write(json.dumps({"timesteps_total": steps}) + "\n")
