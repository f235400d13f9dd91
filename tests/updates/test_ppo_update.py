"""PPO against Schulman et al., 2017, with GAE and the normalisation of advantages and values."""

import math

import pytest
import torch
from on_policy import (
    CHOICES,
    ENTROPY_COEFF,
    ENVS,
    GAMMA,
    MODEL,
    PPO,
    STEPS,
    TORQUES,
    VF_CLIP,
    VF_COEFF,
    Adam,
    assert_metrics,
    assert_same_weights,
    build,
    make_batch,
    minibatches,
    pi,
    policy_terms,
    samples,
    standardized,
    update,
    value,
    value_error,
)

from algorithms.policy_gradient.components import Component
from algorithms.policy_gradient.ppo import standardize
from procgen_kit.api import InputError

KL_COEFF = 0.6


def ppo_epochs(net, adam, data, config):
    normalize, scale = config.get("normalize_advantages", True), net.value_head.scale
    if normalize == "batch":
        data = data | {"advantages": standardized(data["advantages"])}
    for part in minibatches(data):
        advantages = standardized(part["advantages"]) if normalize is True else part["advantages"]
        now = pi(net, part["observations"])
        terms = policy_terms(now, part, advantages, config.get("dual_clip_param"))
        clip = config["vf_clip_param"] and config["vf_clip_param"] * scale
        terms["vf_loss"] = value_error(value(net, part["observations"]), part, clip) / scale**2
        terms["vf_loss"] /= 2 if config.get("vf_loss_halved") else 1
        loss = terms["policy_loss"] + VF_COEFF * terms["vf_loss"] - ENTROPY_COEFF * terms["entropy"]
        adam.step(loss + config["kl_coeff"] * terms["kl"], **terms)
    return adam.metrics()


@pytest.mark.parametrize(
    ("acted", "changes"),
    [
        (CHOICES, {}),
        (TORQUES, {"dual_clip_param": 1.5}),
        (CHOICES, {"dual_clip_param": 1.5, "vf_loss_halved": True, "normalize_advantages": False}),
        (CHOICES, {"normalize_advantages": "batch", "vf_clip_param": None, "kl_coeff": 0}),
        (CHOICES, {"model": MODEL | {"vf_share_layers": True}}),
    ],
)
def test_two_epochs_of_two_minibatches(acted, changes):
    config = PPO | {"vf_clip_param": VF_CLIP, "kl_coeff": KL_COEFF} | changes
    algorithm, net = build("PPO", acted=acted, **config)
    batch = make_batch(algorithm)
    found, data = update(algorithm, batch), samples(batch, net)
    expected = ppo_epochs(net, Adam(net), data, config)
    assert 0.3 < expected["clip_fraction"] < 1
    expected["vf_explained_var"] = float(1 - data["advantages"].var() / data["targets"].var())
    assert_metrics(found, expected | {"entropy_coeff": ENTROPY_COEFF})
    assert_same_weights(algorithm.policy, net)


def test_values_are_learnt_in_units_of_all_targets_so_far():
    config = PPO | {"vf_clip_param": VF_CLIP, "kl_coeff": 0, "normalize_values": True}
    algorithm, net = build("PPO", **config)
    adam, head, seen = Adam(net), net.value_head, torch.zeros(0)
    for seed in range(2):
        batch = make_batch(algorithm, seed)
        batch.rewards.mul_(1 + 2 * seed)
        found, data = update(algorithm, batch), samples(batch, net)
        seen = torch.cat([seen, data["targets"]])
        mean, scale = seen.mean(), seen.std(correction=0)
        head.linear.weight.data *= head.scale / scale  # PopArt's equations keep the predictions.
        head.linear.bias.data = (head.scale * head.linear.bias.data + head.mean - mean) / scale
        head.mean, head.scale = mean, scale
        assert_metrics(found, ppo_epochs(net, adam, data, config))
        assert_same_weights(algorithm.policy, net)


