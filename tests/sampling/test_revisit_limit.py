import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import make_trial

import procgen_kit as pk
from procgen_kit.api import Callbacks, InputError, Options, register_env


class RouteOptions(Options):
    places: list[int]
    paid: list[int]


class Route(gymnasium.Env):
    """It walks through its `places`, and pays -1 at the steps in `paid`."""

    observation_space = spaces.Dict(place=spaces.Box(0, 99, (1,)), unchanged=spaces.Discrete(2))
    action_space = spaces.Discrete(2)

    def __init__(self, options):
        self.places, self.paid = options.places, options.paid

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return {"place": np.float32([0]), "unchanged": 0}, {}

    def step(self, action):
        self.count += 1
        seen = {"place": np.float32([self.places[self.count - 1]]), "unchanged": 0}
        return seen, -float(self.count in self.paid), self.count == len(self.places), False, {}


class Batches(Callbacks):
    def __init__(self):
        self.seen = []

    def on_sample_end(self, *, samples):
        self.seen.append(samples)


@pytest.fixture
def trainer(workspace):
    register_env("route", RouteOptions)(Route)

    def trainer(places, paid=(), callbacks=None, **more):
        config = {"train_batch_size": 60, "minibatch_size": 60, "num_epochs": 1, "revisit_limit": 3}
        config |= {"env_config": {"places": places, "paid": list(paid)}, **more}
        return pk.Trainer({"env": "route", "run": "PPO", "config": config}, callbacks=callbacks)

    return trainer


@pytest.mark.parametrize(
    ("places", "paid", "length"),
    [
        ([1] * 12, [], 4),
        ([1, 2] * 6, [], 5),
        ([1, 1, 2, 2, 3, 3, 4, 4], [], 6),
        ([1] * 12, [3], 6),
        ([1, 2, 3, 4, 1, 2, 3, 3, 3, 3, 3, 3], [4], 10),
    ],
)
def test_the_third_revisit_since_a_reward_truncates(trainer, places, paid, length):
    with trainer(places, paid, batches := Batches()) as training:
        assert training.step()["episode_len_mean"] == length
    (batch,) = batches.seen
    assert not batch.terminated.any()
    assert batch.timeout_observations["place"].tolist() == [[places[length - 1]]] * (60 // length)


def test_an_episode_that_keeps_moving_needs_no_reward(trainer):
    with trainer(list(range(1, 31))) as training:
        assert training.step()["episode_len_mean"] == 30


def test_evaluation_plays_whole_episodes(trainer):
    with trainer([1] * 12, evaluation_interval=1, evaluation_duration=1) as training:
        assert training.step()["evaluation"]["episode_len_mean"] == 12
        assert pk.evaluate(training.agent, 1).episodes[0]["length"] == 12


@pytest.mark.parametrize(
    ("run", "limit", "cause"),
    [
        ("PPO", 0, "revisit_limit"),
        ("rllib/PPO", 50, "revisit_limit"),
        ("BC", 50, "revisit_limit.*play only measures"),
    ],
)
def test_a_limit_that_cannot_apply_is_refused(run, limit, cause):
    data = {"input": "data"} if run == "BC" else {}
    with pytest.raises(InputError, match=cause):
        make_trial("CartPole-v1", run, revisit_limit=limit, **data)
