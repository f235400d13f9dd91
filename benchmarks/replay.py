"""The kit's replay beside RLlib's and Stable-Baselines3's, on the same starpilot transitions.

Each buffer is filled in a process of its own, from 64 envs in rounds of 4 steps, and then asked
for minibatches of 256, on one thread. Rates are per second of CPU time. Memory is the growth of
that process, over the size of the raw frames.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks.processes import ROOT
from procgen_kit.api import Batch, Callbacks, Replay, ReplayOptions
from procgen_kit.experiment.trial import resolve_trial
from procgen_kit.plugins.registry import use_workspace
from procgen_kit.runtime.settings import apply_ray_settings
from procgen_kit.sampling.player import Player
from procgen_kit.sampling.sampler import Sampler

ENVS, ROUND, MINIBATCH, FRAME_BYTES = 64, 4, 256, 64 * 64 * 3
Buffer = tuple[Callable[[Batch], Callable[[], object]], Callable[[], object]]
"""The first function puts a batch in the buffer's own form, untimed, and returns the adding."""


def kit(env: Any, capacity: int, kind: str) -> Buffer:
    options = ReplayOptions.model_validate({"capacity": capacity, "type": kind})
    replay = Replay(options, env.observation_space.frames)

    def sample() -> None:
        slots: Any = replay.draw(MINIBATCH)
        replay.set_priorities(slots, replay.transitions(slots, 1, 0.99)["rewards"] + 1)

    return lambda batch: lambda: replay.add(batch), sample


def stable_baselines(env: Any, capacity: int, kind: str) -> Buffer:
    from stable_baselines3.common.buffers import ReplayBuffer

    spaces = env.observation_space, env.action_space
    lean = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    buffer = ReplayBuffer(capacity, *spaces, device="cpu", n_envs=ENVS, **lean)

    def prepare(batch: Batch) -> Callable[[], object]:
        seen, columns = batch.observations.numpy(), (batch.actions, batch.rewards, batch.ended)
        rows: Any = [
            (seen[t], seen[t + 1], *(c[t].numpy() for c in columns), []) for t in range(ROUND)
        ]
        return lambda: [buffer.add(*row) for row in rows]

    return prepare, lambda: buffer.sample(MINIBATCH)


def rllib(env: Any, capacity: int, kind: str) -> Buffer:
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode
    from ray.rllib.utils import replay_buffers

    name = "EpisodeReplayBuffer" if kind == "uniform" else "PrioritizedEpisodeReplayBuffer"
    buffer = getattr(replay_buffers, name)(capacity)

    def prepare(batch: Batch) -> Callable[[], object]:
        chunks = [
            SingleAgentEpisode(
                observations=list(batch.observations[:, row].numpy()),
                actions=batch.actions[:, row].tolist(),
                rewards=batch.rewards[:, row].tolist(),
                len_lookback_buffer=0,
            ).to_numpy()
            for row in range(ENVS)
        ]
        return lambda: buffer.add(chunks)

    def sample() -> None:
        episodes = buffer.sample(MINIBATCH, n_step=1, sample_episodes=True)
        np.stack([episode.get_observations(slice(0, 2)) for episode in episodes])
        if kind != "uniform":
            buffer.update_priorities(np.ones(MINIBATCH))

    return prepare, sample


BUFFERS = {
    "procgen-kit": (kit, "uniform"),
    "procgen-kit, prioritised": (kit, "prioritized"),
    "Stable-Baselines3": (stable_baselines, "uniform"),
    "RLlib": (rllib, "uniform"),
    "RLlib, prioritised": (rllib, "prioritized"),
}


def measure(name: str, frames: int, steps: int) -> str:
    apply_ray_settings()
    use_workspace(ROOT)
    torch.set_num_threads(1)
    config = {"env_config": {"env_name": "starpilot", "num_frames": frames}}
    trial = resolve_trial(
        "a", {"env": "stacked_procgen_env", "run": "RandomPolicy", "config": config}
    )
    env, callbacks = trial.make_env(list(range(ENVS))), Callbacks()
    policy = trial.make_policy(env.observation_space, env.action_space)
    sampler = Sampler(Player(env, policy, trial.config, torch.device("cpu"), callbacks), callbacks)
    make, kind = BUFFERS[name]
    prepare, sample = make(env, steps, kind)
    for _ in range(3):
        sampler.sample(ROUND, np.inf)

    before, adding = psutil.Process().memory_info().rss, 0.0
    for _ in range(rounds := steps // (ENVS * ROUND)):
        batch: Any = sampler.sample(ROUND, np.inf).batch
        add, began = prepare(batch), time.process_time()
        add()
        adding += time.process_time() - began
    added = rounds * ENVS * ROUND
    memory = (psutil.Process().memory_info().rss - before) / (added * FRAME_BYTES)
    sample()  # The first call may compile a kernel, or take memory from the system.
    began = time.process_time()
    for _ in range(30):
        sample()
    sampling = 30 * MINIBATCH / (time.process_time() - began)
    return f"| {name} | {frames} | {added / adding:,.0f} | {sampling:,.0f} | {memory:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30_000, help="transitions in each buffer")
    parser.add_argument("--only", choices=BUFFERS, help="one buffer, in this process")
    parser.add_argument("--frames", type=int, default=4, help="with --only: how many are stacked")
    arguments = parser.parse_args()
    if arguments.only:
        print(measure(arguments.only, arguments.frames, arguments.steps))
        return
    print(
        "| Buffer | Stacked frames | Added/s | Sampled/s | Memory |\n|---|---|---|---|---|",
        flush=True,
    )
    for frames in (1, 4):
        for name in BUFFERS:
            flags = [f"--only={name}", f"--frames={frames}", f"--steps={arguments.steps}"]
            subprocess.run(
                [sys.executable, "-m", "benchmarks.replay", *flags], cwd=ROOT, check=True
            )


if __name__ == "__main__":
    main()
