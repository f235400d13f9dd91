"""What the update tests of value-based and multi-agent algorithms share.

A test plays a random env, lets the algorithm make one update, and works out the same update from
the raw batch, step by step, on copies of the networks.
"""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import Loop, make_trial
from pettingzoo import ParallelEnv

from procgen_kit.api import Simulator, Step, Target, take
from procgen_kit.environments.python_envs import PythonEnvs

GAMMA, ALPHA, BETA = 0.8, 0.7, 0.5
REPLAY = {
    "model": {"fcnet_hiddens": [5]},
    "num_envs_per_env_runner": 2,
    "num_steps_sampled_before_learning_starts": 0,
    "replay_buffer_config": {"type": "prioritized", "capacity": 200, "alpha": ALPHA, "beta": BETA},
    "train_batch_size": 12,
    "gamma": GAMMA,
    "grad_clip": None,
}


class Noise(Simulator):
    """Observations and rewards are random. Env 0 terminates after 7 steps, and env 1 times out."""

    def __init__(self, actions=None, envs=2):
        super().__init__(envs, spaces.Box(-9, 9, (3,), np.float32), actions or spaces.Discrete(3))
        self.random, self.time = np.random.default_rng(0), np.zeros(envs, int)

    def reset(self, rows):
        self.time[rows] = 0
        return self.random.normal(size=(len(rows), 3)).astype(np.float32)

    def simulate(self, actions, rows):
        self.time[rows] += 1
        seen = self.random.normal(size=(len(rows), 3)).astype(np.float32)
        ended, odd = self.time[rows] == 7, rows % 2 == 1
        return Step(seen, self.random.normal(size=len(rows)), ended & ~odd, ended & odd, {})


class NoisyTeam(ParallelEnv):
    """Random observations, states, masks and rewards for three agents, over 6 steps.

    `a` terminates after step 2, and `c` joins after step 1 and is truncated after step 4. `b` stays
    to the end, which is a termination and a time-out in turn.
    """

    possible_agents = ("a", "b", "c")
    state_space = spaces.Box(-9, 9, (4,), np.float32)

    def __init__(self, continuous=False):
        self.continuous, self.random, self.episodes = continuous, None, 0

    def observation_space(self, agent):
        return spaces.Box(-9, 9, (2,), np.float32)

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1 + (agent != "c"),)) if self.continuous else spaces.Discrete(3)

    def state(self):
        return self.random.normal(size=4).astype(np.float32)

    def reset(self, seed=None, options=None):
        if self.random is None:
            self.random, self.episodes = np.random.default_rng(seed), seed
        self.time, self.agents, self.episodes = 0, ["a", "b"], self.episodes + 1
        return self.observe(self.agents)

    def step(self, actions):
        self.time += 1
        told, is_last = self.agents + ["c"] * (self.time == 1), self.time == 6
        ends = {"a": self.time == 2, "b": is_last and self.episodes % 2 == 1, "c": False}
        cuts = {"a": False, "b": is_last and not ends["b"], "c": self.time == 4}
        self.agents = [name for name in told if not (ends[name] or cuts[name])]
        seen, infos = self.observe(told)
        rewards = {name: self.random.normal() for name in actions}
        return seen, rewards, *({name: each[name] for name in told} for each in (ends, cuts)), infos

    def observe(self, names):
        seen = {name: self.random.normal(size=2).astype(np.float32) for name in names}
        masks = {name: {"action_mask": self.random.permutation([0, 1, 1])} for name in names}
        return seen, {name: {} for name in names} if self.continuous else masks


def solo(run, actions=None, **config):
    return scrambled(Loop(make_trial(run=run, **REPLAY | config), Noise(actions)))


def team(run, continuous=False, **config):
    envs = PythonEnvs(lambda: NoisyTeam(continuous), [0, 1])
    return scrambled(Loop(make_trial("errands", run, **config), envs))


def scrambled(loop):
    """Make every network differ from its target, and every bias from zero."""
    for module in modules_of(loop.algorithm).values():
        perturb(module)
    return loop


def perturb(module, size=0.4):
    for parameter in module.parameters():
        parameter.data += size * torch.randn_like(parameter)


def modules_of(algorithm):
    parts = {k: v for k, v in vars(algorithm).items() if isinstance(v, torch.nn.Module)}
    return {k: v.module if isinstance(v, Target) else v for k, v in parts.items()}


def steps_of(batch):
    """Return each step by `(time, env)`. It knows its `episode`, a list, and its `index` there."""
    steps, following = {}, batch.next_observations()
    for env in range(batch.terminated.shape[1]):
        episode = []
        for time in range(len(batch.terminated)):
            at = time, env
            steps[at] = SimpleNamespace(
                seen=take(batch.observations, at),
                action=batch.actions[at],
                reward=batch.rewards[at],
                next=take(following, at),
                terminated=bool(batch.terminated[at]),
                extras=take(batch.extras, at),
                episode=episode,
                index=len(episode),
            )
            episode.append(steps[at])
            episode = [] if batch.ended[at] else episode
    return steps


