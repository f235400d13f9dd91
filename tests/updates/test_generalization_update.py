"""DrAC, UCB-DrAC, PPG, DAAC, IDAAC and level replay against their papers' equations.

Most tests leave the keys that their paper fixes at the defaults, so they check those too.
"""

import copy
import math
from collections import deque

import numpy as np
import pytest
import torch
from helpers import make_trial
from on_policy import (
    ENTROPY_COEFF,
    ENVS,
    IMAGES,
    LR,
    MODEL,
    PPO,
    STEPS,
    VF_CLIP,
    VF_COEFF,
    Adam,
    assert_metrics,
    assert_same_weights,
    build,
    gray,
    make_batch,
    minibatches,
    pi,
    policy_terms,
    randomize,
    samples,
    segments,
    standardized,
    update,
    value,
    value_error,
)
from torch.distributions import kl_divergence

from algorithms.generalization.augmentations import augment
from algorithms.generalization.daac import partners
from algorithms.generalization.ppg import AuxiliaryBuffer
from procgen_kit.errors import InputError
from procgen_kit.loading.stored import stored_trial

ALPHA = 0.8
ARMS = [
    "crop",
    "random_conv",
    "grayscale",
    "flip",
    "rotate",
    "cutout_black",
    "cutout",
    "color_jitter",
]


def normalized_samples(batch, net):
    data = samples(batch, net)
    return data | {"advantages": standardized(data["advantages"])}


def ppo_loss(now, values, part):
    terms = policy_terms(now, part, part["advantages"]) | {"vf_loss": value_error(values, part)}
    loss = terms["policy_loss"] + VF_COEFF * terms["vf_loss"] - ENTROPY_COEFF * terms["entropy"]
    return loss, terms


def g_pi(net, plain, augmented):
    with torch.no_grad():
        fixed = pi(net, plain)
    return kl_divergence(fixed, pi(net, augmented)).mean()


def g_v(net, plain, augmented):
    gaps = (value(net, augmented) - value(net, plain).detach()) / net.value_head.scale
    return (gaps**2).mean() / 2


def rescale(algorithm, net):
    """Set the value heads as `normalize_values` might have left them."""
    for head in (algorithm.policy.value_head, net.value_head):
        head.mean.fill_(0.5)
        head.scale.fill_(2)


def drac_epochs(net, adam, data, transform):
    for part in minibatches(data):
        plain = part["observations"]
        augmented = transform(plain)
        loss, terms = ppo_loss(pi(net, plain), value(net, plain), part)
        loss = loss + VF_COEFF * terms.pop("vf_loss") * (1 / net.value_head.scale**2 - 1)
        terms["consistency_loss"] = g_pi(net, plain, augmented) + g_v(net, plain, augmented)
        adam.step(loss + ALPHA * terms["consistency_loss"], **terms)
    return adam.metrics()


def test_drac():
    algorithm, net = build("DrAC", IMAGES, consistency_coeff=ALPHA, **PPO)
    rescale(algorithm, net)
    batch = make_batch(algorithm)
    found, data = update(algorithm, batch), normalized_samples(batch, net)
    expected = drac_epochs(net, Adam(net), data, lambda frames: augment(frames, ["crop"], pad=12))
    assert_metrics(found, expected)
    assert_same_weights(algorithm.policy, net)


def test_without_consistency_ppo_learns_from_the_augmented_frames():
    config = PPO | {"kl_coeff": 0, "normalize_advantages": "batch"}
    algorithm, net = build("PPO", IMAGES, augmentations=["grayscale"], **config)
    batch, adam = make_batch(algorithm), Adam(net)
    found = update(algorithm, batch)
    for part in minibatches(normalized_samples(batch, net)):
        seen = gray(part["observations"])
        loss, terms = ppo_loss(pi(net, seen), value(net, seen), part)
        adam.step(loss, **terms)
    assert_metrics(found, adam.metrics())
    assert_same_weights(algorithm.policy, net)


def test_ucb_drac_learns_with_the_one_augmentation_that_it_picked():
    algorithm, net = build("UCB-DrAC", IMAGES, consistency_coeff=ALPHA, ucb_coeff=100, **PPO)
    assert algorithm.config.augmentations == ARMS
    adam = Adam(net)
    for arm, name in enumerate(ARMS[:3]):
        batch = make_batch(algorithm, arm)
        found, data = update(algorithm, batch), normalized_samples(batch, net)
        expected = drac_epochs(net, adam, data, lambda x, name=name: augment(x, [name], pad=12))
        assert_metrics(found, expected | {"augmentation": arm})
    assert_same_weights(algorithm.policy, net)


