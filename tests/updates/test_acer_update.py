"""ACER against algorithms 2 and 3 of Wang et al., 2017, with each gradient in closed form."""

import copy
from collections import defaultdict

import pytest
import torch
from on_policy import (
    CHOICES,
    ENTROPY_COEFF,
    GAMMA,
    LR,
    MODEL,
    STEPS,
    TORQUES,
    VF_COEFF,
    Adam,
    assert_metrics,
    assert_same_weights,
    bootstrap,
    build,
    distribution,
    make_batch,
    pi,
    randomize,
    segments,
    update,
    value,
)
from torch.distributions import kl_divergence

from procgen_kit.api import to_tensors
from procgen_kit.loading.stored import stored_trial

C, DELTA, TAU = 1.3, 0.2, 0.25
ACER = {
    "vf_loss_coeff": VF_COEFF,
    "entropy_coeff": ENTROPY_COEFF,
    "tau": TAU,
    "truncation": C,
    "trust_region": DELTA,
    "rollout_fragment_length": STEPS,
    "training_intensity": 1e-6,  # So the step on the fresh batch is the only one.
}


def acer(acted=CHOICES, **config):
    algorithm, policy = build("ACER", acted=acted, **ACER | config)
    randomize(algorithm.average)
    batch = make_batch(algorithm)
    batch.rewards.sub_(1)  # In probabilities, negative advantages reach the trust region.
    return algorithm, policy, copy.deepcopy(algorithm.average.module), batch


def project(g, k, delta):
    """Equation 12."""
    return g if delta is None else g - max(0, (k @ g - delta) / (k @ k)) * k


def discrete_steps(policy, average, batch, delta=DELTA, in_logits=False, length=STEPS):
    """Yield each step's sequence number and terms. `gain` has the policy's gradient."""
    net, critic = policy.network, policy.network.value_encoder or policy.network.encoder
    for sequence, (env, times, last) in enumerate(segments(batch, length)):
        q_ret = 0
        if last is not None:
            q_ret = (pi(net, last[None]).probs * policy.q_head(critic(last[None]))).sum().item()
        for time in reversed(times):
            seen, action = batch.observations[time, env][None], batch.actions[time, env]
            now, slow, q = pi(net, seen), pi(average.network, seen), policy.q_head(critic(seen))[0]
            with torch.no_grad():
                f, f_average = now.probs[0], slow.probs[0]
                rho, v = f / batch.extras["action_parameters"][time, env].softmax(0), f @ q
                q_ret = batch.rewards[time, env] + GAMMA * q_ret
                g = (1 - C / rho).relu() * (q - v) - ENTROPY_COEFF * (f.log() + 1)
                g[action] += min(C, rho[action]) * (q_ret - v) / f[action]
                k = -f_average / f
                if in_logits:
                    g, k = f * (g - f @ g), f - f_average
                z = project(g, k, delta)
            yield (
                sequence,
                {
                    "gain": z @ (net.action_head(net.encoder(seen)) if in_logits else now.probs)[0],
                    "vf_loss": (q_ret - q[action]) ** 2 / 2,
                    "entropy": now.entropy()[0],
                    "kl": kl_divergence(slow, now)[0],
                    "trust_region_fraction": (z != g).any().float(),
                },
            )
            q_ret = (min(1, rho[action]) * (q_ret - q[action]) + v).detach()


def continuous_steps(policy, average, batch):
    net, pieces = policy.network, list(segments(batch))
    noise = torch.randn(len(pieces), STEPS + 1, 2)  # The algorithm draws these, in this order.
    more_noise = torch.randn(5, len(pieces), STEPS + 1, 2)

    def advantage(features, action):
        return policy.q_head(torch.cat([features, action]))[0]

    for sequence, (env, times, last) in enumerate(pieces):
        q_ret = q_opc = bootstrap(net, last)
        for at, time in reversed(list(enumerate(times))):
            seen, action = batch.observations[time, env][None], batch.actions[time, env]
            now, slow, v = pi(net, seen), pi(average.network, seen), value(net, seen)[0]
            mean, std, features = (
                now.mean[0].detach(),
                now.stddev[0].detach(),
                net.value_encoder(seen)[0],
            )
            other = mean + std * noise[sequence, at]
            baseline = (
                sum(advantage(features, mean + std * u) for u in more_noise[:, sequence, at]) / 5
            )
            q, other_q = (v + advantage(features, each) - baseline for each in (action, other))
            with torch.no_grad():
                mu = distribution(batch.extras["action_parameters"][time, env], False)
                rho, other_rho = (
                    (now.log_prob(a)[0] - mu.log_prob(a)).exp() for a in (action, other)
                )
                score, other_score = (
                    torch.cat([(a - mean) / std**2, ((a - mean) / std) ** 2 - 1])
                    for a in (action, other)
                )
                q_ret, q_opc = (batch.rewards[time, env] + GAMMA * each for each in (q_ret, q_opc))
                g = min(C, rho) * (q_opc - v) * score
                g += max(0, 1 - C / other_rho) * (other_q - v) * other_score
                g[2:] += ENTROPY_COEFF
                gap = mean - slow.mean[0]
                k = torch.cat([gap / std**2, 1 - (slow.variance[0] + gap**2) / std**2])
                z, v_target = project(g, k, DELTA), min(1, rho) * (q_ret - q) + v
            yield (
                sequence,
                {
                    "gain": z @ torch.cat([now.mean[0], net.log_std]),
                    "vf_loss": ((q_ret - q) ** 2 + (v_target - v) ** 2) / 2,
                    "entropy": now.entropy()[0],
                    "kl": kl_divergence(slow, now)[0],
                    "trust_region_fraction": (z != g).any().float(),
                },
            )
            q_ret = (min(1, rho ** (1 / 2)) * (q_ret - q) + v).detach()
            q_opc = (q_opc - q + v).detach()


