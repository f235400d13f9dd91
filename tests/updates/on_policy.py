"""Tiny problems, and the papers' equations written out step by step, to compare updates with.

A test updates an algorithm, applies the equations to a copy of its policy, and compares the two.
Of the kit's code, the equations use only the networks' layers.
"""

import copy
from collections import defaultdict

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import CPU, make_trial
from torch import distributions

from procgen_kit.api import Batch

VECTORS, IMAGES = spaces.Box(-9, 9, (2,)), spaces.Box(0, 255, (4, 4, 3), np.uint8)
CHOICES, TORQUES = spaces.Discrete(3), spaces.Box(-1, 1, (2,))
STEPS, ENVS = 6, 3
LR, EPSILON, GAMMA, LAMBDA = 0.3, 1.0, 0.9, 0.7
"""With so large an epsilon, Adam's step depends on the gradient's size and not just its sign."""
MODEL = {"fcnet_hiddens": [4], "vf_share_layers": False}
COMMON = {"model": MODEL, "lr": LR, "adam_epsilon": EPSILON, "gamma": GAMMA, "grad_clip": None}
CLIP, VF_CLIP, VF_COEFF, ENTROPY_COEFF = 0.25, 0.4, 0.7, 0.3
PPO = {
    "train_batch_size": STEPS * ENVS,
    "minibatch_size": 9,
    "num_epochs": 2,
    "lambda": LAMBDA,
    "clip_param": CLIP,
    "vf_loss_coeff": VF_COEFF,
    "entropy_coeff": ENTROPY_COEFF,
}


def randomize(module):
    for parameter in module.parameters():
        parameter.data.normal_(0, 0.6)


def build(run, observed=VECTORS, acted=CHOICES, env="CartPole-v1", **config):
    """Return an algorithm with random weights, and a copy of its policy."""
    torch.manual_seed(0)
    trial = make_trial(env, run, **COMMON | config)
    policy = trial.make_policy(observed, acted)
    algorithm = trial.algorithm(trial.config, policy, CPU)
    randomize(policy)
    return algorithm, copy.deepcopy(policy)


def distribution(parameters, is_discrete=True):
    if is_discrete:
        return distributions.Categorical(logits=parameters)
    mean, log_std = parameters.chunk(2, -1)
    return distributions.Independent(distributions.Normal(mean, log_std.exp()), 1)


def make_batch(algorithm, seed=0):
    """Steps by another policy. Env 0 terminates at time 1, and env 1 times out at time 2."""
    torch.manual_seed(seed)
    space, is_discrete = algorithm.task.observation_space, algorithm.task.action_space == CHOICES

    def observe(*shape):
        if space.dtype == np.uint8:
            return torch.randint(256, (*shape, *space.shape), dtype=torch.uint8)
        return 0.5 + 1.5 * torch.randn(*shape, *space.shape)

    parameters = torch.randn(STEPS, ENVS, 3) if is_discrete else torch.randn(STEPS, ENVS, 4) / 2
    behaviour = distribution(parameters, is_discrete)
    actions, (terminated, truncated) = behaviour.sample(), torch.zeros(2, STEPS, ENVS).bool()
    terminated[1, 0] = truncated[2, 1] = True
    extras = {"action_parameters": parameters, "log_probs": behaviour.log_prob(actions)}
    extras["values"] = torch.randn(STEPS, ENVS)
    rewards = 0.5 + torch.randn(STEPS, ENVS)
    return Batch(
        observe(STEPS + 1, ENVS), actions, rewards, terminated, truncated, extras, observe(1)
    )


def update(algorithm, batch, timesteps=0):
    """Return the metrics of one update, and leave the random state as the update found it."""
    with torch.random.fork_rng(devices=[]):
        return algorithm._update(batch, timesteps) | algorithm.summarize()


def segments(batch, length=STEPS):
    """Yield `(env, times, last observation)` for each piece of an episode. None is a true end."""
    starts = {(0, env) for env in range(ENVS)}
    for start, env in np.ndindex(STEPS, ENVS):
        if (start, env) in starts:
            times = range(start, min(start + length, STEPS))
            end = next((t for t in times if batch.ended[t, env]), times[-1])
            starts.add((end + 1, env))
            last = batch.observations[end + 1, env]
            last = batch.timeout_observations[0] if batch.truncated[end, env] else last
            yield env, range(start, end + 1), None if batch.terminated[end, env] else last


def pi(net, observations):
    outputs = net.action_head(net.encoder(observations))
    if net.log_std is None:
        return distribution(outputs)
    return distribution(torch.cat([outputs, net.log_std.expand_as(outputs)], -1), False)


def value(net, observations):
    head, encoder = net.value_head, net.value_encoder or net.encoder
    outputs = head.linear(encoder(observations))
    if outputs.shape[1] > 1:  # HL-Gauss: the mean of a histogram.
        return outputs.softmax(1) @ (head.edges[:-1] + head.edges.diff() / 2)
    return head.mean + head.scale * outputs[:, 0]