@pytest.mark.parametrize("try_all_first", [False, True])
def test_the_bandit_maximises_the_upper_confidence_bound(try_all_first):
    """argmax Q(f) + c √(log t / N(f)), where Q is the mean of the last 10 returns that followed."""
    config = {"augmentations": ARMS[:3], "ucb_coeff": 0.7, "ucb_try_all_first": try_all_first}
    algorithm, _ = build("UCB-DrAC", IMAGES, **config, **PPO)
    counts, followed = np.full(3, 0 if try_all_first else 1), [[], [], []]
    returns, arm = np.random.default_rng(0).normal(0.2, 1, 150), None
    for step, mean_return in enumerate(returns.tolist()):
        if arm is not None:
            followed[arm].append(mean_return)
        q = np.array([np.mean(each[-10:]) if each else 0 for each in followed])
        if counts.all():
            arm = np.argmax(q + 0.7 * np.sqrt(math.log(step + (not try_all_first)) / counts))
        else:
            arm = np.argmin(counts)
        counts[arm] += 1
        targets = torch.tensor([mean_return - 1, mean_return + 1])
        assert algorithm.on_batch({"targets": targets}) == {"augmentation": arm}
    assert counts.min() > 3


def test_level_replay_mixes_rank_and_staleness():
    options = {"env": "procgen_env_wrapper", "env_config": {"num_levels": 5, "start_level": 10}}
    replay = {"temperature": 0.5, "staleness": 0.3}
    algorithm, net = build("PPO", level_replay=replay, **options, **PPO | {"lr": 0})
    assert algorithm.message_for_envs()["level_probabilities"] == pytest.approx([0.2] * 5)
    scores, played = {}, {}
    for count, seeds in enumerate([[10, 11, 11], [13, 13, 12], [11, 13, 13]]):
        batch = make_batch(algorithm, count)
        batch.extras["level_seeds"] = torch.tensor(seeds).expand(STEPS, ENVS)
        update(algorithm, batch)
        data = samples(batch, net)
        for seed in seeds:
            scores[seed] = data["advantages"][data["level_seeds"] == seed].abs().mean().item()
            played[seed] = count
        ranked = sorted(scores, key=scores.get, reverse=True)
        by_rank = np.array([(1 / rank) ** (1 / 0.5) for rank in range(1, len(ranked) + 1)])
        by_age = np.array([count - played[seed] if count else 1 for seed in ranked])
        mixed = 0.7 * by_rank / by_rank.sum() + 0.3 * by_age / by_age.sum()
        expected = np.full(5, 0.2)
        expected[np.array(ranked) - 10] = mixed * len(ranked) / 5
        assert algorithm.message_for_envs()["level_probabilities"] == pytest.approx(expected)
        assert algorithm.levels.scores[np.array(ranked) - 10].tolist() == pytest.approx(
            [scores[seed] for seed in ranked]
        )


@pytest.mark.parametrize(("shared", "detach"), [(False, True), (True, True), (True, False)])
def test_ppg_over_two_phases(shared, detach):
    config = PPO | {"model": MODEL | {"vf_share_layers": shared}, "detach_critic": detach}
    config |= {"aux_interval": 2, "aux_epochs": 2, "aux_minibatch_size": 12, "aux_lr": LR / 2}
    config |= {"clone_coeff": 1.7, "aux_augmentations": ["grayscale"], "num_epochs": 1}
    algorithm, net = build("PPG", IMAGES, **config)
    rescale(algorithm, net)
    adam, aux_adam, buffer = Adam(net), Adam(net, lr=LR / 2), []
    for count in range(4):
        batch = make_batch(algorithm, count)
        found = update(algorithm, batch)
        buffer.append(normalized_samples(batch, net))
        for part in minibatches(buffer[-1], 1):
            seen = part["observations"]
            values = value(net, seen)
            if shared and detach:
                values = 0.5 + 2 * net.value_head.linear(net.encoder(seen).detach())[:, 0]
            part["targets"] = part["targets"] / 2
            loss, terms = ppo_loss(pi(net, seen), values / 2, part)
            adam.step(loss, **terms)
        assert_metrics(found, adam.metrics())
        assert ("aux_kl" in found) == (len(buffer) == 2)
        if len(buffer) < 2:
            continue
        data, buffer = {name: torch.cat([each[name] for each in buffer]) for name in part}, []
        old = copy.deepcopy(net).requires_grad_(False)
        for part in minibatches(data, 2, 3):
            seen = gray(part["observations"])
            heads = [value(net, seen)]
            if not shared:
                heads.append(0.5 + 2 * net.aux_head(net.encoder(seen))[:, 0])
            vf_loss = sum(0.5 * value_error(values, part) / 2**2 for values in heads)
            kl = kl_divergence(pi(old, part["observations"]), pi(net, seen)).mean()
            aux_adam.step(vf_loss + 1.7 * kl, vf_loss=vf_loss, kl=kl)
        assert_metrics(found, aux_adam.metrics("aux_"))
    assert_same_weights(algorithm.policy, net)


