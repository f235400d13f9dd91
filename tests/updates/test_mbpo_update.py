"""MBPO's model fit, branched rollouts and mixed minibatches, beside the paper's description."""

import copy
import dataclasses
import functools
import math

import pytest
import torch
from gymnasium import spaces
from helpers import make_trial
from scripted import BOX, OBSERVED, Script, make_off_policy
from torch.distributions import Bernoulli, Normal

from algorithms.actor_critic.sac import SAC
from procgen_kit.api import InputError

STEPS, GAMMA, MEMBERS = 40, 0.9, 4
SCRIPT = Script(STEPS)
SCRIPT.rewards += 9  # Far from 0, so that centring them matters.
STATES = SCRIPT.observations[:-1]
ACTIONS = torch.linspace(-50, 50, 2 * STEPS).sin().view(STEPS, 2)
INPUTS = torch.cat([STATES, ACTIONS], 1)
CHANGES = (SCRIPT.next_observations - STATES) * ~SCRIPT.terminated[:, None]
OUTPUTS = torch.cat([CHANGES, SCRIPT.rewards[:, None]], 1)
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def make(batch=None, **config):
    """Its replay holds the script, and its members disagree."""
    options = {"ensemble_size": MEMBERS, "num_elites": 2, "dynamics_hiddens": [6], "gamma": GAMMA}
    options |= {"dynamics_updates": 1, "num_rollouts": 31, "random_timesteps": 0}
    algorithm = make_off_policy("MBPO", **options | {"training_intensity": None} | config)
    for parameter in algorithm.ensemble.parameters():
        parameter.data.normal_(std=0.6)
    algorithm.slots = algorithm.store(batch or SCRIPT.batch(ACTIONS))[:, 0]
    return algorithm


def predict(ensemble, member, inputs):
    """One member's Gaussian over standardised outputs, and its logit of termination."""
    hidden = (inputs - INPUTS.mean(0)) / INPUTS.std(0, correction=0)
    hidden = hidden @ ensemble.weights[0][member] + ensemble.biases[0][member]
    outputs = hidden * hidden.sigmoid() @ ensemble.weights[1][member] + ensemble.biases[1][member]
    # The soft bounds on the log variance of Chua et al. (2018), at their initial values.
    variance = 1 / ((-outputs[:, 4:8]).exp() + math.exp(-0.5)) + math.exp(-10)
    return Normal(outputs[:, :4], variance.sqrt()), outputs[:, 8]


def standardized(outputs):
    return (outputs - OUTPUTS.mean(0)) / OUTPUTS.std(0, correction=0)


def rows_of(found, table):
    """The row of `table` that each row of `found` equals."""
    distances, rows = (found[..., None, :] - table).abs().amax(-1).min(-1)
    assert distances.max() < 1e-5
    return rows


def record_steps(optimizer):
    minibatches, step = [], optimizer.step
    optimizer.step = lambda loss, data: (minibatches.append(data), step(loss, data))[1]
    return minibatches


def test_each_member_maximises_the_likelihood_of_its_own_sample_of_the_real_steps():
    algorithm = make(dynamics_lr=0.02)
    algorithm.ensemble.biases[1].data[0, 0, 4] = -10  # The lower bound on the variance acts.
    before, minibatches = (
        copy.deepcopy(algorithm.ensemble),
        record_steps(algorithm.dynamics_optimizer),
    )
    algorithm.fit()
    (data,) = minibatches
    rows = rows_of(data["inputs"], INPUTS)
    assert rows.shape == (256, MEMBERS)
    assert not rows[:, 0].equal(rows[:, 1])

    loss = squared_error = 0
    for member, own in enumerate(rows.T):
        gaussian, logits = predict(before, member, INPUTS[own])
        outputs, ends = standardized(OUTPUTS[own]), SCRIPT.terminated[own].float()
        loss += (-2 * gaussian.log_prob(outputs).mean() - math.log(2 * math.pi)) / MEMBERS
        loss -= Bernoulli(logits=logits).log_prob(ends).mean() / MEMBERS
        squared_error += (gaussian.mean - outputs).square().mean().item() / MEMBERS
    metrics = algorithm.summarize()
    assert_close(metrics["dynamics_total_loss"], loss.item())
    assert_close(metrics["dynamics_error"], squared_error)
    gradients = torch.autograd.grad(loss, list(before.parameters()))
    found = [each.grad for each in algorithm.ensemble.parameters()]
    assert_close(found, list(gradients), rtol=1e-3)
    assert_close((algorithm.ensemble.weights[0] - before.weights[0]).abs().max().item(), 0.02)


def test_the_elites_are_the_best_on_steps_that_no_fit_trains_on():
    algorithm = make(ensemble_size=9, num_elites=8, dynamics_updates=3)
    minibatches = record_steps(algorithm.dynamics_optimizer)
    elites = algorithm.fit()
    assert len(minibatches) == 3
    trained = {
        *rows_of(torch.cat([data["inputs"] for data in minibatches]), INPUTS).flatten().tolist()
    }
    held_out = sorted(set(range(STEPS)) - trained)
    assert algorithm.slots[held_out].tolist() == [1, 12, 23, 34]
    means = [predict(algorithm.ensemble, member, INPUTS[held_out])[0].mean for member in range(9)]
    errors = [(mean - standardized(OUTPUTS[held_out])).square().sum() for mean in means]
    assert elites.tolist() == sorted(range(9), key=errors.__getitem__)[:8]