def one_update(loop, length=10):
    """Play, give every step a known priority, and let the algorithm learn once.

    The result has the networks as they were `before`, the drawn `steps` with the importance
    `weights` that they should have, their new `priorities`, and the `metrics`.
    """
    algorithm, batch, seen = loop.algorithm, loop.sample(length).batch, {}
    before = SimpleNamespace(**copy.deepcopy(modules_of(algorithm)))
    replay, store, draw = algorithm.replay, algorithm.store, algorithm.replay.draw

    def storing(batch):
        seen["batch"], seen["stored"] = batch, store(batch)
        replay.set_priorities(seen["stored"].ravel(), 1 + seen["stored"].ravel() % 3)
        return seen["stored"]

    algorithm.store, replay.draw = storing, lambda count: seen.setdefault("drawn", draw(count))
    metrics = algorithm._update(batch, 0) | algorithm.summarize()
    steps, drawn = steps_of(seen["batch"]), seen["drawn"]
    weights = ((1 + drawn % 3) ** ALPHA) ** -BETA
    masses = replay.state_dict()["chooser"]["_levels"][0][drawn]
    return SimpleNamespace(
        before=before,
        steps=[steps[tuple(np.argwhere(seen["stored"] == slot)[0])] for slot in drawn],
        weights=torch.tensor(weights / weights.max(), dtype=torch.float32),
        priorities=masses ** (1 / ALPHA),
        metrics=metrics,
    )


def n_step(step, n, gamma=GAMMA):
    """Return the discounted sum of up to `n` rewards, the last step, and the discount after it."""
    ahead = step.episode[step.index : step.index + n]
    rewards = sum(gamma**k * each.reward for k, each in enumerate(ahead))
    return rewards, ahead[-1], 0 if ahead[-1].terminated else gamma ** len(ahead)


def huber(error):
    return error**2 / 2 if abs(error) <= 1 else abs(error) - 0.5


def dense(stream, values):
    """Apply a stream's linear layers, with their noise if they have any, and ReLUs in between."""
    for number, layer in enumerate(each for each in stream if hasattr(each, "weight")):
        weight, bias = layer.weight, layer.bias
        if hasattr(layer, "weight_sigma"):
            weight = weight + layer.weight_sigma * torch.outer(layer.noise_out, layer.noise_in)
            bias = bias + layer.bias_sigma * layer.noise_out
        values = weight @ (values.relu() if number else values) + bias
    return values


def q_head(head, features, choices, dueling, atoms=1):
    """Return `[option, atom]` for each action branch: V + A - mean(A) if it is dueling."""
    outputs = dense(head.advantages, features).view(len(choices), max(choices), atoms)
    branches = [outputs[branch, :options] for branch, options in enumerate(choices)]
    if not dueling:
        return branches
    return [dense(head.value, features) + each - each.mean(0) for each in branches]


def lstm_step(memory, features, state):
    """Return the next hidden and cell states. The first is also the output."""
    (hidden, cell), lstm = state, memory.lstm
    gates = lstm.weight_ih_l0 @ features + lstm.weight_hh_l0 @ hidden
    admit, keep, new, show = (gates + lstm.bias_ih_l0 + lstm.bias_hh_l0).chunk(4)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell


def rescale(value):
    return torch.sign(value) * (torch.sqrt(abs(value) + 1) - 1) + 1e-3 * value


def unrescale(value):
    root = (torch.sqrt(1 + 4e-3 * (abs(value.double()) + 1 + 1e-3)) - 1) / 2e-3
    return (torch.sign(value) * (root**2 - 1)).float()


def own_features(sight, joint, agent):
    """Return what an agent's model makes of its own observation and its id."""
    return sight.encoder((joint["observations"][agent][None], torch.eye(3)[agent][None]))[0]


def central_features(critic, joint, agent, *more):
    """Return what a critic's model makes of the state, for an agent that counts as present."""
    present = joint["present"].float()
    present[agent] = 1
    beside = torch.cat([torch.eye(3)[agent], present, joint["observations"][agent], *more])
    return critic.encoder((joint["state"][None], beside[None]))[0]


def near(value):
    values = value if isinstance(value, list) else [value]
    values = [float(torch.as_tensor(each).detach()) for each in values]
    return pytest.approx(values if isinstance(value, list) else values[0], rel=2e-4, abs=1e-5)


def assert_gradient(trained, reference, loss):
    """Check that the latest step of `trained` followed the gradient of `loss` in `reference`."""
    names, parameters = zip(*reference.named_parameters(), strict=True)
    expected = torch.autograd.grad(loss, parameters, materialize_grads=True, retain_graph=True)
    assert any(each.any() for each in expected)
    for name, gradient in zip(names, expected, strict=True):
        found = trained.get_parameter(name).grad
        assert torch.allclose(found, gradient, rtol=1e-3, atol=2e-5), name