def test_a_smaller_auxiliary_buffer_keeps_an_equal_share_of_each_batch():
    algorithm, net = build("PPG", aux_interval=3, aux_buffer_size=16, **PPO | {"lr": 0})
    for count in range(2):
        batch = make_batch(algorithm, count)
        update(algorithm, batch)
        data = samples(batch, net)
        assert algorithm.buffer.size == 5 * (count + 1)
        kept = algorithm.buffer.read(torch.arange(5) + 5 * count, algorithm.device)
        rows = torch.cdist(kept["observations"], data["observations"]).argmin(1)
        assert len(rows.unique()) == 5
        assert rows.max() > 4
        torch.testing.assert_close(kept, {name: data[name][rows] for name in kept})


@pytest.mark.parametrize(
    ("batch_mode", "batch_size", "length", "steps"),
    [
        ("truncate_episodes", 9, 3, [2, 1]),
        ("truncate_episodes", 12, 4, [1, 1, 1]),
        ("truncate_episodes", 3, 1, [3]),
        ("complete_episodes", 3, 3, [1]),
    ],
)
def test_with_an_lstm_ppg_keeps_sequences_of_one_length(batch_mode, batch_size, length, steps):
    model = MODEL | {"use_lstm": True, "lstm_cell_size": 2, "max_seq_len": 4}
    config = {"model": model, "batch_mode": batch_mode, "num_envs_per_env_runner": ENVS}
    config |= {"train_batch_size": batch_size, "minibatch_size": 3, "num_epochs": 1, "lr": 0}
    algorithm, _ = build("PPG", aux_interval=1, aux_epochs=1, aux_minibatch_size=6, **config)
    batch, seen, step = make_batch(algorithm), [], algorithm.aux_optimizer.step
    states = torch.randn(STEPS, ENVS, 2, 2, 2)
    batch.extras.update(state=states, next_state=states)
    algorithm.aux_optimizer.step = lambda loss, data: seen.append(data) or step(loss, data)
    assert update(algorithm, batch)["aux_kl"] == pytest.approx(0, abs=1e-6)
    assert [data["targets"].shape for data in seen] == [(count, length) for count in steps]
    inputs = seen[0]["observations"]
    time, env = (batch.observations == inputs["observations"][0, 0]).all(-1).nonzero()[0]
    assert inputs["observations"][0].equal(batch.observations[time : time + length, env])
    assert inputs["state"][0].equal(states[time, env])


def test_the_auxiliary_buffer_stops_at_its_capacity():
    buffer = AuxiliaryBuffer(5)
    for first in (0, 3):
        buffer.add({"targets": torch.arange(first, first + 3)})
    assert buffer.arrays["targets"][: buffer.size + 1].tolist() == [0, 1, 2, 3, 4]
    assert buffer.size == 5


def actor_loss(net, part):
    """-J_DAAC = -J_π - α_s S_π + α_a L_A."""
    seen = part["observations"]
    terms = policy_terms(pi(net, seen), part, part["advantages"])
    predicted = (net.advantage_head(net.encoder(seen)) * torch.eye(3)[part["actions"]]).sum(1)
    terms["advantage_loss"] = ((predicted - part["advantages"]) ** 2).mean()
    loss = terms["policy_loss"] - ENTROPY_COEFF * terms["entropy"] + 0.6 * terms["advantage_loss"]
    return loss, terms


def daac_optimizers(net):
    actor = Adam(net.encoder, net.action_head, net.advantage_head)
    return actor, Adam(net.value_encoder, net.value_head)


DAAC = PPO | {"num_epochs": 1, "advantage_coeff": 0.6, "value_epochs": 2}


