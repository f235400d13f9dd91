"""Known transitions and tiny algorithms without an env, for comparing an update with its paper."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import CPU, make_trial
from recorded import write_d4rl

from procgen_kit.api import Batch, take, tree_map

OBSERVATIONS = spaces.Box(-np.inf, np.inf, (3,), np.float32)
DISCRETE, BOX = spaces.Discrete(3), spaces.Box(-1, 1, (2,), np.float32)
MODEL = {"fcnet_hiddens": [5], "fcnet_activation": "tanh"}
ONE_PPO_STEP = {"num_epochs": 1, "train_batch_size": 12, "minibatch_size": 12}


class Steps:
    """Random transitions in episodes of these lengths. The second episode ends in a time-out."""

    def __init__(self, action_space, seed=0, lengths=(4, 3, 5)):
        generator, count = torch.Generator().manual_seed(seed), sum(lengths)
        self.count, self.episodes = count, torch.arange(count).split(lengths)
        self._seen = torch.randn(count + 1, 3, generator=generator)
        self.observations, self.next_observations = self._seen[:-1], self._seen[1:].clone()
        self.rewards = 2 * torch.randn(count, generator=generator)
        self.ended = torch.zeros(count, dtype=torch.bool)
        self.ended[[int(episode[-1]) for episode in self.episodes]] = True
        self.truncated = torch.arange(count) == self.episodes[1][-1]
        self.terminated = self.ended & ~self.truncated
        self.next_observations[self.truncated] = torch.randn(3, generator=generator)
        if isinstance(action_space, spaces.Box):
            self.actions = 2 * torch.rand(count, *action_space.shape, generator=generator) - 1
        else:
            options = 2 if isinstance(action_space, spaces.MultiBinary) else 3
            self.actions = torch.randint(options, (count, *action_space.shape), generator=generator)

    def write(self, folder):
        """Store the steps in D4RL's layout, and return the file's path."""
        keys = ("observations", "actions", "rewards", "next_observations")
        arrays = {key: getattr(self, key).numpy() for key in keys}
        ends = {"terminals": self.terminated.numpy(), "timeouts": self.truncated.numpy()}
        return write_d4rl(folder / "steps.h5", **arrays, **ends)

    def batch(self, envs=1, **extras):
        """Return the steps as a batch in which each env plays an equal run of them."""
        length = self.count // envs
        rows = torch.arange(length + 1)[:, None] + length * torch.arange(envs)
        columns = take((self.actions, self.rewards, self.terminated, self.truncated), rows[:-1])
        timeouts = self.next_observations[self.truncated]
        return Batch(self._seen[rows], *columns, take(extras, rows[:-1]), timeouts)

    def played_by(self, policy, envs=1):
        """Replace the actions with the policy's, and return the batch."""
        with torch.no_grad():
            self.actions, self.extras = policy.act(self.observations, True)
        return self.batch(envs, **self.extras)

    def holds(self, observations):
        return (observations[:, None] == self.observations).all(-1).any(-1)

    def rows(self, observations):
        """Return the number of the step that begins at each observation."""
        assert self.holds(observations).all()
        return (observations[:, None] == self.observations).all(-1).int().argmax(-1)

    def episode_of(self, row):
        return next(episode for episode in self.episodes if row in episode)

    def segment(self, row, length):
        """Return up to `length` steps from `row` on, within its episode."""
        return torch.arange(row, min(row + length, self.episode_of(row)[-1] + 1))

    def returns(self, rows, n_step, gamma, value_of):
        """Return the n-step return of each row, bootstrapped unless its episode terminates."""
        values, returns = value_of(self.next_observations).detach(), []
        for steps in (self.segment(row, n_step) for row in rows):
            earned = sum(gamma**k * self.rewards[step] for k, step in enumerate(steps))
            ahead = 0 if self.terminated[steps[-1]] else gamma ** len(steps) * values[steps[-1]]
            returns.append(earned + ahead)
        return torch.stack(returns)


def build(run, action_space, **config):
    """Return an algorithm whose networks, target networks included, all have different weights."""
    trial = make_trial("CartPole-v1", run, **{"model": MODEL, "lr": 0.01} | config)
    torch.manual_seed(0)
    algorithm = trial.algorithm(trial.config, trial.make_policy(OBSERVATIONS, action_space), CPU)
    for part in vars(algorithm).values():
        if isinstance(part, torch.nn.Module):
            perturb(part)
    return algorithm


@torch.no_grad()
def perturb(module, size=0.7):
    for weight in module.parameters():
        weight += size * torch.randn_like(weight) / (weight.shape[-1] if weight.ndim else 9) ** 0.5


def learn(algorithm, batch, timesteps=0):
    """Hand the algorithm a batch as the trainer does, and return its metrics."""
    return algorithm._update(batch, timesteps) | algorithm.summarize()


def calls_of(owner, method):
    """Return a list that will collect the first argument of each call of the method."""
    calls, original = [], getattr(owner, method)

    def record(first, *rest):
        calls.append(copy.copy(first))
        return original(first, *rest)

    setattr(owner, method, record)
    return calls


def steps_of(optimizer, module):
    """Return a list that will collect each gradient step: `module` before it, data and gradient."""
    steps, original = [], optimizer.step

    def record(loss, data, rows=None):
        before = copy.deepcopy(module)
        samples = tree_map(torch.clone, data if rows is None else take(data, rows))
        errors = original(loss, data, rows)
        gradients = [each.grad.clone() for each in module.parameters() if each.requires_grad]
        steps.append(SimpleNamespace(module=before, data=samples, gradients=gradients))
        return errors

    optimizer.step = record
    return steps


def assert_gradient(step, loss):
    """Check that `step` went down the gradient of `loss`, which was computed from `step.module`."""
    weights = [weight for weight in step.module.parameters() if weight.requires_grad]
    expected = torch.autograd.grad(loss, weights, materialize_grads=True, retain_graph=True)
    assert max(each.abs().max() for each in expected) > 1e-3
    assert_close(step.gradients, list(expected))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


def assert_metrics(metrics, **expected):
    values = {name: torch.as_tensor(value).item() for name, value in expected.items()}
    assert {name: metrics[name] for name in expected} == pytest.approx(values, rel=1e-4, abs=1e-5)


def fix_noise(monkeypatch):
    """Make torch's normal and uniform draws depend on their shape alone, so a test can redraw."""

    def fixed(draw):
        def by_shape(*shape, device=None, generator=None):
            shape = shape if isinstance(shape[0], int) else shape[0]
            return draw(shape, generator=generator or torch.Generator().manual_seed(1))

        return by_shape

    for name in ("randn", "rand"):
        by_shape = fixed(getattr(torch, name))
        monkeypatch.setattr(torch, name, by_shape)
        monkeypatch.setattr(torch, f"{name}_like", lambda like, draw=by_shape: draw(like.shape))


def tanh_normal(parameters, noise):
    """Return SAC's action for this noise, and its log-density."""
    mean, log_std = parameters.double().chunk(2, -1)
    raw = mean + log_std.exp() * noise
    log_density = torch.distributions.Normal(mean, log_std.exp()).log_prob(raw)
    return raw.tanh().float(), (log_density - (1 - raw.tanh() ** 2).log()).sum(-1).float()
