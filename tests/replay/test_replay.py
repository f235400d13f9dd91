import numpy as np
import pytest
import torch
from helpers import Counting, Loop, make_trial

from procgen_kit.api import Replay, ReplayOptions, leaves
from procgen_kit.errors import RunError
from procgen_kit.kernels.stacking import gather_stacks
from procgen_kit.replay.config import HindsightOptions
from procgen_kit.replay.samplers import PrioritizedSampler


def filled(lengths, rounds, steps=3, capacity=1000, options=None, **keywords):
    """Observations count an episode's steps. Even envs truly end, and odd ones time out."""
    loop = Loop(make_trial(run="RandomPolicy"), Counting(lengths))
    replay = Replay(ReplayOptions(capacity=capacity, **options or {}), **keywords)
    for _ in range(rounds):
        replay.add(loop.sample(steps).batch)
    return replay


@pytest.mark.parametrize("capacity", [1000, 37])
@pytest.mark.parametrize("lengths", [[5], [100, 5]])
def test_n_step_sums_stop_at_an_end_and_bootstrap_only_after_a_time_out(lengths, capacity):
    replay = filled(lengths, rounds=21, capacity=capacity)
    data = replay.transitions(replay.draw(500), 3, 0.5)
    start, after = data["observations"][:, 0], data["next_observations"][:, 0]
    truly_ended = data["discounts"] == 0
    steps = np.where(truly_ended, 5 - start, after - start)
    assert set(steps) == {1, 2, 3}
    np.testing.assert_allclose(data["rewards"], 2 - 2 * 0.5**steps)
    np.testing.assert_allclose(data["discounts"][~truly_ended], 0.5 ** steps[~truly_ended])
    assert truly_ended.any() == (lengths == [5])
    assert (after == 5).any() == (lengths != [5])  # A time-out's own last observation.


def test_each_step_is_drawn_alike_and_the_oldest_go_first():
    replay = filled([1000], rounds=40, capacity=50)
    seen = replay.transitions(replay.draw(49_000), 1, 1)["observations"][:, 0]
    values, counts = np.unique(seen, return_counts=True)
    assert list(values) == list(range(71, 120))
    assert 850 < counts.min() < counts.max() < 1150


def test_runners_may_deliver_in_any_order_and_a_restart_breaks_the_chain():
    trial, replay = make_trial(run="RandomPolicy"), Replay(ReplayOptions())
    loops = [Loop(trial, Counting([100])) for _ in range(3)]
    for runner, source in ((0, 1), (1, 2), (1, 2), (0, 1), (2, 1)):
        batch = loops[runner].sample(2).batch
        replay.add(type(batch)(**vars(batch) | {"source": source}))
    data = replay.episodes(replay.latest(100))
    first = data["starts"][:, 0]
    assert data["has_step"][first].sum(1).tolist() == [4, 4, 2]


def test_priorities_set_the_chances_and_weights_undo_them():
    sampler, generator = PrioritizedSampler(5000, alpha=0.5), np.random.default_rng(0)
    places = np.array([3, 40, 1100, 4999])
    sampler.set_open(places, True)
    sampler.set_priorities(places, np.array([1, 4, 9, 16]))
    chosen = sampler.sample(10_000, 5000, generator)
    assert np.unique(chosen, return_counts=True)[1] == pytest.approx(
        [1000, 2000, 3000, 4000], abs=2
    )
    assert np.bincount(chosen, sampler.weights(1))[places] == pytest.approx([1000] * 4, abs=2)
    sampler.set_open(np.array([7]), True)  # A new one gets the largest priority.
    assert (sampler.sample(14_000, 5000, generator) == 7).sum() == pytest.approx(4000, abs=2)


@pytest.mark.parametrize("kind", ["uniform", "prioritized"])
def test_a_sample_is_retired_after_its_last_use(kind):
    replay = filled([1000], rounds=5, options={"type": kind, "max_reuse": 2})
    drawn = np.concatenate([replay.draw(1) for _ in range(30)])
    assert np.bincount(drawn).tolist() == [2] * 15
    assert replay.draw(1) is None


def test_sequences_stay_in_their_episode_and_are_padded():
    replay = filled([100, 5], rounds=2, stride=2, history=2)
    slots = np.unique(replay.draw(500))
    data = replay.sequences(slots, length=3, history=2)
    rows = {
        (*map(int, o), *map(int, h))
        for o, h in zip(data["observations"][..., 0], data["has_step"], strict=True)
    }
    assert (0, 0, 0, 1, 2, 0, 0, 1, 1, 1) in rows
    assert (2, 3, 4, 5, 5, 1, 1, 1, 0, 0) in rows  # The time-out's last observation has no step.
    assert set(data["observations"][:, 2, 0]) == {0, 2, 4}
    assert (data["starts"] == ((data["observations"][..., 0] == 0) & data["has_step"])).all()


