import contextlib
import importlib
import json
import math
import os
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from fork_server import shared_server
from gymnasium import spaces

from procgen_kit.api import Callbacks, InputError, Simulator, Step
from procgen_kit.checkpoints.checkpoint import Checkpoint, Snapshot, write_checkpoint
from procgen_kit.loading.trials import resolve_document
from procgen_kit.sampling.episodes import sampler_class
from procgen_kit.sampling.player import Player
from procgen_kit.seeding import random_state, seed_process
from procgen_kit.training.learner import Learner
from procgen_kit.training.loop import TrainingLoop
from procgen_kit.training.recorder import Recorder

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "tests" / "data"
STARTER = ROOT / "experiments" / "procgen-starter-example.yaml"
KIT = [sys.executable, "-m", "procgen_kit"]
CPU = torch.device("cpu")
SMALL_PPO = {
    "num_envs_per_env_runner": 8,
    "train_batch_size": 256,
    "minibatch_size": 128,
    "num_epochs": 1,
    "model": {"fcnet_hiddens": [8]},
}


@contextlib.contextmanager
def skip_without_extras():
    try:
        yield
    except InputError as error:
        if "extra (No module named" not in str(error):
            raise
        pytest.skip(str(error).splitlines()[0])


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(textwrap.dedent(text))
    importlib.invalidate_caches()
    return file


def experiment(env="CartPole-v1", run="PPO", stop=None, top=None, **config):
    return {"env": env, "run": run, "stop": stop, "config": config, **(top or {})}


def write_experiments(folder, **experiments):
    return write(folder / "experiment.yaml", yaml.safe_dump(experiments, sort_keys=False))


def make_trial(*args, **kwargs):
    return resolve_document({"test": experiment(*args, **kwargs)}, [], [])[0]


def kit(*arguments, cwd=ROOT, status=0, env=None):
    """Run a command in a process of its own. It and its Ray workers are forks of a server."""
    env = env or {}
    if "FORK_SERVER" not in env:
        env = shared_server().environment | env
    return run([*KIT, *arguments], cwd=cwd, status=status, env=env)


def run(command, cwd=ROOT, status=0, env=None):
    environment = os.environ | {key: str(value) for key, value in (env or {}).items()}
    process = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == status, process.stdout + process.stderr
    return process


def results(folder):
    """The lines of the one result.json below `folder`."""
    (file,) = Path(folder).rglob("result.json")
    return [json.loads(line) for line in file.read_text().splitlines()]


def newest_checkpoint(folder):
    return max(Path(folder).rglob("checkpoint_[0-9]*"), key=lambda path: path.name)


def save(loop, folder):
    folder.parent.mkdir(parents=True, exist_ok=True)
    snapshot, result = Snapshot(loop.policy.state_dict(), {}), {"timesteps_total": loop.timesteps}
    write_checkpoint(folder, "test", loop.trial.to_dict(), result, snapshot)
    return Checkpoint.open(folder)


def saved_and_loaded(loop, folder):
    state = {"algorithm": loop.algorithm._state(), "random": random_state()}
    snapshot = Snapshot(loop.policy.state_dict(), state, loop.algorithm._buffers())
    write_checkpoint(folder, "test", loop.trial.to_dict(), {}, snapshot)
    return Checkpoint.open(folder).snapshot()


class Loop:
    """The trainer's loop around an env of the test's choice, with its parts within reach."""

    def __init__(self, trial, env=None, callbacks=None, seed=0, device=CPU):
        seed_process(seed)
        callbacks, config = callbacks or Callbacks(), trial.config
        self.trial = trial
        self.env = env or trial.make_env([1000 * seed + i for i in range(config.num_envs)])
        self._learner = Learner(
            trial, (self.env.observation_space, self.env.action_space), device, seed
        )
        self.policy, self.algorithm = self._learner.policy, self._learner.algorithm
        player = Player(self.env, self.policy, config, device, callbacks)
        self.sampler = sampler_class(config)(player, callbacks)
        self.timesteps, self.outcomes = 0, []

    def sample(self, steps=None, budget=float("inf")):
        steps = steps or self.trial.config.round_length(self.env.num_envs)
        if message := self.algorithm.message_for_envs():
            self.sampler.player.tell(message)
        sample = self.sampler.sample(steps, budget)
        self.outcomes += sample.outcomes
        return sample

    def train(self, rounds=1):
        """Run one iteration of so many rounds, and return the learner's metrics."""
        left = iter(reversed(range(rounds)))
        runner = SimpleNamespace(
            sample=lambda _: [replace(self.sample(), budget_spent=not next(left))], health=dict
        )
        endless = self.trial.with_config(min_time_s_per_iteration=math.inf, evaluation_interval=0)
        endless = replace(endless, experiment=endless.experiment.model_copy(update={"stop": {}}))
        recorder = Recorder(endless, Callbacks(), {"timesteps_total": self.timesteps}, None)
        self.result = result = TrainingLoop(
            endless, Callbacks(), recorder, runner, self._learner
        ).step()
        self.timesteps = result["timesteps_total"]
        return result["learners"]["default_policy"]

    def mean_return(self, episodes=50):
        return np.mean([outcome.total_reward for outcome in self.outcomes[-episodes:]])


class Counting(Simulator):
    """Observes its step count and pays 1. Env i ends after lengths[i] steps; odd ones time out."""

    def __init__(self, lengths, action_space=None):
        observed = spaces.Box(0, np.inf, (1,), np.float32)
        super().__init__(len(lengths), observed, action_space or spaces.Discrete(2))
        self.lengths, self.count = np.array(lengths), np.zeros(len(lengths), np.float32)

    def reset(self, rows):
        self.count[rows] = 0
        return self.count[rows, None]

    def simulate(self, actions, rows):
        assert (self.count[rows] < self.lengths[rows]).all(), "stepped after its end"
        self.actions = actions
        self.count[rows] += 1
        ended, odd = self.count[rows] == self.lengths[rows], rows % 2 == 1
        info = {"count": self.count[rows]}
        return Step(self.count[rows, None], np.ones(len(rows)), ended & ~odd, ended & odd, info)
