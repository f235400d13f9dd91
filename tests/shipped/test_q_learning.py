import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import ROOT, Counting, Loop, make_trial

from algorithms.q_learning.networks import QHead, project
from algorithms.q_learning.sqn import soft_value
from procgen_kit.api import value_at
from procgen_kit.games.facts import GAMES
from procgen_kit.loading.trials import load_trials

SMALL = {
    "model": {"fcnet_hiddens": [8]},
    "hiddens": [],
    "num_steps_sampled_before_learning_starts": 0,
}


def loop_of(run, actions=None, **config):
    return Loop(make_trial(run=run, **SMALL | config), Counting([5], actions))


def fix(layer, *outputs):
    layer.weight.data.zero_()
    layer.bias.data.copy_(torch.tensor(outputs))


@pytest.mark.parametrize(("double_q", "value"), [(True, 10), (False, 20)])
def test_double_q_values_the_online_choice(double_q, value):
    loop = loop_of("DQN", double_q=double_q, dueling=False)
    fix(loop.policy.head.advantages[-1], 1.0, 0.0)
    fix(loop.algorithm.target.module.head.advantages[-1], 10.0, 20.0)
    data = {"next_observations": torch.zeros(2, 1), "rewards": torch.ones(2)}
    targets = loop.algorithm.targets(data | {"discounts": torch.tensor([0.5, 0])})
    assert targets.flatten().tolist() == [1 + value / 2, 1]


def test_dueling_centres_each_branch_on_the_value_over_its_own_options():
    head, features = QHead(4, [2, 3], [], dueling=True), torch.randn(5, 4)
    q, value = head(features)[..., 0], head.value(features)[:, 0]
    torch.testing.assert_close(q[:, 0, :2].mean(1), value)
    torch.testing.assert_close(q[:, 1].mean(1), value)


def test_multi_discrete_heads_explore_only_real_options_and_learn_the_values():
    config = {"gamma": 0.5, "lr": 0.02, "target_network_update_freq": 20, "epsilon": 1}
    loop = loop_of("DQN", spaces.MultiDiscrete([2, 3]), **config)
    actions = loop.policy.act(torch.zeros(500, 1), True)[0]
    assert (actions.max(0).values + 1).tolist() == [2, 3]
    loop.train(150)
    q = loop.policy(torch.tensor([[3.0], [4.0]])).detach()
    np.testing.assert_allclose(q[:, [0, 1, 3, 4, 5]], [[1.5] * 5, [1] * 5], atol=0.15)


@pytest.mark.parametrize(("kind", "share"), [("uniform", 0.75), ("multinomial", 0.9)])
def test_exploring_actions_are_uniform_or_follow_the_softmax(kind, share):
    loop = loop_of("DQN", dueling=False, epsilon=0.5, exploration=kind)
    fix(loop.policy.head.advantages[-1], 0.0, math.log(4))
    seen = torch.zeros(10_000, 1)
    assert loop.policy.act(seen, True)[0].float().mean() == pytest.approx(share, abs=0.02)
    assert loop.policy.act(seen, False)[0].all()


def test_the_projection_keeps_its_mass_and_within_the_support_its_mean():
    torch.manual_seed(0)
    support, chances = torch.linspace(-10, 10, 21), torch.randn(200, 21).softmax(1)
    rewards, discounts = torch.randint(-30, 30, (200,)) / 2, torch.rand(200).round(decimals=0) / 2
    projected = project(chances, support, rewards, discounts)
    torch.testing.assert_close(projected.sum(1), torch.ones(200))
    assert projected.min() >= 0
    inside = rewards.abs() <= 5
    means = rewards + discounts * (chances @ support)
    torch.testing.assert_close((projected @ support)[inside], means[inside])


def test_rainbow_explores_without_epsilon_and_not_in_rollout():
    loop = loop_of("Rainbow")
    loop.policy.head.advantages[-1].weight.data.zero_()
    loop.policy.head.advantages[-1].bias.data.zero_()
    chosen = {
        e: {int(loop.policy.act(torch.ones(1, 1), e)[0]) for _ in range(50)} for e in (True, False)
    }
    assert (loop.policy.epsilon, len(chosen[True]), len(chosen[False])) == (0, 2, 1)
    assert not loop.trial.for_rollout({}).config.explore


def test_rainbows_procgen_file_anneals_beta_and_has_a_support_for_every_game():
    (trial,) = load_trials(ROOT / "experiments/procgen/rainbow.yaml")
    config, scores = trial.config, [s for game in GAMES.values() for s in (*game.easy, *game.hard)]
    ends = 0, trial.stop["timesteps_total"]
    assert [value_at(config.replay_buffer_config.beta, step) for step in ends] == [0.4, 1]
    assert config.v_min < min(scores) < max(scores) < config.v_max
    assert (config.v_max - config.v_min) / (config.num_atoms - 1) <= 0.5


def test_the_soft_backup_is_the_mean_q_plus_the_entropy():
    q, alpha = torch.tensor([[1.0, 3.0]]), torch.tensor(2.0)
    chances = (q / alpha).softmax(-1)
    assert soft_value(q, alpha).allclose((chances * (q - alpha * chances.log())).sum())


@pytest.mark.parametrize("run", ["SQN", "SAC"])
@pytest.mark.parametrize(("target", "rises"), [(0.0, False), (5.0, True)])
def test_the_temperature_moves_towards_the_target_entropy(run, target, rises):
    trial = make_trial(run=run, target_entropy=target, num_steps_sampled_before_learning_starts=0)
    assert (Loop(trial).train(3)["alpha"] > 1) == rises


def test_each_apex_runner_has_its_own_epsilon_and_errors_become_priorities():
    loop = loop_of("APEX", num_env_runners=4, dueling=False, epsilon=0.5, epsilon_spread=3)
    fix(loop.policy.head.advantages[-1], 1.0, 0.0)
    for runner in range(4):
        state = loop.policy.initial_state(torch.full((20_000,), runner))
        actions = loop.policy.act_with_state(torch.zeros(20_000, 1), state, True)[0]
        assert 2 * actions.float().mean() == pytest.approx(0.5 ** (1 + runner), abs=0.02)
    loop.train()
    replay = loop.algorithm.replay
    assert replay.weights(replay.draw(100), 0).min() < 0.95


def test_c51_learns_the_spread_of_a_return_and_not_only_its_mean():
    loop = loop_of("C51", num_atoms=5, v_min=-2, v_max=2)
    loop.algorithm.optimizer.lr, seen = 0.03, torch.zeros(4, 1)
    data = {"observations": seen, "next_observations": seen, "weights": torch.ones(4)}
    data |= {"actions": torch.zeros(4, 1, dtype=int), "discounts": torch.zeros(4)}
    for _ in range(150):
        loop.algorithm.update(data | {"rewards": torch.tensor([-2.0, 1, 1, 1])})
    chances = loop.policy.outputs(seen)[0, 0, 0].softmax(-1)
    assert chances.tolist() == pytest.approx([0.25, 0, 0, 0.75, 0], abs=0.03)
