"""One update of DQN, Ape-X, C51, Rainbow and SQN, against their papers' equations."""

import math
from operator import getitem

import pytest
import torch
from gymnasium import spaces
from replayed import assert_gradient, huber, n_step, near, one_update, q_head, solo

ATOMS = [-1, -0.375, 0.25, 0.875, 1.5]


@pytest.mark.parametrize(
    ("run", "config", "double", "dueling", "n", "choices"),
    [
        ("DQN", {}, True, True, 1, [3]),
        ("DQN", {"double_q": False, "dueling": False, "n_step": 2}, False, False, 2, [3]),
        ("DQN", {}, True, True, 1, [2, 4]),
        ("APEX", {"num_env_runners": 0, "rollout_fragment_length": 4}, True, True, 3, [3]),
    ],
)
def test_dqn(run, config, double, dueling, n, choices):
    actions = spaces.MultiDiscrete(choices) if len(choices) > 1 else None
    loop = solo(run, actions, hiddens=[4], **config)
    update = one_update(loop)
    online, target = update.before.policy, update.before.target

    def q(network, seen):
        return q_head(network.head, network.encoder(seen[None])[0], choices, dueling)

    losses, priorities, values = [], [], []
    for step in update.steps:
        rewards, last, discount = n_step(step, n)
        best = [each.argmax() for each in q(online if double else target, last.next)]
        ahead = [each[action, 0] for each, action in zip(q(target, last.next), best, strict=True)]
        y = rewards + discount * sum(ahead) / len(choices)
        taken = [each[a, 0] for each, a in zip(q(online, step.seen), step.action, strict=True)]
        losses.append(sum(huber(each - y) for each in taken) / len(choices))
        priorities.append(sum(abs(each - y) for each in taken) / len(choices))
        values += taken
    loss = (update.weights * torch.stack(losses)).mean()
    assert min(priorities) < 1 < max(priorities)  # Both parts of the Huber loss count.
    assert update.metrics["total_loss"] == near(loss)
    assert update.metrics["q_mean"] == near(torch.stack(values).mean())
    assert update.priorities == near(priorities)
    assert_gradient(loop.policy, online, loss)


@pytest.mark.parametrize(
    ("run", "is_rainbow", "n", "choices"), [("C51", False, 1, [3]), ("Rainbow", True, 3, [2, 3])]
)
def test_categorical_dqn(run, is_rainbow, n, choices):
    support = {"num_atoms": 5, "v_min": -1, "v_max": 1.5}
    loop = solo(run, spaces.MultiDiscrete(choices), hiddens=[4], **support)
    update = one_update(loop)
    online, target, atoms = update.before.policy, update.before.target, torch.tensor(ATOMS)
    acting_noise = [each.noise_in.clone() for each in online.noisy_layers]
    for before, after in ((online, loop.policy), (target, loop.algorithm.target.module)):
        assert len(after.noisy_layers) == 4 * is_rainbow
        for own, used, old in zip(
            before.noisy_layers, after.noisy_layers, acting_noise, strict=True
        ):
            assert used.noise_out.all()
            assert not used.noise_in.equal(old)
            own.noise_in, own.noise_out = used.noise_in, used.noise_out

    def chances(network, seen):
        branches = q_head(network.head, network.encoder(seen[None])[0], choices, is_rainbow, 5)
        return [each.softmax(1) for each in branches]

    losses, values, moved = [], [], []
    for step in update.steps:
        rewards, last, discount = n_step(step, n)
        best = [
            (each @ atoms).argmax() for each in chances(online if is_rainbow else target, last.next)
        ]
        ahead = sum(map(getitem, chances(target, last.next), best)) / len(choices)
        moved.append(rewards + discount * atoms)
        shares = (1 - (moved[-1].clamp(-1, 1.5) - atoms[:, None]).abs() / 0.625).clamp(0, 1)
        taken = list(map(getitem, chances(online, step.seen), step.action))
        losses.append(sum(-(shares @ ahead) @ each.log() for each in taken) / len(choices))
        values += [each @ atoms for each in taken]
        expected = torch.cat([each @ atoms for each in chances(online, step.seen)])
        found = online(step.seen[None])[0]
        assert found[found.isfinite()].tolist() == near(list(expected))
    loss = (update.weights * torch.stack(losses)).mean()
    assert torch.cat(moved).min() < -1 < 1.5 < torch.cat(moved).max()
    assert update.metrics["total_loss"] == near(loss)
    assert update.metrics["q_mean"] == near(torch.stack(values).mean())
    assert update.priorities == near(losses)
    assert_gradient(loop.policy, online, loss)


