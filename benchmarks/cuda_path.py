"""The GPU's part in the baseline, with each of the kit's speed-ups added in turn.

It needs only torch and NumPy, so a sleep stands in for the games, and the network and the loss
are the benchmark's own. Transfers, inference, precision and gradients are the kit's own code.
"""

import argparse
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.workloads import impala
from procgen_kit.learning import devices, gradients

KEYS = ("mixed_precision", "torch_compile", "cuda_graphs", "overlap_inference")
EPOCHS, MINIBATCHES, BUDGET = 3, 8, 8_000_000


def loss(network: nn.Module, data: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    outputs, advantages = network(data["frames"]), data["advantages"]
    logs = outputs[:, :-1].log_softmax(-1)
    ratio = 15 * logs.gather(1, data["actions"][:, None])[:, 0].exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    error = (outputs[:, -1] - advantages).square()
    return (0.25 * error - gain + 0.01 * (logs.exp() * logs).sum(-1)).mean(), {}


class Trainer:
    def __init__(self, keys: tuple[str, ...], sizes: argparse.Namespace) -> None:
        self.sizes, self.device = sizes, torch.device(sizes.device)
        setattr(model := impala(), devices.IS_MODEL, True)
        self.network = nn.Sequential(model, nn.Linear(256, 16)).to(self.device)
        self.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        devices.speed_up([self.network], self.device, *(key in keys for key in KEYS[:2]))
        self.parameters: list[Tensor] = list(self.network.parameters())
        self.adam = torch.optim.Adam(self.parameters, 5e-4, fused=True)
        shape = (sizes.steps, sizes.envs, 64, 64, 3)
        self.frames = devices.pinned(np.empty(shape, np.uint8), self.device)
        self.frames[:] = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        self.parts = [
            devices.Inference(self.act, self.device, "cuda_graphs" in keys)
            for _ in range(1 + ("overlap_inference" in keys))
        ]

    def act(self, frames: Tensor) -> Tensor:
        chances: Tensor = self.network(frames)[:, :-1].softmax(-1)
        return (chances / torch.empty_like(chances).exponential_()).argmax(-1)

    def sample(self) -> Any:
        actions = []
        for row in self.frames:
            for part, frames in zip(self.parts, np.split(row, len(self.parts)), strict=True):
                if not part.is_started:
                    part.start(frames)
                actions.append(part.finish())
                time.sleep(len(frames) / self.sizes.game_speed)
                if len(self.parts) > 1:
                    part.start(frames)
        return np.concatenate(actions)

    def learn(self, actions: Any) -> None:
        data = {"frames": self.frames.reshape(-1, 64, 64, 3), "actions": actions}
        data = {key: torch.as_tensor(each, device=self.device) for key, each in data.items()}
        data["advantages"] = torch.randn(len(actions), device=self.device)
        for _ in range(EPOCHS):
            order = devices.send(torch.randperm(len(actions)), self.device)
            for rows in order.tensor_split(MINIBATCHES):
                plan = gradients.Plan(len(rows), 1)
                sums, _ = gradients.compute(self.network, self.parameters, loss, data, rows, plan)
                for parameter, gradient in zip(self.parameters, sums, strict=True):
                    parameter.grad = gradient
                nn.utils.clip_grad_norm_(self.parameters, 0.5)
                self.adam.step()
        self.parameters[-1].sum().item()  # Waits for the GPU.

    def seconds(self) -> tuple[float, float]:
        began = time.perf_counter()
        actions = self.sample()
        sampled = time.perf_counter()
        self.learn(actions)
        return sampled - began, time.perf_counter() - sampled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--envs", type=int, default=64)
    parser.add_argument("--steps", type=int, default=256, help="of each env in an iteration")
    parser.add_argument("--iterations", type=int, default=5)
    parser.add_argument("--game-speed", type=float, default=100_000, help="steps/s on all cores")
    parser.add_argument("--keys", nargs="*", choices=KEYS, default=KEYS, help="to add in turn")
    sizes = parser.parse_args()
    if sizes.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU. --device cpu tries the code, but says nothing of its speed")
    if sizes.envs % 2 or min(sizes.envs * sizes.steps // MINIBATCHES, sizes.iterations) < 1:
        parser.error(f"it needs an even number of envs, {MINIBATCHES} samples and an iteration")

    print("| Added | First iteration, s | Sampling, s | Update, s | Steps/s | Minutes for 8M |")
    print("|---" * 6 + "|")
    for count, name in enumerate(("Pinned transfers", *sizes.keys)):
        torch.compiler.reset()  # Each row pays for its own compilation.
        torch.compiler.config.force_disable_caches = True
        trainer = Trainer(tuple(sizes.keys[:count]), sizes)
        first = sum(trainer.seconds())
        sampling, update = np.median([trainer.seconds() for _ in range(sizes.iterations)], 0)
        speed = sizes.envs * sizes.steps / (sampling + update)
        minutes = (first + BUDGET / speed) / 60
        cells = f"{first:.1f} | {sampling:.3f} | {update:.3f} | {speed:,.0f} | {minutes:.1f}"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
