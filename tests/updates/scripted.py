"""Fixed episodes, and an algorithm that learns from exactly those, without an env."""

import numpy as np
import torch
from gymnasium import spaces
from helpers import CPU, make_trial

from procgen_kit.api import Batch

OBSERVED = spaces.Box(-np.inf, np.inf, (3,), np.float32)
BOX = spaces.Box(-1, 1, (2,), np.float32)
STEPS = 12


class Script:
    """One env's `STEPS` transitions: a true end, a time-out, and a true end at the last step."""

    def __init__(self, steps=STEPS):
        generator = torch.Generator().manual_seed(1)
        self.observations = torch.randn(steps + 1, 3, generator=generator)
        self.rewards = 2 * torch.randn(steps, generator=generator)
        self.terminated = torch.isin(torch.arange(steps), torch.tensor([2, steps - 1]))
        self.truncated = torch.arange(steps) == 6
        self.next_observations = self.observations[1:].clone()
        self.next_observations[self.truncated] = torch.randn(3, generator=generator)

    def batch(self, actions, **extras):
        columns = self.observations, actions, self.rewards, self.terminated, self.truncated
        return Batch(
            *(column[:, None] for column in columns),
            {name: column[:, None] for name, column in extras.items()},
            self.next_observations[self.truncated],
        )


def make_algorithm(run, action_space=BOX, **config):
    """With tanh networks of one hidden layer, whose biases and heads are far from zero."""
    torch.manual_seed(0)
    trial = make_trial("CartPole-v1", run, **{"model": {"fcnet_hiddens": [5]}} | config)
    policy = trial.make_policy(OBSERVED, action_space)
    algorithm = trial.algorithm(trial.config, policy, CPU)
    for name in ("policy", "target", "target_actor", "critics", "target_critics"):
        for parameter in getattr(algorithm, name, torch.nn.Module()).parameters():
            parameter.data.normal_(std=0.6)  # Each target differs from its source, too.
    return algorithm


def make_off_policy(run, action_space=BOX, **config):
    """Each `_update` takes one gradient step, on the latest script's transitions in order."""
    options = {"train_batch_size": STEPS, "num_steps_sampled_before_learning_starts": 0}
    algorithm = make_algorithm(run, action_space, **options | config)
    algorithm.replay.draw = lambda count: algorithm.replay.latest(1000)[-count:]
    return algorithm