def test_a_rollout_branches_from_a_real_state_and_follows_the_policy_and_random_elites(monkeypatch):
    algorithm = make(rollout_length=[[0, 1], [100, 5]], num_rollouts=199)
    algorithm.fit()
    algorithm.timesteps, elites = 50, [3, 1]
    for member in elites:  # About half of the steps terminate.
        logits = predict(algorithm.ensemble, member, INPUTS)[1]
        algorithm.ensemble.biases[1].data[member, 0, 8] -= logits.mean().item()
    monkeypatch.setattr(torch, "randn_like", lambda tensor: torch.full_like(tensor, 0.7))
    data = algorithm.imagine(torch.tensor(elites))
    states, actions = data["observations"], data["actions"]
    assert_close(actions, algorithm.policy.act(states, True)[0])
    assert data["weights"].eq(1).all()

    options = []
    for member in elites:
        gaussian, logits = predict(algorithm.ensemble, member, torch.cat([states, actions], 1))
        drawn = (gaussian.mean + 0.7 * gaussian.stddev) * OUTPUTS.std(
            0, correction=0
        ) + OUTPUTS.mean(0)
        options.append(
            torch.cat([states + drawn[:, :3], drawn[:, 3:], GAMMA * (logits < 0)[:, None]], 1)
        )
    found = torch.column_stack([data["next_observations"], data["rewards"], data["discounts"]])
    distances, members = (torch.stack(options) - found).abs().amax(2).min(0)
    assert distances.max() < 1e-3

    # Each of the three steps goes on from those of the step before that did not terminate.
    step = torch.arange(200)  # 199, rounded up to share equally among the elites.
    assert members[step].sum() == 100
    assert len(rows_of(states[step], STATES).unique()) > 30
    for _ in range(2):
        alive = step[data["discounts"][step] > 0]
        assert 0 < len(alive) < len(step)
        step = step[-1] + 1 + torch.arange(len(alive))
        assert states[step].sort(0).values.equal(data["next_observations"][alive].sort(0).values)
        assert not states[step].equal(data["next_observations"][alive])  # The elites are redrawn.
    assert step[-1] + 1 == len(states)


@pytest.mark.parametrize("length", [0, 1])
def test_a_rollout_has_at_least_one_step(length):
    algorithm = make(rollout_length=length)
    assert len(algorithm.imagine(algorithm.fit())["rewards"]) == 32


def test_sac_learns_from_a_mix_whose_model_steps_are_renewed_at_the_interval(monkeypatch):
    algorithm = make(train_batch_size=10, real_share=0.3, dynamics_interval=100)
    minibatches, renewed = [], []
    monkeypatch.setattr(SAC, "update", lambda self, data: minibatches.append(data))
    for timesteps in (50, 149, 150, 249, 251):
        before = algorithm.imagined
        algorithm._update(SCRIPT.batch(ACTIONS), timesteps)
        renewed.append(algorithm.imagined is not before)
    assert renewed == [True, False, True, False, True]

    found = torch.column_stack(list(minibatches[-1].values()))
    assert len(found) == 10
    assert_close(found[:3, :5], INPUTS[-10:-7])
    model_steps = torch.column_stack([algorithm.imagined[key] for key in minibatches[-1]])
    assert len(rows_of(found[3:], model_steps).unique()) > 3


def test_an_input_that_was_constant_in_the_fit_is_not_magnified():
    batch = SCRIPT.batch(ACTIONS)
    constant = {"actions": torch.zeros_like(batch.actions), "rewards": torch.ones(STEPS, 1)}
    algorithm = make(dataclasses.replace(batch, **constant))
    imagined = algorithm.imagine(algorithm.fit())
    assert imagined["next_observations"].abs().max() < 50
    assert_close(imagined["rewards"], torch.ones(32))
    assert algorithm.ensemble.input_moments[0, 3:].tolist() == [1, 1]


def test_a_new_ensemble_has_the_authors_initialisation():
    ensemble = make_off_policy("MBPO", dynamics_hiddens=[100], ensemble_size=5).ensemble
    assert ensemble.weights[1].std().item() == pytest.approx(1 / (2 * 100**0.5), rel=0.05)
    assert [tuple(bias.shape) for bias in ensemble.biases] == [(5, 1, 100), (5, 1, 9)]


@pytest.mark.parametrize(
    ("observed", "actions", "message"),
    [(spaces.Discrete(3), BOX, "a vector"), (OBSERVED, spaces.Discrete(3), "bounded Box")],
)
def test_spaces_that_the_ensemble_cannot_model_are_refused(observed, actions, message):
    with pytest.raises(InputError, match=message):
        make_trial("Pendulum-v1", "MBPO").make_policy(observed, actions)