def bootstrap(net, last):
    return 0.0 if last is None else value(net, last[None]).item()


def samples(batch, net, rewards=None, lam=LAMBDA):
    """Return flat columns with A_t = Σ_l (γλ)^l δ_{t+l}, and the value target A_t + V(s_t)."""
    rewards = batch.rewards if rewards is None else rewards
    advantages, old = torch.zeros(STEPS, ENVS), batch.extras["values"]
    for env, times, last in segments(batch):
        v = [*old[times, env].tolist(), bootstrap(net, last)]
        deltas = [rewards[t, env].item() + GAMMA * v[i + 1] - v[i] for i, t in enumerate(times)]
        for i, t in enumerate(times):
            advantages[t, env] = sum((GAMMA * lam) ** k * d for k, d in enumerate(deltas[i:]))
    columns = {"observations": batch.observations[:-1], "actions": batch.actions, **batch.extras}
    columns |= {"advantages": advantages, "targets": advantages + old}
    return {name: column.flatten(0, 1) for name, column in columns.items()}


def standardized(values):
    centred = values - values.mean()
    return centred / centred.square().mean().sqrt()


def minibatches(data, epochs=2, parts=2):
    for _ in range(epochs):
        for rows in torch.randperm(len(data["targets"])).chunk(parts):
            yield {name: column[rows] for name, column in data.items()}


def policy_terms(now, data, advantages, dual_clip=None):
    """Return PPO's metrics for the distribution `now`. Its `policy_loss` is -L^CLIP."""
    ratios, gains = (now.log_prob(data["actions"]) - data["log_probs"]).exp(), []
    for ratio, advantage in zip(ratios, advantages, strict=True):
        if advantage >= 0:
            gains.append(advantage * ratio.clamp(max=1 + CLIP))
        else:
            gains.append(advantage * ratio.clamp(1 - CLIP, dual_clip))
    before = distribution(data["action_parameters"], isinstance(now, distributions.Categorical))
    return {
        "policy_loss": -torch.stack(gains).mean(),
        "entropy": now.entropy().mean(),
        "kl": distributions.kl_divergence(before, now).mean(),
        "clip_fraction": ((ratios < 1 - CLIP) | (ratios > 1 + CLIP)).float().mean(),
    }


def value_error(values, data, clip=None):
    errors = (values - data["targets"]) ** 2
    if clip is not None:
        near = torch.clamp(values, data["values"] - clip, data["values"] + clip)
        errors = torch.max(errors, (near - data["targets"]) ** 2)
    return errors.mean()


def gray(frames):
    red, green, blue = frames.float().unbind(-1)
    return torch.stack([(0.299 * red + 0.587 * green + 0.114 * blue).round()] * 3, -1).byte()


class Adam:
    """Kingma and Ba's algorithm 1. `metrics` has the mean of what each step was told."""

    def __init__(self, *modules, lr=LR):
        self.parameters = [p for module in modules for p in module.parameters() if p.requires_grad]
        self.lr, self.count, self.reports = lr, 0, defaultdict(list)
        self.moments = [torch.zeros(2, *p.shape) for p in self.parameters]

    def step(self, loss, **terms):
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        self.count += 1
        for parameter, gradient, (m, v) in zip(
            self.parameters, gradients, self.moments, strict=True
        ):
            m.mul_(0.9).add_(0.1 * gradient)
            v.mul_(0.999).add_(0.001 * gradient**2)
            mean, square = m / (1 - 0.9**self.count), v / (1 - 0.999**self.count)
            parameter.data -= self.lr * mean / (square.sqrt() + EPSILON)
        for name, term in (terms | {"total_loss": loss}).items():
            self.reports[name].append(term.item())

    def metrics(self, prefix=""):
        means = {prefix + name: np.mean(each) for name, each in self.reports.items()}
        self.reports.clear()
        return means


def assert_same_weights(found, expected):
    for (name, ours), theirs in zip(found.named_parameters(), expected.parameters(), strict=True):
        assert torch.allclose(ours, theirs, atol=2e-5, rtol=1e-4), (name, ours, theirs)


def assert_metrics(found, expected):
    assert expected
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


def a2c_step(net, adam, data):
    """Take the step of Mnih et al., 2016, and return its metrics."""
    now = pi(net, data["observations"])
    terms = {
        "policy_loss": -(now.log_prob(data["actions"]) * data["advantages"]).mean(),
        "vf_loss": value_error(value(net, data["observations"]), data) / 2,
        "entropy": now.entropy().mean(),
    }
    loss = terms["policy_loss"] + VF_COEFF * terms["vf_loss"] - ENTROPY_COEFF * terms["entropy"]
    adam.step(loss, **terms)
    return adam.metrics()