@pytest.mark.parametrize("use", ["no augmentation", "augmented frames", "consistency"])
def test_daac_over_three_batches(use):
    config = DAAC | {"value_interval": 2, "vf_clip_param": VF_CLIP}
    config |= {"augmentations": [] if use == "no augmentation" else ["grayscale"]}
    algorithm, net = build(
        "DAAC", IMAGES, consistency_coeff=ALPHA * (use == "consistency"), **config
    )
    actor, critic = daac_optimizers(net)
    for count in range(3):
        batch = make_batch(algorithm, count)
        found, data = update(algorithm, batch), normalized_samples(batch, net)
        if use == "augmented frames":
            data["observations"] = gray(data["observations"])
        for part in minibatches(data, 1):
            loss, terms = actor_loss(net, part)
            if use == "consistency":
                seen = part["observations"]
                terms["consistency_loss"] = g_pi(net, seen, gray(seen))
            actor.step(loss + ALPHA * terms.get("consistency_loss", 0), **terms)
        for part in minibatches(data, 0 if count == 1 else 2):
            seen = part["observations"]
            terms = {"vf_loss": value_error(value(net, seen), part, VF_CLIP)}
            if use == "consistency":
                terms["vf_consistency_loss"] = g_v(net, seen, gray(seen))
            loss = VF_COEFF * terms["vf_loss"] + ALPHA * terms.get("vf_consistency_loss", 0)
            critic.step(loss, **terms)
        assert_metrics(found, critic.metrics() | actor.metrics())
    assert_same_weights(algorithm.policy, net)


def test_idaac():
    algorithm, net = build("IDAAC", order_coeff=1.4, **DAAC)
    randomize(algorithm.discriminator)
    batch, discriminator = make_batch(algorithm), copy.deepcopy(algorithm.discriminator)
    found, data = update(algorithm, batch), normalized_samples(batch, net)
    (actor, critic), order = daac_optimizers(net), Adam(discriminator)
    other = partners(batch.ended)
    data["partners"] = batch.observations[other, torch.arange(ENVS)].flatten(0, 1)
    data["is_earlier"] = (torch.arange(STEPS)[:, None] < other).flatten()

    def d(part):
        features = [net.encoder(part[name]) for name in ("observations", "partners")]
        return discriminator(torch.cat(features, 1))[:, 0].sigmoid()

    for part in minibatches(data, 1):
        order.step(-torch.where(part["is_earlier"], d(part), 1 - d(part)).log().mean())
    for part in minibatches(data, 1):
        loss, terms = actor_loss(net, part)
        confusion = -(d(part).log() / 2 + (1 - d(part)).log() / 2).mean()
        actor.step(loss + 1.4 * confusion, **terms, confusion_loss=confusion)
    for part in minibatches(data):
        critic.step(VF_COEFF * value_error(value(net, part["observations"]), part))
    assert_metrics(found, actor.metrics() | {"order_loss": order.metrics()["total_loss"]})
    assert_same_weights(algorithm.policy, net)
    assert_same_weights(algorithm.discriminator, discriminator)


def test_idaac_pairs_a_step_with_any_other_of_its_episode():
    algorithm, _ = build("IDAAC", **DAAC)
    batch = make_batch(algorithm)
    batch.terminated[2, 0] = True  # An episode of one step.
    drawn = partners(batch.ended.tile(1, 100)).view(STEPS, 100, ENVS)
    for env, times, _ in segments(batch):
        for time in times:
            assert set(drawn[time, :, env].tolist()) == (set(times) - {time} or {time})
    assert algorithm.prepare(batch)["is_earlier"][2 * ENVS] == 0.5


def test_a_run_of_release_1_keeps_its_settings_and_its_state():
    arms = ["crop", "translate", "cutout", "color"]
    config = PPO | {"augmentations": arms, "level_replay": {}, "env_config": {"num_levels": 2}}
    stored = {"env": "procgen_env_wrapper", "run": "UCB-DrAC", "config": config}
    old = stored_trial("stored", stored).config
    assert (old.augmentation_pad, old.ucb_try_all_first) == (4, True)

    algorithm, _ = build("UCB-DrAC", IMAGES, env=stored["env"], ucb_try_all_first=True, **config)
    returns = [deque(each, 10) for each in ([1.0], [5.0], [2.0], [])]
    bandit = {"counts": [1, 1, 1, 1], "returns": returns, "last": 3}
    levels = {"scores": torch.tensor([1.0, 2]).double(), "age": torch.tensor([0, 0])}
    algorithm._restore({"bandit": bandit, "levels": levels})
    assert algorithm.message_for_envs()["level_probabilities"][1] == pytest.approx(0.95, abs=1e-3)
    assert algorithm.bandit.choose(3.0) == 1
    assert algorithm._state()["bandit"]["returns"] == [[1], [5], [2], [3]]


@pytest.mark.parametrize("key", [{"augmentation_pad": 8}, {"ucb_try_all_first": False}])
def test_a_key_of_a_component_that_is_off_is_refused(key):
    with pytest.raises(InputError, match=f"{next(iter(key))} needs"):
        make_trial(**key)
