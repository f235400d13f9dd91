import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SMALL_PPO, Counting, Loop, make_trial

from algorithms.policy_gradient.ppo import surrogate_loss, value_loss
from procgen_kit.api import Simulator, Step, generalized_advantages


def ppo(env=None, **config):
    return Loop(make_trial(**SMALL_PPO | config), env)


def test_gae_matches_a_hand_calculation():
    rewards, values, next_values = torch.tensor([[1.0, 2, 3], [4, 2, 6], [2, 0, 8]])[..., None]
    ended = torch.tensor([[False], [True], [False]])
    advantages = generalized_advantages(rewards, values, next_values, ended, 0.5, 0.5)
    assert advantages.flatten().tolist() == [-2 + 0.25 * 0, 0, 1]
    advantages = generalized_advantages(rewards + 1, values, next_values, ended, 0.5, 0.5)
    assert advantages.flatten().tolist() == [-1 + 0.25 * 1, 1, 2]


def test_time_outs_bootstrap_from_their_last_observation_and_true_ends_do_not():
    loop = ppo(Counting([2, 2]), gamma=0.5)
    targets = loop.algorithm.prepare(loop.sample(3).batch)["targets"].view(3, 2)
    value = loop.policy.values(torch.tensor([[1.0], [2.0]])).tolist()
    assert targets[1].tolist() == pytest.approx([1, 1 + 0.5 * value[1]], abs=1e-6)
    assert targets[2].tolist() == pytest.approx([1 + 0.5 * value[0]] * 2, abs=1e-6)


def gradient(function, at):
    point = torch.tensor(at, requires_grad=True)
    return torch.autograd.grad(function(point).sum(), point)[0].tolist()


def test_the_clip_stops_the_gradient_only_where_the_move_paid():
    advantages = torch.tensor([1.0, 1, -1, -1, -1])
    ratios = [1.5, 0.5, 0.5, 1.5, 4.0]
    assert gradient(lambda r: surrogate_loss(r, advantages, 0.2, None), ratios) == [0, -1, 0, 1, 1]
    assert gradient(lambda r: surrogate_loss(r, advantages, 0.2, 3.0), ratios) == [0, -1, 0, 1, 0]


def test_value_clip_limits_the_change_and_not_the_error():
    old, targets = torch.zeros(3), torch.full((3,), 5.0)
    slopes = gradient(lambda values: value_loss(values, old, targets, 0.2), [0.1, 0.5, -1.0])
    assert slopes == pytest.approx([-9.8, 0, -12])


def test_schedules_follow_game_steps():
    loop = ppo(lr=[[0, 0.01], [512, 0]], entropy_coeff=[[256, 0.2], [768, 0]])
    seen = [loop.train() for _ in range(3)]
    assert [metrics["lr"] for metrics in seen] == [0.01, 0.005, 0]
    assert [metrics["entropy_coeff"] for metrics in seen] == [0.2, 0.2, 0.1]
    before = torch.nn.utils.parameters_to_vector(loop.policy.parameters())
    loop.train()
    assert torch.equal(before, torch.nn.utils.parameters_to_vector(loop.policy.parameters()))


@pytest.mark.parametrize(("clip", "expected"), [(None, 1), (True, 1), (0.25, 0.25)])
def test_reward_clipping_touches_learning_and_not_the_score(clip, expected):
    loop = ppo(Counting([4] * 8), clip_rewards=clip)
    assert (loop.algorithm._shape_rewards(loop.sample().batch) == expected).all()
    assert loop.mean_return() == 4


class Matching(Simulator):
    """One-step episodes that pay for repeating the observation."""

    def __init__(self, space):
        super().__init__(32, space, space)
        space.seed(0)

    def reset(self, rows):
        self.goal = np.array([self.action_space.sample() for _ in rows])
        return self.goal

    def simulate(self, actions, rows):
        assert all(action in self.action_space for action in actions)
        miss = np.abs(actions - self.goal).reshape(len(rows), -1).clip(0, 1).mean(1)
        return Step(self.goal, 1.0 - miss, np.ones(len(rows), bool), np.zeros(len(rows), bool), {})


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(4, start=1),
        spaces.MultiDiscrete([2, 5]),
        spaces.MultiBinary(3),
        spaces.Box(-2, 2, (2,)),
    ],
    ids=str,
)
def test_learns_in_each_kind_of_action_space(space):
    # At a rate of 0.02 a narrow Gaussian overshoots, and rounding decides where the run ends.
    loop = ppo(Matching(space), lr=0.005, num_epochs=4, kl_coeff=0, model={"fcnet_hiddens": [32]})
    loop.train()
    assert loop.mean_return(256) < 0.6
    loop.train(60)
    assert loop.mean_return(256) > 0.8


def test_learns_cartpole():
    config = {"train_batch_size": 1024, "num_epochs": 6, "lr": 2e-3, "lambda": 0.95}
    loop = ppo(**config, normalize_values=True, model={"fcnet_hiddens": [64, 64]})
    loop.train(25)
    assert loop.mean_return(20) > 195
