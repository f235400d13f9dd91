"""What replay draws and how it weighs it, and when updates and target updates happen."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import Counting, Loop, make_trial
from replayed import near, solo, steps_of

from procgen_kit.api import Replay, ReplayOptions, Target
from procgen_kit.replay.config import HindsightOptions
from procgen_kit.replay.samplers import PrioritizedSampler, UniformSampler

SEQUENCES = {"sequence_length": 2, "burn_in": 0, "memory_size": 4}


def open_slots(replay):
    return set(np.flatnonzero(replay.state_dict()["chooser"]["is_open"]).tolist())


@pytest.mark.parametrize("fragment", [1, 2, 6])
@pytest.mark.parametrize(
    ("run", "config", "needed"),
    [("DQN", {}, 1), ("DQN", {"n_step": 2}, 2), ("R2D2", SEQUENCES | {"n_step": 3}, 4)],
)
def test_a_sample_is_drawn_once_it_has_stopped_growing(run, config, needed, fragment):
    loop, slots = solo(run, hiddens=[], **config), np.zeros((0, 2), int)
    while len(slots) < 10:
        slots = np.concatenate([slots, loop.algorithm.store(loop.sample(fragment).batch)])
        over = len(slots) // 7 * 7
        whole = slots[: max(over, len(slots) - needed + 1)]
        assert open_slots(loop.algorithm.replay) == set(whole.ravel().tolist())


def test_a_sample_gets_the_largest_priority_when_it_is_complete_and_then_keeps_its_own():
    loop = solo(
        "DQN", hiddens=[], n_step=3, replay_buffer_config={"type": "prioritized", "alpha": 1}
    )
    replay, first = loop.algorithm.replay, loop.algorithm.store(loop.sample(3).batch)
    replay.set_priorities(first[0], np.array([5, 0.5]))
    loop.algorithm.store(loop.sample(1).batch)
    masses = replay.state_dict()["chooser"]["_levels"][0]
    assert masses[first].ravel().tolist() == near([5, 0.5, 5, 5, 0, 0])


def test_a_runner_whose_waiting_steps_were_overwritten_opens_no_other_runners_steps():
    config = {"n_step": 5, "train_batch_size": 1, "replay_buffer_config": {"capacity": 38}}
    slow, fast = (solo("DQN", hiddens=[], **config) for _ in range(2))
    fast.sample(1)
    replay = slow.algorithm.replay
    slow.algorithm.store(slow.sample(4).batch)
    latest = slow.algorithm.store(replace(fast.sample(14).batch, source=1))
    slow.algorithm.store(slow.sample(1).batch)
    assert open_slots(replay) == set((latest[:-1] % 38).ravel().tolist())


def test_transitions_sum_n_rewards_and_bootstrap_unless_the_episode_terminated():
    loop = solo("DQN", hiddens=[], n_step=3, replay_buffer_config={"capacity": 40})
    loop.algorithm.store(loop.sample(14).batch)  # The next batch wraps around the ring.
    batch = loop.sample(9).batch
    slots, steps = loop.algorithm.store(batch), steps_of(batch)
    data = loop.algorithm.read(slots.ravel())
    for row, at in enumerate(np.ndindex(slots.shape)):
        ahead = steps[at].episode[steps[at].index :][:3]
        assert data["rewards"][row] == near(sum(0.8**k * s.reward for k, s in enumerate(ahead)))
        assert data["discounts"][row] == near(0.8 ** len(ahead) * (not ahead[-1].terminated))
        assert (
            ahead[-1].terminated or (data["next_observations"][row] == ahead[-1].next.numpy()).all()
        )


def test_a_full_ring_draws_only_sequences_that_still_have_their_burn_in():
    options = ReplayOptions(type="prioritized", capacity=10, alpha=1, max_reuse=3)
    loop, replay = Loop(make_trial(run="RandomPolicy"), Counting([99])), Replay(options, history=2)
    for _ in range(4):
        replay.add(loop.sample(4).batch)
        replay.draw(99)
    assert (replay.added, replay.latest(99).tolist()) == (16, list(range(7, 16)))
    assert replay.latest(3).tolist() == [14, 15]
    assert replay.state_dict()["uses"][[3, 4, 5]].tolist() == [1] * 3
    drawn = np.unique(replay.draw(99))
    assert drawn.tolist() == list(range(9, 16))
    seen = replay.sequences(drawn, 2, 2)["observations"][..., 0]
    assert seen.tolist() == (drawn[:, None] + np.arange(-2, 2)).tolist()
    assert replay.episodes(np.array([14]))["observations"].ravel().tolist() == [14, 15, 16]
    replay.set_priorities(np.array([15]), np.array([4.0]))
    assert replay.state_dict()["chooser"]["_levels"][0][5] == near(4)


@pytest.mark.parametrize("capacity", [20, 33, 1100])
def test_prioritised_sampling_inverts_the_cumulative_priorities_once_in_each_stratum(capacity):
    sampler, random = PrioritizedSampler(capacity, alpha=0.7), np.random.default_rng(0)
    indices, errors = np.arange(capacity), random.normal(size=capacity)
    is_open = indices % 5 != 1
    sampler.set_open(indices, is_open)
    sampler.set_priorities(indices, errors)
    sampler.set_priorities(indices[:2], np.array([1, np.nan]))  # This is ignored.
    chances = (np.abs(errors) + 1e-6) ** 0.7 * is_open
    chances /= chances.sum()
    drawn = sampler.sample(50, capacity, np.random.default_rng(1))
    points = (np.arange(50) + np.random.default_rng(1).random(50)) / 50
    assert drawn.tolist() == np.searchsorted(chances.cumsum(), points).tolist()
    weights = (is_open.sum() * chances[drawn]) ** -0.6
    assert sampler.weights(0.6).tolist() == near(list(weights / weights.max()))
    assert sampler.count == is_open.sum()


def test_a_sample_without_error_can_still_be_drawn_and_a_first_one_has_priority_1():
    sampler = PrioritizedSampler(2, alpha=0.5)
    sampler.set_open(np.arange(2), True)
    sampler.set_priorities(np.array([0]), np.zeros(1))
    assert sampler.state_dict()["_levels"][0][:2].tolist() == pytest.approx([1e-3, 1])


@pytest.mark.parametrize("filled", [8, 2000])
def test_uniform_sampling_draws_each_open_index_alike(filled):
    sampler = UniformSampler(3000)
    sampler.set_open(np.array([0, 3, 5, 7]), True)
    sampler.set_open(np.array([3, 4]), False)
    drawn = sampler.sample(3000, filled, np.random.default_rng(0))
    assert (len(drawn), sampler.count) == (3000, 3)
    assert np.bincount(drawn).tolist() == pytest.approx([1000, 0, 0, 0, 0, 1000, 0, 1000], rel=0.07)


@pytest.mark.parametrize("ends", [True, False])
def test_hindsight_relabels_with_the_goal_that_the_next_step_achieved(ends):
    her = {"share": 1, "horizon": 1, "success_reward": 5, "success_ends_episode": ends}
    loop = Loop(
        make_trial(
            "bit_flip", "DQN", hindsight=her, hiddens=[], gamma=0.5, model={"fcnet_hiddens": [2]}
        )
    )
    batch = loop.sample(3).batch
    data = loop.algorithm.read(loop.algorithm.store(batch)[:, 0])
    achieved = batch.observations["achieved_goal"][1:, 0].tolist()
    for key in ("observations", "next_observations"):
        assert data[key]["desired_goal"].tolist() == achieved
    assert data["rewards"].tolist() == [5] * 3
    assert data["discounts"].tolist() == [0 if ends else 0.5] * 3


def test_hindsight_measures_euclidean_distance_and_leaves_a_terminal_step_alone():
    loop = Loop(make_trial("bit_flip", "RandomPolicy"))
    replay, batch = Replay(ReplayOptions(capacity=6)), loop.sample(3).batch
    goals = batch.observations["achieved_goal"]
    goals[:], goals[2, 0, :4], batch.terminated[2] = 0, 1, True
    slots = [replay.add(batch) for _ in range(2)][1].repeat(30)
    data = replay.transitions(slots, 1, 0.5)
    replay.relabel(slots, data, HindsightOptions(share=1, tolerance=1.9, failure_reward=-1), 0.5)
    rewards = [set(each) for each in data["rewards"].reshape(3, 30).tolist()]
    assert rewards == [{1, -1}, {1}, {batch.rewards[2].item()}]


def test_beta_and_epsilon_follow_the_steps_played():
    replay = {"type": "prioritized", "alpha": 1, "beta": [[0, 0], [100, 1]]}
    loop, seen = solo("DQN", epsilon=[[0, 1], [100, 0]], replay_buffer_config=replay), []
    loop.algorithm.update = lambda data: seen.append(data["weights"])
    slots = loop.algorithm.store(loop.sample(2).batch).ravel()
    loop.algorithm.replay.set_priorities(slots, np.full(4, 0.5))
    loop.algorithm._update(loop.sample(1).batch, 48)
    assert seen[0].unique().tolist() == near([2**-0.5, 1])
    assert loop.algorithm.summarize()["epsilon"] == near(0.5)


def test_uniform_replay_weighs_all_samples_by_1():
    loop, seen = solo("DQN", hiddens=[], replay_buffer_config={}), []
    loop.algorithm.update = lambda data: seen.append(data["weights"])
    loop.train()
    assert seen[0].tolist() == [1] * 12


@pytest.mark.parametrize(
    ("run", "config", "updates", "follows"),
    [
        ("DQN", {"target_network_update_freq": 16}, [0, 1, 2, 3, 4, 5], [0, 1, 1, 2, 2, 3]),
        (
            "DQN",
            {"training_intensity": 1, "target_network_update_freq": 0},
            *[[0, 0, 1, 2, 2, 3]] * 2,
        ),
        ("R2D2", {"training_intensity": 6, "n_step": 1, **SEQUENCES}, [0, 2, 4, 6, 8, 10], [0] * 6),
    ],
)
def test_updates_and_target_updates_keep_their_rates(run, config, updates, follows):
    loop = solo(run, hiddens=[], num_steps_sampled_before_learning_starts=16, tau=0.3, **config)
    shares, found = [], []
    loop.algorithm.update, loop.algorithm.target.follow = lambda data: None, shares.append
    for _ in range(6):
        found.append((loop.train()["updates"], len(shares)))
    assert found == list(zip(updates, follows, strict=True))
    assert set(shares) <= {0.3}


def test_a_target_network_moves_by_tau_copies_buffers_and_takes_no_gradient():
    source = torch.nn.BatchNorm1d(2)
    target, old = Target(source), copy.deepcopy(source)
    source(torch.randn(4, 2))
    source.weight.data += 4
    target.follow(0.25)
    torch.testing.assert_close(target.module.weight, old.weight + 1)
    torch.testing.assert_close(target.module.running_mean, source.running_mean)
    target.follow()
    inputs = torch.randn(3, 2)
    torch.testing.assert_close(target(inputs), source.eval()(inputs))
    assert not target(inputs).requires_grad


@pytest.mark.parametrize("fragment", [1, 3])
@pytest.mark.parametrize(
    ("run", "key", "stride"),
    [("ACER", "rollout_fragment_length", 3), ("OffPolicyPPO", "n_step", 1)],
)
def test_policy_gradients_replay_only_whole_samples_too(run, key, stride, fragment):
    loop, slots = solo(run, **{key: 3}), np.zeros((0, 2), int)
    while len(slots) < 12:
        batch = loop.sample(fragment).batch
        slots = np.concatenate([slots, loop.algorithm.store(batch)])
        ready = range(max(len(slots) // 7 * 7, len(slots) - 2))
        whole = slots[[time for time in ready if time % 7 % stride == 0]]
        assert open_slots(loop.algorithm.replay) == set(whole.ravel().tolist())
