"""RND (Burda et al., 2019) and ICM (Pathak et al., 2017), through the update of A2C."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from on_policy import (
    CHOICES,
    ENTROPY_COEFF,
    ENVS,
    STEPS,
    TORQUES,
    VF_COEFF,
    Adam,
    a2c_step,
    assert_metrics,
    assert_same_weights,
    build,
    make_batch,
    samples,
    update,
)
from torch.nn import functional

COEFF, LR = 0.4, 0.5


def curious(kind, acted=CHOICES):
    options = {"type": kind, "coeff": COEFF, "lr": LR}
    weights = {"vf_loss_coeff": VF_COEFF, "entropy_coeff": ENTROPY_COEFF}
    return build("A2C", acted=acted, curiosity=options, **weights)


def rnd(model, before, actions, after):
    """Return each transition's error, and the loss."""
    errors = ((model.predictor(after) - model.target(after)) ** 2).mean(1)
    return errors, errors.mean()


def icm(model, before, actions, after):
    before, after = model.embedding(before), model.embedding(after)
    guess = model.inverse(torch.cat([before, after], 1))
    if actions.is_floating_point():
        inverse = ((guess - actions) ** 2).mean()
    else:
        actions = torch.eye(3)[actions]
        inverse = -(actions * guess.log_softmax(1)).sum(1).mean()
    predicted = model.ahead(torch.cat([before.detach(), actions], 1))
    errors = ((predicted - after.detach()) ** 2).mean(1)
    return errors, 0.8 * inverse + 0.2 * errors.mean()


@pytest.mark.parametrize(("method", "acted"), [(rnd, CHOICES), (icm, CHOICES), (icm, TORQUES)])
def test_the_bonus_and_its_networks_over_two_batches(method, acted):
    algorithm, net = curious(method.__name__, acted)
    model = copy.deepcopy(algorithm._curiosity.model)
    trained = model.predictor if method is rnd else model
    adam, model_adam, seen, all_errors = Adam(net), Adam(trained, lr=LR), [], []
    for seed in range(2):
        batch = make_batch(algorithm, seed)
        found, known = update(algorithm, batch), ~batch.terminated
        seen += batch.observations[1:].flatten(0, 1)
        mean, std = torch.stack(seen).mean(0), torch.stack(seen).std(0, correction=0)
        before, after = batch.observations[:-1], batch.observations[1:].clone()
        after[2, 1] = batch.timeout_observations[0]
        before, after = ((each[known] - mean) / std for each in (before, after))
        errors, loss = method(model, before, batch.actions[known], after)
        model_adam.step(loss)
        all_errors += errors.detach()
        deviation = (torch.stack(all_errors).var(correction=0) + 1e-8).sqrt()
        bonus = torch.zeros(STEPS, ENVS)
        bonus[known] = COEFF * errors.detach() / deviation
        assert bonus.max() < 10 * COEFF
        expected = a2c_step(net, adam, samples(batch, net, batch.rewards + bonus, 1))
        assert_metrics(found, expected | {"intrinsic_reward": bonus.mean().item()})
    assert_same_weights(algorithm._curiosity.model, model)
    assert_same_weights(algorithm.policy, net)


@pytest.mark.parametrize("shape", [(36, 44, 3), (35, 44, 3), (44, 35, 3), (36, 36)])
def test_only_large_images_are_embedded_by_convolutions(shape):
    algorithm, _ = build("A2C", spaces.Box(0, 1, shape, np.float32), curiosity={})
    embedding, images = algorithm._curiosity.model.target, torch.randn(2, *shape)
    first, *rest = embedding.parts[0]
    if shape == (36, 44, 3):
        assert (first.weight.shape, rest[1].weight.shape) == ((16, 3, 8, 8), (32, 16, 4, 4))
        hidden = functional.conv2d(images.movedim(3, 1), first.weight, first.bias, 4).relu()
        hidden = functional.conv2d(hidden, rest[1].weight, rest[1].bias, 2).flatten(1)
    else:
        hidden = functional.linear(images.flatten(1), first.weight, first.bias)
    torch.testing.assert_close(embedding(images), embedding.head(hidden.relu()))


@pytest.mark.parametrize("kind", ["rnd", "icm"])
def test_terminal_steps_earn_and_teach_nothing(kind):
    algorithm, _ = curious(kind)
    batch, before = make_batch(algorithm), copy.deepcopy(algorithm._curiosity.model)
    batch.truncated.fill_(False)
    batch.terminated.fill_(True)
    assert update(algorithm, batch)["intrinsic_reward"] == 0
    assert_same_weights(algorithm._curiosity.model, before)


@pytest.mark.parametrize(("steps", "bonus"), [(1, 1), (2, 10)])
def test_errors_without_a_spread_give_a_bounded_bonus(steps, bonus):
    algorithm, _ = curious("rnd")
    batch = make_batch(algorithm)
    batch.observations.fill_(1)
    batch.timeout_observations.fill_(1)
    batch.terminated.copy_(~batch.truncated)
    batch.terminated[0, : steps - 1] = False
    assert_metrics(update(algorithm, batch), {"intrinsic_reward": COEFF * bonus * steps / 18})