def test_constant_targets_leave_the_value_scale_at_its_floor():
    algorithm, _ = build("PPO", **PPO | {"normalize_values": True, "gamma": 0})
    batch = make_batch(algorithm)
    batch.rewards.fill_(2)
    batch.extras["values"].round_()
    assert math.isnan(update(algorithm, batch)["vf_explained_var"])
    assert algorithm.policy.value_head.scale.item() == pytest.approx(0.01)


@pytest.mark.parametrize(("kl", "factor"), [(0.49, 0.5), (0.51, 1), (1.99, 1), (2.01, 1.5)])
def test_the_kl_coefficient_adapts_to_the_kl_in_units_of_its_target(kl, factor):
    config = PPO | {"lr": 0, "kl_coeff": KL_COEFF}
    algorithm, _ = build("PPO", **config)
    measured = update(algorithm, make_batch(algorithm))["kl"]
    algorithm, _ = build("PPO", **config, kl_target=measured / kl)
    used = [update(algorithm, make_batch(algorithm))["kl_coeff"] for _ in range(2)]
    assert used == pytest.approx([KL_COEFF, KL_COEFF * factor])


def test_a_single_advantage_is_not_standardised():
    assert standardize(torch.tensor([3.0])).tolist() == [3]
    assert standardize(torch.tensor([3.0, 7])).tolist() == [-1, 1]
    assert standardize(torch.tensor([3.0, 3])).tolist() == [0, 0]