def test_noisy_nets_start_at_sigma0_over_the_root_of_the_fan_in_with_factorised_noise():
    loop = solo("Rainbow", hiddens=[900], num_atoms=2)
    layer = loop.algorithm.make_policy(loop.trial.config, loop.algorithm.task).noisy_layers[1]
    assert layer.weight_sigma.unique().tolist() == layer.bias_sigma.unique().tolist()
    assert layer.weight_sigma.unique().tolist() == near([0.5 / 30])
    torch.manual_seed(0)
    layer.draw_noise(True)
    torch.manual_seed(0)
    normal = torch.randn(900)
    torch.testing.assert_close(layer.noise_in, normal.sign() * normal.abs().sqrt())
    layer.draw_noise(False)
    assert not layer.noise_in.any()
    assert not layer.noise_out.any()


@pytest.mark.parametrize("run", ["DQN", "APEX"])
def test_a_noisy_policy_draws_new_noise_for_each_exploring_step_and_has_none_otherwise(run):
    loop = solo(run, noisy=True, hiddens=[], num_env_runners=0, rollout_fragment_length=1)
    noises = []
    for loop.trial.config.explore in (True, True, False):
        loop.sample(1)
        noises.append(loop.policy.noisy_layers[0].noise_in.clone())
    assert [bool(each.all()) for each in (noises[0], noises[0] - noises[1])] == [True, True]
    assert not noises[2].any()


@pytest.mark.parametrize(
    ("actions", "options"),
    [(spaces.MultiDiscrete([2, 4]), [2, 4]), (spaces.MultiBinary(3), [2] * 3)],
)
def test_exploring_tries_just_the_options_of_each_branch(actions, options):
    chosen = solo("DQN", actions, hiddens=[]).policy.act(torch.zeros(100, 3), True)[0]
    assert [each.unique().tolist() for each in chosen.T] == [list(range(n)) for n in options]


def test_inspecting_gives_the_values_without_noise():
    policy, seen = (
        solo("DQN", spaces.MultiDiscrete([3, 3]), noisy=True, hiddens=[]).policy,
        torch.ones(1, 3),
    )
    q = torch.stack(q_head(policy.head, policy.encoder(seen)[0], [3, 3], True))[..., 0]
    policy.draw_noise()
    found = policy.inspect(seen, None)
    assert found["action_values"][0].tolist() == near(list(q.flatten()))
    assert found["values"].tolist() == near([(q[0].max() + q[1].max()) / 2])


def test_the_second_of_two_envs_has_the_smallest_epsilon():
    policy = solo("APEX", num_env_runners=0, rollout_fragment_length=1).policy
    assert policy.initial_state(torch.arange(2)).tolist() == [[1], [8]]