def descend(policy, steps, weights=(1,) * 18):
    terms = defaultdict(list)
    for sequence, step in steps:
        for name, term in step.items():
            terms[name].append(weights[sequence] * term)
    means, adam = {name: torch.stack(each).mean() for name, each in terms.items()}, Adam(policy)
    adam.step(-means.pop("gain") + VF_COEFF * means["vf_loss"], **means)
    return adam.metrics()


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"model": MODEL | {"vf_share_layers": True}},
        {"trust_region_in_logits": True},
        {"trust_region": None},
    ],
)
def test_discrete_actions(config):
    algorithm, policy, average, batch = acer(**config)
    found, delta = update(algorithm, batch), config.get("trust_region", DELTA)
    steps = discrete_steps(policy, average, batch, delta, "trust_region_in_logits" in config)
    expected = descend(policy, steps)
    assert delta is None or 0.1 < expected["trust_region_fraction"] < 0.9
    assert_metrics(found, expected | {"updates": 1})
    assert_same_weights(algorithm.policy, policy)
    for slow, fast in zip(average.parameters(), policy.parameters(), strict=True):
        slow.data = (1 - TAU) * slow.data + TAU * fast.data
    assert_same_weights(algorithm.average.module, average)


def test_a_sequence_ends_by_bootstrapping_from_the_step_after_it():
    algorithm, policy, average, batch = acer(rollout_fragment_length=4)
    found = update(algorithm, batch)
    assert_metrics(found, descend(policy, discrete_steps(policy, average, batch, length=4)))
    assert_same_weights(algorithm.policy, policy)


def test_continuous_actions():
    algorithm, policy, average, batch = acer(TORQUES)
    found = update(algorithm, batch)
    expected = descend(policy, continuous_steps(policy, average, batch))
    assert 0.1 < expected["trust_region_fraction"] < 0.9
    assert_metrics(found, expected)
    assert_same_weights(algorithm.policy, policy)


def test_replayed_sequences_are_weighted_and_get_their_errors_as_priorities():
    algorithm, policy, average, batch = acer(num_steps_sampled_before_learning_starts=19)
    slots, weights = algorithm.store(batch), torch.tensor([0.2, 1, 0.5, 0.9, 0.4])
    algorithm.optimizer.lr = LR
    firsts = slots[[0, 0, 0, 2, 3], [0, 1, 2, 0, 1]]
    errors = algorithm.update(to_tensors(algorithm.read(firsts)) | {"weights": weights})
    steps, sums = list(discrete_steps(policy, average, batch)), torch.zeros(5)
    for sequence, step in steps:
        sums[sequence] += 2 * step["vf_loss"].item()
    torch.testing.assert_close(errors, (weights * sums / (len(steps) / 5)).sqrt())
    assert_metrics(algorithm.summarize(), descend(policy, steps, weights))
    assert_same_weights(algorithm.policy, policy)


def test_training_intensity_counts_the_steps_of_replayed_sequences():
    config = {"training_intensity": 4, "train_batch_size": 4}
    algorithm, *_, batch = acer(**config, num_steps_sampled_before_learning_starts=18)
    assert update(algorithm, batch)["updates"] == 1 + 4 * 18 / (4 * STEPS)


def test_a_probability_that_underflows_leaves_the_gradient_finite():
    algorithm, *_, batch = acer()
    algorithm.policy.network.action_head.bias.data[0] = -200
    update(algorithm, batch)
    assert all(parameter.isfinite().all() for parameter in algorithm.policy.parameters())


def test_a_run_of_release_1_keeps_its_trust_region():
    stored = {"env": "CartPole-v1", "run": "ACER", "config": {"trust_region": 1}}
    assert stored_trial("stored", stored).config.trust_region_in_logits