@pytest.mark.parametrize(("shared", "size", "sequences"), [(True, 8, 2), (False, 3, 1)])
def test_with_an_lstm_the_sequences_replay_what_was_played(shared, size, sequences):
    model = MODEL | {"use_lstm": True, "lstm_cell_size": 3, "max_seq_len": 4}
    config = PPO | {"model": model | {"vf_share_layers": shared}, "lambda": 0, "lr": 0}
    algorithm, net = build("PPO", **config | {"minibatch_size": size, "num_epochs": 1})
    batch, played = make_batch(algorithm), []
    state = net.initial_state(torch.arange(ENVS))
    assert not state.any()

    def step(observations, state):
        """Return logits, values and the next `[env, network, 2, width]`, by the bare LSTMs."""
        outputs, after = [], []
        for at, memory in enumerate(net.memories):
            features = (net.value_encoder if at else net.encoder)(observations)[:, None]
            output, both = memory.lstm(features, tuple(state[None, :, at, i] for i in range(2)))
            outputs.append(output[:, 0])
            after.append(torch.cat(both).transpose(0, 1))
        values = net.value_head.linear(outputs[-1])[:, 0]
        return net.action_head(outputs[0]), values, torch.stack(after, 1)

    with torch.no_grad():
        following = torch.zeros(STEPS, ENVS)
        for time in range(STEPS):
            seen = batch.observations[time]
            batch.actions[time], extras, after = algorithm.policy.act_with_state(seen, state, True)
            found = extras["action_parameters"], extras["values"], after
            torch.testing.assert_close(found, step(seen, state))
            ahead = batch.observations[time + 1].clone()
            ahead[batch.truncated[time]] = batch.timeout_observations[0]
            following[time] = step(ahead, after)[1] * ~batch.terminated[time]
            played.append(extras)
            state = after * ~batch.ended[time, :, None, None, None]
    batch.extras.update({key: torch.stack([each[key] for each in played]) for key in played[0]})

    targets = batch.rewards + GAMMA * following
    expected = torch.cat([targets[:4].T, targets[2:].T])  # The last sequence overlaps the first.
    torch.testing.assert_close(algorithm.prepare(batch)["targets"], expected)
    steps = []
    algorithm.spy = Component()
    algorithm.spy.minibatch = lambda data, rows: steps.append(len(rows)) or (data, rows)
    errors = (targets - batch.extras["values"]) ** 2
    vf_loss = torch.cat([errors[:4], errors[2:]]).mean().item()
    assert_metrics(update(algorithm, batch), {"kl": 0, "clip_fraction": 0, "vf_loss": vf_loss})
    assert steps == [sequences] * (6 // sequences)


def test_a_users_component_adds_to_the_loss_and_to_the_metrics():
    class Penalty(Component):
        def on_batch(self, data):
            return {"samples": len(data["targets"])}

        def loss(self, network, outputs, data):
            return 3 * outputs.values.mean(), {"mean_value": outputs.values.mean()}

    (plain, net), (algorithm, _) = (build("PPO", **PPO | {"lr": 0}) for _ in range(2))
    algorithm.penalty, batch = Penalty(), make_batch(plain)
    mean_value = value(net, samples(batch, net)["observations"]).mean().item()
    total = update(plain, batch)["total_loss"] + 3 * mean_value
    expected = {"samples": 18, "mean_value": mean_value, "total_loss": total}
    assert_metrics(update(algorithm, batch), expected)
    assert algorithm.message_for_envs() is None


HL_GAUSS = PPO | {"vf_clip_param": None, "kl_coeff": 0}


@pytest.mark.parametrize("shared", [True, False])
def test_hl_gauss_fits_a_truncated_gaussian_around_each_target(shared):
    support = {"num_bins": 6, "v_min": -1, "v_max": 2, "smoothing": 0.9}
    model = MODEL | {"vf_share_layers": shared}
    algorithm, net = build("PPO", **HL_GAUSS | {"hl_gauss": support, "model": model})
    edges, adam = torch.tensor([-1, -0.5, 0, 0.5, 1, 1.5, 2]), Adam(net)
    batch = make_batch(algorithm)
    found, data = update(algorithm, batch), samples(batch, net)
    for part in minibatches(data):
        terms = policy_terms(pi(net, part["observations"]), part, standardized(part["advantages"]))
        gaussian = torch.distributions.Normal(part["targets"].clamp(-1, 2)[:, None], 0.45)
        below = gaussian.cdf(edges)
        mass = (below[:, 1:] - below[:, :-1]) / (below[:, -1:] - below[:, :1])
        logits = net.value_head.linear((net.value_encoder or net.encoder)(part["observations"]))
        terms["vf_loss"] = torch.nn.functional.cross_entropy(logits, mass)
        loss = terms["policy_loss"] + VF_COEFF * terms["vf_loss"] - ENTROPY_COEFF * terms["entropy"]
        adam.step(loss, **terms)
    outside = float(((data["targets"] < -1) | (data["targets"] > 2)).float().mean())
    assert 0 < outside < 1
    assert_metrics(found, adam.metrics() | {"vf_outside_support": outside})
    assert_same_weights(algorithm.policy, net)


@pytest.mark.parametrize(
    ("run", "changes", "cause"),
    [
        ("PPO", {"vf_clip_param": 10}, "needs vf_clip_param: null"),
        ("PPO", {"normalize_values": True}, "needs normalize_values: false"),
        ("PPO", {"vf_loss_halved": True}, "needs vf_loss_halved: false"),
        ("PPO", {"hl_gauss": {"v_min": 10}}, "v_min should be below v_max"),
        ("PPG", {}, "hl_gauss.*auxiliary phase"),
        ("IDAAC", {}, "hl_gauss.*regression"),
        ("MAPPO", {}, "hl_gauss.*regression"),
    ],
)
def test_hl_gauss_is_refused_where_it_cannot_apply(run, changes, cause):
    with pytest.raises(InputError, match=cause):
        build(run, **HL_GAUSS | {"hl_gauss": {}} | changes)


def test_hl_gauss_is_refused_by_a_subclass_that_would_bypass_it():
    algorithm, net = build("PPO", **HL_GAUSS | {"hl_gauss": {}})
    data = samples(make_batch(algorithm), net)
    with pytest.raises(InputError, match="uses the squared error"):
        algorithm.value_error(data["values"], data)
    net.__class__ = type("Own", (type(net),), {"forward": lambda self, observations: None})
    with pytest.raises(InputError, match="bypass the forward of Own"):
        type(algorithm)(algorithm.config, net, algorithm.device)
