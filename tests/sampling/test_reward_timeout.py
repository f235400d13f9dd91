import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import make_trial

import procgen_kit as pk
from procgen_kit.api import Callbacks, InputError, register_env


class Corridor(gymnasium.Env):
    """It shows its step count, pays -1 at step 2, and ends at step 12."""

    observation_space, action_space = spaces.Box(0, 12, (1,)), spaces.Discrete(2)

    def __init__(self, options):
        pass

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.float32([self.count]), -float(self.count == 2), self.count == 12, False, {}


class Batches(Callbacks):
    def __init__(self):
        self.seen = []

    def on_sample_end(self, *, samples):
        self.seen.append(samples)


@pytest.fixture
def trainer(workspace):
    register_env("corridor")(Corridor)

    def trainer(timeout, callbacks=None, **more):
        config = {"train_batch_size": 60, "minibatch_size": 60, "num_epochs": 1}
        config |= {"reward_timeout": timeout, "model": {"fcnet_hiddens": [4]}, **more}
        return pk.Trainer({"env": "corridor", "run": "PPO", "config": config}, callbacks=callbacks)

    return trainer


def test_the_wait_starts_at_the_last_reward_and_ends_in_a_truncation(trainer):
    with trainer(3, batches := Batches()) as training:
        assert training.step()["episode_len_mean"] == 5
    (batch,) = batches.seen
    assert not batch.terminated.any()
    assert batch.timeout_observations.tolist() == [[5]] * 12


def test_the_timeout_follows_its_schedule(trainer):
    with trainer([[0, 3], [120, 13]], batches := Batches()) as training:
        for _ in range(3):
            training.step()
    lengths = [int(batch.ended[:, 0].nonzero()[0]) + 1 for batch in batches.seen]
    assert lengths == [5, 10, 12]
    assert not batches.seen[2].truncated.any()


def test_evaluation_plays_whole_episodes(trainer):
    with trainer(3, evaluation_interval=1, evaluation_duration=1) as training:
        assert training.step()["evaluation"]["episode_len_mean"] == 12
        assert pk.evaluate(training.agent, 1).episodes[0]["length"] == 12


@pytest.mark.parametrize(
    ("run", "timeout", "cause"),
    [
        ("PPO", 0, "at least 1"),
        ("PPO", [[0, 50], [10, 0]], "at least 1"),
        ("rllib/PPO", 50, "reward_timeout"),
        ("BC", 50, "reward_timeout.*play only measures"),
    ],
)
def test_a_timeout_that_cannot_apply_is_refused(run, timeout, cause):
    data = {"input": "data"} if run == "BC" else {}
    with pytest.raises(InputError, match=cause):
        make_trial("CartPole-v1", run, reward_timeout=timeout, **data)
