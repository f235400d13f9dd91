"""A2C, IMPALA and off-policy PPO against their equations, and the rewards that they learn from."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from on_policy import (
    CHOICES,
    CLIP,
    ENTROPY_COEFF,
    ENVS,
    GAMMA,
    LAMBDA,
    STEPS,
    TORQUES,
    VF_COEFF,
    Adam,
    a2c_step,
    assert_metrics,
    assert_same_weights,
    bootstrap,
    build,
    distribution,
    make_batch,
    pi,
    samples,
    segments,
    standardized,
    update,
    value,
)
from torch.distributions import kl_divergence

from procgen_kit.learning.normalizers import RewardScaler

WEIGHTS = {"vf_loss_coeff": VF_COEFF, "entropy_coeff": ENTROPY_COEFF}


@pytest.mark.parametrize("acted", [CHOICES, TORQUES])
def test_a2c(acted):
    schedule = {"entropy_coeff": [[0, 0], [200, 2 * ENTROPY_COEFF]], "lambda": LAMBDA}
    algorithm, net = build("A2C", acted=acted, **WEIGHTS | schedule)
    batch = make_batch(algorithm)
    found, data = update(algorithm, batch, 100), samples(batch, net)
    explained = float(1 - data["advantages"].var() / data["targets"].var())
    assert_metrics(found, a2c_step(net, Adam(net), data) | {"vf_explained_var": explained})
    assert_same_weights(algorithm.policy, net)


@pytest.mark.parametrize("clip", [True, 0.8])
def test_rewards_are_clipped_and_divided_by_the_deviation_of_all_running_returns(clip):
    scaling = {"clip_rewards": clip, "normalize_rewards": True, "normalize_rewards_gamma": 0.6}
    algorithm, net = build("A2C", **WEIGHTS, **scaling)
    adam, running, returns = Adam(net), np.zeros((2, ENVS)), []
    for seed, source in enumerate([0, 1, 0]):  # The third batch continues the first.
        batch = replace(make_batch(algorithm, seed), source=source)
        rewards = torch.sign(batch.rewards) if clip is True else batch.rewards.clip(-0.8, 0.8)
        for time, env in np.ndindex(STEPS, ENVS):
            returns.append(0.6 * running[source, env] + rewards[time, env].item())
            running[source, env] = 0 if batch.ended[time, env] else returns[-1]
        found, data = update(algorithm, batch), samples(batch, net, rewards / np.std(returns), 1)
        assert_metrics(found, a2c_step(net, adam, data))
    assert_same_weights(algorithm.policy, net)


def test_each_agent_has_a_running_return_that_its_env_ends():
    rewards, ended = torch.arange(12.0).view(2, 2, 3), torch.tensor([[True, False], [False, False]])
    returns = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9 + 3 / 2, 10 + 4 / 2, 11 + 5 / 2]
    torch.testing.assert_close(RewardScaler(0.5)(rewards, ended), rewards / np.std(returns))


@pytest.mark.parametrize("sign", [1, -1])
def test_scaled_rewards_stop_at_ten(sign):
    algorithm, net = build("A2C", **WEIGHTS, normalize_rewards=True, normalize_rewards_gamma=0)
    batch = make_batch(algorithm)
    batch.rewards.add_(100 * sign)
    found, data = update(algorithm, batch), samples(batch, net, batch.rewards * 0 + 10 * sign, 1)
    assert_metrics(found, a2c_step(net, Adam(net), data))


def test_observations_are_standardised_by_the_batches_before():
    algorithm, _ = build("A2C", observation_filter="MeanStdFilter")
    batches = [make_batch(algorithm, seed) for seed in range(2)]
    for batch in batches:
        update(algorithm, batch)
    seen = torch.cat([batch.observations[:-1] for batch in batches]).flatten(0, 1)
    scores = torch.tensor([[-11.0, 0.5], [2, 12]])
    inputs = seen.mean(0) + scores * seen.std(0, correction=0)
    torch.testing.assert_close(algorithm.policy.encoder[0](inputs), scores.clip(-10, 10))


@torch.no_grad()
def v_trace(batch, net, most_rho, most_pg_rho):
    """Equation 1 of Espeholt et al., 2018, with c̄ = 1, and the advantages of section 4.2."""
    targets, advantages, largest = torch.zeros(STEPS, ENVS), torch.zeros(STEPS, ENVS), 0
    for env, times, last in segments(batch):
        seen, rewards = batch.observations[times, env], batch.rewards[times, env].tolist()
        logs = pi(net, seen).log_prob(batch.actions[times, env])
        ratios = (logs - batch.extras["log_probs"][times, env]).exp().tolist()
        v, count = [*value(net, seen).tolist(), bootstrap(net, last)], len(times)
        vs, largest = list(v), max(largest, *ratios)
        for s in range(count):
            for t in range(s, count):
                trace = math.prod(min(1, ratio) for ratio in ratios[s:t])
                delta = min(most_rho, ratios[t]) * (rewards[t] + GAMMA * v[t + 1] - v[t])
                vs[s] += GAMMA ** (t - s) * trace * delta
        for s, time in enumerate(times):
            targets[time, env] = vs[s]
            advantage = rewards[s] + GAMMA * vs[s + 1] - v[s]
            advantages[time, env] = min(most_pg_rho, ratios[s]) * advantage
    assert largest > max(most_rho, most_pg_rho)
    return {"targets": targets.flatten(), "advantages": advantages.flatten()}


def test_impala():
    limits = {"vtrace_clip_rho_threshold": 1.6, "vtrace_clip_pg_rho_threshold": 1.3}
    algorithm, net = build("IMPALA", num_epochs=2, **WEIGHTS, **limits)
    batch, adam = make_batch(algorithm), Adam(net)
    found, steps = update(algorithm, batch), []
    for _ in range(2):
        data = samples(batch, net) | v_trace(batch, net, 1.6, 1.3)
        kl = kl_divergence(distribution(data["action_parameters"]), pi(net, data["observations"]))
        steps.append(a2c_step(net, adam, data) | {"kl": kl.mean().item()})
    assert_metrics(found, {name: (steps[0][name] + steps[1][name]) / 2 for name in steps[0]})
    assert_same_weights(algorithm.policy, net)


def test_off_policy_ppo(monkeypatch):
    config = {"n_step": 2, "clip_param": CLIP, "replay_buffer_config": {"type": "prioritized"}}
    algorithm, policy = build("OffPolicyPPO", **WEIGHTS, **config)
    batch, net, replay = make_batch(algorithm), policy.network, algorithm.replay
    batch.extras["log_probs"][3:] -= 1
    weights, slots, priorities, add = torch.rand(STEPS * ENVS), [], [], replay.add
    monkeypatch.setattr(replay, "add", lambda *arguments: slots.append(add(*arguments)))
    monkeypatch.setattr(replay, "draw", lambda count: slots[0].flatten())
    monkeypatch.setattr(replay, "weights", lambda *_: weights.numpy())
    monkeypatch.setattr(replay, "set_priorities", lambda _, errors: priorities.extend(errors))
    found, data, targets = update(algorithm, batch), samples(batch, net), torch.zeros(STEPS, ENVS)

    for env, times, last in segments(batch):
        v = [*value(net, batch.observations[times, env]).tolist(), bootstrap(net, last)]
        for i, time in enumerate(times):
            rewards = batch.rewards[times[i : i + 2], env].tolist()
            terms = [*rewards, v[i + len(rewards)]]
            targets[time, env] = sum(GAMMA**k * term for k, term in enumerate(terms))
    now, errors = (
        pi(net, data["observations"]),
        targets.flatten() - value(net, data["observations"]),
    )
    advantages = standardized(errors.detach())
    ratios = (now.log_prob(data["actions"]) - data["log_probs"]).exp()
    assert ((ratios > 3) & (advantages < 0)).any()
    clipped = torch.where(advantages > 0, ratios.clamp(max=1 + CLIP), ratios.clamp(1 - CLIP, 3))
    terms = {
        "policy_loss": -(weights * clipped * advantages).mean(),
        "vf_loss": (weights * errors**2 / 2).mean(),
        "entropy": now.entropy().mean(),
        "clip_fraction": ((ratios < 1 - CLIP) | (ratios > 1 + CLIP)).float().mean(),
    }
    adam = Adam(net)
    loss = terms["policy_loss"] + VF_COEFF * terms["vf_loss"] - ENTROPY_COEFF * terms["entropy"]
    adam.step(loss, **terms)
    assert_metrics(found, adam.metrics())
    assert_same_weights(algorithm.policy, policy)
    assert priorities == pytest.approx(errors.tolist(), abs=1e-5)