def test_sqn():
    loop = solo("SQN", hiddens=[4], n_step=2, initial_alpha=0.5)
    update = one_update(loop)
    online, target = update.before.policy, update.before.target
    log_alpha = online.alpha.log_alpha
    alpha, stepped = log_alpha.exp().item(), loop.policy.alpha.log_alpha.item()

    def both(network, seen):
        features = network.encoder(seen[None])[0]
        return [q_head(head, features, [3], False)[0][:, 0] for head in network.heads]

    losses, priorities, entropies, values = [], [], [], []
    for step in update.steps:
        rewards, last, discount = n_step(step, 2)
        ahead = torch.minimum(*both(target, last.next))
        y = rewards + discount * alpha * (ahead / alpha).exp().sum().log()
        errors = [q[step.action] - y for q in both(online, step.seen)]
        losses.append(sum(map(huber, errors)) / 2)
        values.append(sum(errors) / 2 + y)
        priorities.append(sum(map(abs, errors)) / 2)
        chances = (torch.minimum(*both(online, step.seen)) / alpha).softmax(0)
        entropies.append(-(chances * chances.log()).sum().item())
    loss, excess = (
        (update.weights * torch.stack(losses)).mean(),
        sum(entropies) / 12 - math.log(3) / 2,
    )
    assert update.metrics["total_loss"] == near(loss)
    assert update.metrics["q_mean"] == near(sum(values) / 12)
    assert update.metrics["alpha_total_loss"] == near(log_alpha * excess)
    assert stepped == pytest.approx(log_alpha.item() - math.copysign(5e-4, excess), abs=1e-6)
    assert update.priorities == near(priorities)
    assert_gradient(loop.policy, online, loss)


def test_sqn_samples_the_softmax_of_its_lower_head_after_a_uniform_warm_up():
    policy = solo("SQN", random_timesteps=5).policy
    policy.alpha.log_alpha.data.fill_(math.log(2))
    for head, values in zip(
        policy.heads, ([0, 9, 2 * math.log(5)], [9, 2 * math.log(4), 9]), strict=True
    ):
        head.advantages[-1].weight.data.zero_()
        head.advantages[-1].bias.data = torch.tensor(values)
    seen = torch.zeros(3000, 3)
    assert policy.act(seen, False)[0].unique().tolist() == [2]
    assert (policy.act(seen, True)[0].bincount() / 3000).tolist() == pytest.approx(
        [1 / 3] * 3, abs=0.03
    )
    policy.timesteps.fill_(5)
    assert (policy.act(seen, True)[0].bincount() / 3000).tolist() == pytest.approx(
        [0.1, 0.4, 0.5], abs=0.03
    )


@pytest.mark.parametrize("run", ["APEX", "R2D2", "GTrXL", "NGU"])
def test_env_i_of_n_explores_with_epsilon_to_the_power_of_1_plus_7_i_over_n_minus_1(
    run, monkeypatch
):
    config = {"num_env_runners": 2, "num_envs_per_env_runner": 4, "hiddens": []}
    config |= {} if run == "APEX" else {"memory_size": 8}
    policy, used = solo(run, replay_buffer_config={"capacity": 2000}, **config).policy, []
    monkeypatch.setattr(policy, "choose", lambda q, epsilon, explore: used.append(epsilon))
    state = policy.initial_state(torch.arange(8))
    for _ in range(2):
        state = policy.act_with_state(torch.zeros(8, 3), state, True)[2]
    assert used[1].flatten().tolist() == near([0.4 ** (1 + env) for env in range(8)])


@pytest.mark.parametrize(
    ("config", "shares"),
    [
        ({}, [0.3, 0.3, 0.4]),
        ({"exploration": "multinomial"}, [0.09, 0.27, 0.64]),
        ({"exploration": "multinomial", "random_timesteps": 1}, [1 / 3] * 3),
    ],
)
def test_epsilon_greedy(config, shares):
    policy = solo("DQN", epsilon=0.9, dueling=False, hiddens=[], **config).policy
    policy.head.advantages[-1].weight.data.zero_()
    policy.head.advantages[-1].bias.data = torch.tensor([1.0, 3, 6]).log()
    seen = torch.zeros(20_000, 3)
    counts = policy.act(seen, True)[0].flatten().bincount()
    assert (counts / 20_000).tolist() == pytest.approx(shares, abs=0.01)
    assert policy.act(seen, False)[0].unique().tolist() == [2]
