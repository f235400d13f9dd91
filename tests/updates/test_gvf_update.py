"""PPO's general value functions, against targets that are counted step by step."""

import itertools

import pytest
import torch
from gymnasium.spaces import MultiDiscrete
from on_policy import (
    ENTROPY_COEFF,
    ENVS,
    MODEL,
    PPO,
    STEPS,
    TORQUES,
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

from procgen_kit.api import InputError

GAMMAS = [0, 0.5, 1]
GVF = PPO | {"vf_clip_param": None, "kl_coeff": 0, "gvf": {"gammas": GAMMAS, "loss_coeff": 1.5}}


def discounted_events(batch):
    events = [batch.rewards > 0, batch.rewards < 0, batch.terminated]
    targets = torch.zeros(STEPS, ENVS, 3, len(GAMMAS))
    for start, env, kind in itertools.product(range(STEPS), range(ENVS), range(3)):
        for time in range(start, STEPS):
            if events[kind][time, env]:
                targets[start, env, kind] = torch.tensor([g ** (time - start) for g in GAMMAS])
            if events[kind][time, env] or batch.ended[time, env]:
                break
    return targets.reshape(STEPS * ENVS, -1)


@pytest.mark.parametrize("shared", [True, False])
def test_each_action_learns_how_soon_each_event_comes(shared):
    algorithm, net = build("PPO", **GVF | {"model": MODEL | {"vf_share_layers": shared}})
    batch, adam = make_batch(algorithm), Adam(net)
    batch.rewards[batch.rewards.abs() < 0.8] = 0
    found, data = update(algorithm, batch), samples(batch, net)
    data["events"] = discounted_events(batch)
    assert {0, 0.25, 0.5, 1} <= set(data["events"].flatten().tolist())
    for part in minibatches(data):
        observations, events = part["observations"], part["events"]
        terms = policy_terms(pi(net, observations), part, standardized(part["advantages"]))
        terms["vf_loss"] = value_error(value(net, observations), part, None)
        rows = net.gvf_head.linear((net.value_encoder or net.encoder)(observations)).view(-1, 4, 9)
        chances = (rows[range(len(rows)), part["actions"]] + rows[:, 3]).sigmoid()
        errors = -events * chances.log() - (1 - events) * (1 - chances).log()
        terms["gvf_loss"] = errors.view(-1, 3, 3).mean(2).sum(1).mean()
        loss = terms["policy_loss"] + VF_COEFF * terms["vf_loss"] - ENTROPY_COEFF * terms["entropy"]
        adam.step(loss + 1.5 * terms["gvf_loss"], **terms)
    assert_metrics(found, adam.metrics())
    assert_same_weights(algorithm.policy, net)


def test_a_recurrent_policy_predicts_each_steps_events_from_its_memory():
    model = MODEL | {"use_lstm": True, "lstm_cell_size": 3, "max_seq_len": STEPS}
    one_step = {"model": model, "num_epochs": 1, "minibatch_size": STEPS * ENVS}
    algorithm, net = build("PPO", **GVF | one_step)
    batch = make_batch(algorithm)
    batch.extras["state"] = batch.extras["next_state"] = torch.randn(STEPS, ENVS, 2, 2, 3)
    features = net.features(net.sequences(batch, STEPS)["observations"], critic=True)
    expected = net.gvf_head.cross_entropy(
        features.transpose(0, 1).flatten(0, 1), batch.actions.flatten(), discounted_events(batch)
    )
    assert update(algorithm, batch)["gvf_loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("run", "changes", "cause"),
    [
        ("PPO", {"acted": TORQUES}, "gvf needs Discrete actions"),
        ("PPO", {"acted": MultiDiscrete([2, 3])}, "gvf needs Discrete actions"),
        ("PPO", {"gvf": {"gammas": [1.5]}}, "gammas"),
        ("PPG", {}, "gvf.*auxiliary phase"),
        ("IDAAC", {}, "gvf.*own auxiliary task"),
        ("MAPPO", {}, "gvf.*single agent"),
    ],
)
def test_it_is_refused_where_it_cannot_apply(run, changes, cause):
    with pytest.raises(InputError, match=cause):
        build(run, **GVF | changes)


def test_it_is_refused_by_a_policy_whose_forward_it_would_bypass():
    algorithm, net = build("PPO", **GVF)
    net.__class__ = type("Own", (type(net),), {"forward": lambda self, observations: None})
    with pytest.raises(InputError, match="gvf would bypass the forward of Own"):
        type(algorithm)(algorithm.config, net, algorithm.device)
