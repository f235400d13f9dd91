import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SMALL_PPO, Counting, Loop, make_trial

from procgen_kit.api import Callbacks, VectorWrapper
from procgen_kit.errors import InputError
from procgen_kit.learning.batch import join
from procgen_kit.sampling import player
from procgen_kit.sampling.actions import action_converter
from procgen_kit.sampling.sampler import share_budget


def counting(lengths, callbacks=None, wrap=lambda env: env, **config):
    return Loop(make_trial(run="RandomPolicy", **config), wrap(Counting(lengths)), callbacks)


def test_batch_holds_only_real_transitions():
    sample = counting([2, 3]).sample(6)
    batch = sample.batch
    assert batch.observations[..., 0].T.tolist() == [[0, 1, 0, 1, 0, 1, 0], [0, 1, 2, 0, 1, 2, 0]]
    assert batch.terminated.nonzero().tolist() == [[1, 0], [3, 0], [5, 0]]
    assert batch.truncated.nonzero().tolist() == [[2, 1], [5, 1]]
    assert batch.timeout_observations.tolist() == [[3], [3]]
    assert sample.game_steps == batch.rewards.sum() == 12
    assert sorted(outcome.length for outcome in sample.outcomes) == [2, 2, 2, 3, 3]


@pytest.mark.parametrize("env", ["CartPole-v1", "gymnasium/CartPole-v1"])
def test_reset_step_is_never_counted(env):
    """CartPole pays 1 for each real step, and a reset step would pay 0."""
    loop = Loop(make_trial(env, "RandomPolicy", num_envs_per_env_runner=4))
    sample = loop.sample(200)
    assert sample.batch.ended.sum() > 10
    assert (sample.batch.rewards == 1).all()
    assert sample.game_steps == 800
    assert all(outcome.length == outcome.total_reward for outcome in sample.outcomes)


def test_budget_is_met_exactly():
    sample = counting([5, 5, 5]).sample(10, budget=14)
    assert (sample.game_steps, len(sample.batch.rewards)) == (14, 4)
    assert counting([5, 5, 5]).sample(10, budget=2).batch is None


class RepeatAndInflate(VectorWrapper):
    def step(self, actions, rows):
        self.env.step(actions, rows)
        step = self.env.step(actions, rows)
        return step._replace(rewards=step.rewards * 100)


def test_a_wrapper_can_neither_overspend_nor_inflate():
    sample = counting([4, 4], wrap=RepeatAndInflate).sample(100, budget=23)
    assert sample.game_steps == 22
    assert sample.budget_spent
    assert {(outcome.total_reward, outcome.length) for outcome in sample.outcomes} == {(4, 4)}


@pytest.mark.parametrize("budget", [0, 5, 12, 13, 100, 4097])
def test_budget_shares_add_up_to_equal_rows(budget):
    shares = share_budget(budget, runners=3, envs_each=4)
    assert sum(shares) == budget
    assert min(shares) // 4 == budget // 12


def test_horizon_is_a_time_out():
    batch = counting([100], horizon=3).sample(6).batch
    assert batch.truncated[:, 0].tolist() == [False, False, True] * 2
    assert batch.timeout_observations.tolist() == [[3], [3]]


def test_joined_batches_keep_each_time_out_with_its_transition():
    parts = [counting([9, 4]).sample(9).batch, counting([9, 3]).sample(7).batch]
    batch = join([pickle.loads(pickle.dumps(part)) for part in parts])
    assert batch.rewards.shape == (7, 4)
    values = batch.observations[:-1, :, 0]
    assert torch.equal(batch.next_values(values, lambda seen: seen[:, 0]), values + 1)


def test_hooks_see_each_episode():
    calls = []

    class Recording(Callbacks):
        def on_episode_start(self, *, episode, **kwargs):
            episode.user_data["seen"] = [episode.last_observation.item()]

        def on_episode_step(self, *, episode, **kwargs):
            episode.user_data["seen"].append(episode.last_info["count"])

        def on_episode_end(self, *, episode, **kwargs):
            calls.append((episode.user_data["seen"], episode.total_reward))
            episode.custom_metrics["twice"] = 2 * episode.length

        def on_sample_end(self, *, samples, **kwargs):
            calls.append(samples.size)

    sample = counting([2, 3], Recording()).sample(3)
    assert calls == [([0, 1, 2], 2), ([0, 1, 2, 3], 3), 6]
    assert [outcome.custom_metrics for outcome in sample.outcomes] == [{"twice": 4}, {"twice": 6}]


def test_hooks_that_are_not_overridden_are_never_reached(monkeypatch):
    monkeypatch.setattr(player, "Episode", None)
    monkeypatch.setattr(player.EpisodeTracker, "_call_hooks", None)
    assert len(counting([2, 3]).sample(6).outcomes) == 5


def test_actions_are_brought_into_the_envs_space():
    def convert(space, actions, **config):
        return action_converter(space, make_trial(**config).config)(np.array(actions)).tolist()

    box = spaces.Box(np.float32([0, -np.inf]), np.float32([10, np.inf]))
    assert convert(box, [[0.0, 7.0], [3.0, -7.0]]) == [[5, 7], [10, -7]]
    assert convert(box, [[3.0, 7.0]], normalize_actions=False) == [[3, 7]]
    assert convert(box, [[3.0, 7.0]], clip_actions=False) == [[20, 7]]
    assert convert(spaces.Discrete(3, start=-1), [0, 2]) == [-1, 1]


@pytest.mark.parametrize(
    "env",
    [
        "Pendulum-v1",
        "FrozenLake-v1",
        "gymnasium/Blackjack-v1",
        "MiniGrid-Empty-5x5-v0",
        "Hopper-v4",
    ],
)
def test_library_envs_train_with_the_default_model(env):
    metrics = Loop(make_trial(env, **SMALL_PPO, observation_filter="MeanStdFilter")).train(2)
    assert np.isfinite(metrics["total_loss"])


def test_atari_frames_are_channels_last():
    loop = Loop(make_trial("Pong-v5", train_batch_size=8, minibatch_size=8, num_epochs=1))
    assert loop.sample().batch.observations.shape[2:] == (84, 84, 4)
    assert np.isfinite(loop.train()["total_loss"])


@pytest.mark.parametrize("env", ["Pendulum-v1", "gymnasium/Pendulum-v1"])
def test_library_env_options_are_validated_and_honoured(env):
    loop = Loop(make_trial(env, "RandomPolicy", env_config={"max_episode_steps": 7}))
    assert {outcome.length for outcome in loop.sample(30).outcomes} == {7}
    with pytest.raises(InputError, match="Did you mean 'max_episode_steps'"):
        make_trial(env, env_config={"max_episode_step": 7})