def test_whole_episodes_can_be_drawn():
    replay = filled([4], rounds=4, stride=None)
    assert replay.episodes(replay.draw(3))["observations"][..., 0].tolist() == [[0, 1, 2, 3]] * 3


@pytest.mark.parametrize("frames", [1, 4])
def test_procgen_frames_are_stored_once_and_come_back_whole(frames):
    config = {"env_config": {"env_name": "starpilot", "num_frames": frames}, "horizon": 30}
    loop = Loop(
        make_trial("stacked_procgen_env", "RandomPolicy", num_envs_per_env_runner=2, **config)
    )
    replay, played = Replay(ReplayOptions(capacity=100, type="prioritized"), frames), {}
    for _ in range(10):
        batch = loop.sample(7).batch
        pairs = zip(
            batch.observations[:-1].flatten(0, 1),
            batch.next_observations().flatten(0, 1),
            strict=True,
        )
        played |= zip(replay.add(batch).flatten().tolist(), pairs, strict=True)
    slots = np.unique(replay.draw(1000))
    data = replay.transitions(slots, 1, 1)
    for at, key in enumerate(("observations", "next_observations")):
        assert np.array_equal(data[key], torch.stack([played[slot][at] for slot in slots]))
    state = replay.state_dict()
    arrays = [*leaves(state), *state["chooser"]["_levels"]]
    assert sum(getattr(each, "nbytes", 0) for each in arrays) < 1.02 * 100 * 64 * 64 * 3


def test_observations_that_are_no_stack_are_refused():
    batch = Loop(make_trial("stacked_procgen_env", "RandomPolicy")).sample(3).batch
    batch.observations[1] += 1
    with pytest.raises(RunError, match="not the latest frames"):
        Replay(ReplayOptions(capacity=10), 4).add(batch)


def test_hindsight_takes_goals_from_later_in_the_episode_and_pays_for_them():
    loop = Loop(make_trial("bit_flip", "RandomPolicy"))
    replay = Replay(ReplayOptions())
    replay.add(batch := loop.sample(40).batch)
    slots = np.full(2000, 15)
    data = replay.transitions(slots, 1, 0.9)
    replay.relabel(slots, data, HindsightOptions(share=0.5), 0.9)
    goals, later = (
        data["observations"]["desired_goal"],
        batch.next_observations()["achieved_goal"][15:20, 0],
    )
    is_new = (goals != batch.observations["desired_goal"][0].numpy()).any(1)
    assert is_new.mean() == pytest.approx(0.5, abs=0.05)
    assert set(map(tuple, goals[is_new].tolist())) == set(map(tuple, later.tolist()))
    achieved = (data["next_observations"]["achieved_goal"] == goals).all(1)
    assert (data["rewards"] == achieved).all()
    assert ((data["discounts"] == 0) == achieved).all()


def test_updates_follow_the_intensity_once_warm_up_is_over():
    config = {"num_steps_sampled_before_learning_starts": 40, "training_intensity": 4}
    loop = Loop(make_trial(run="DQN", hiddens=[], model={"fcnet_hiddens": [4]}, **config))
    assert loop.train(9)["updates"] == 0
    assert loop.train(10)["updates"] == 10 * 4 * 4 // 32
    assert {"replay_add_steps_per_s", "replay_sample_steps_per_s"} <= set(loop.result["timers"])


@pytest.mark.parametrize(("env", "run"), [("CartPole-v1", "DQN"), ("Pendulum-v1", "TD3")])
def test_warm_up_is_uniformly_random(env, run):
    calm = {"epsilon": 0} if run == "DQN" else {"exploration_noise": 0}
    loop = Loop(make_trial(env, run, random_timesteps=100, **calm))
    same = torch.zeros(1000, *loop.env.observation_space.shape)
    assert loop.policy.act(same, True)[0].float().std() == pytest.approx(0.54, abs=0.07)
    loop.policy.timesteps.fill_(100)
    assert loop.policy.act(same, True)[0].float().std() < 1e-6


@pytest.mark.parametrize("shape", [(8, 8, 3), (4, 12, 1), (5, 3, 2)])
@pytest.mark.parametrize("leading", [(0,), (1,), (7,), (3, 2)])
def test_stacks_are_gathered_as_numpy_would(shape, leading):
    generator = np.random.default_rng(0)
    frames = generator.integers(256, size=(9, *shape), dtype=np.uint8)
    indices = generator.integers(9, size=(3, *leading)).T
    expected = np.concatenate([frames[indices[..., at]] for at in range(3)], -1)
    np.testing.assert_array_equal(gather_stacks(frames, indices), expected, strict=True)
    with pytest.raises(IndexError):
        gather_stacks(frames, np.array([[0, 9]]))
