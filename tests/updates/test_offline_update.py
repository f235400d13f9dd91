"""The updates of BC, CQL and TD3+BC equal their papers' equations."""

import copy
import math

import pytest
import torch
from tiny_tasks import (
    BOX,
    DISCRETE,
    Steps,
    assert_close,
    assert_gradient,
    assert_metrics,
    build,
    calls_of,
    fix_noise,
    learn,
    steps_of,
    tanh_normal,
)
from torch.distributions import Categorical, Independent, Normal

SIZE, GAMMA = 16, 0.9


def offline(run, space, folder, updates=1, **config):
    data, sizes = Steps(space), {"train_batch_size": SIZE, "updates_per_round": updates}
    return build(run, space, input=data.write(folder), **sizes, **config), data


@pytest.mark.parametrize("space", [DISCRETE, BOX], ids=["discrete", "box"])
def test_bc_descends_the_negative_log_likelihood(space, tmp_path):
    bc, data = offline("BC", space, tmp_path)
    steps = steps_of(bc.optimizer, bc.policy)
    metrics = learn(bc, Steps(space, 1).batch())

    (step,) = steps
    rows = data.rows(step.data["observations"])
    outputs = step.module(data.observations[rows])[0]
    if space is DISCRETE:
        policy = Categorical(logits=outputs)
    else:
        policy = Independent(Normal(outputs[:, :2], outputs[:, 2:].exp()), 1)
    loss = -policy.log_prob(data.actions[rows]).mean()
    assert len(rows) == SIZE
    assert_gradient(step, loss)
    assert_metrics(metrics, total_loss=loss, entropy=policy.entropy().mean(), updates=1)


@pytest.mark.parametrize("run", ["BC", "TD3BC"])
def test_observations_are_standardised_by_the_data_alone(run, tmp_path):
    algorithm, data = offline(run, BOX, tmp_path, observation_filter="MeanStdFilter")
    networks = [algorithm.policy, *([algorithm.critics] if run == "TD3BC" else [])]
    buffers = dict(torch.nn.ModuleList(networks).named_buffers())
    means = [name for name in buffers if name.endswith("moments.0.mean")]
    assert len(means) >= 2
    for _ in range(2):
        learn(algorithm, Steps(BOX, 1).batch())
        for name in means:
            assert_close(buffers[name].float(), data.observations.mean(0))
            assert buffers[name.replace("mean", "count")] == data.count


@pytest.mark.parametrize("backup_entropy", [None, True])
@pytest.mark.parametrize("space", [DISCRETE, BOX], ids=["discrete", "box"])
def test_cql_adds_the_log_sum_exp_penalty_to_half_the_bellman_error(
    space, backup_entropy, tmp_path, monkeypatch
):
    """Kumar et al., equation 4, with the importance sampling of their appendix F."""
    config = {"backup_entropy": True} if backup_entropy else {}
    config |= {"num_actions": 4} if space is BOX else {}
    cql, data = offline("CQL", space, tmp_path, gamma=GAMMA, min_q_weight=0.7, **config)
    policy, target, alpha = copy.deepcopy((cql.policy, cql.target_critics.module, cql.alpha()))
    steps = steps_of(cql.critic_optimizer, cql.critics)
    fix_noise(monkeypatch)
    metrics = learn(cql, Steps(space, 1).batch())

    (step,) = steps
    rows, critics = data.rows(step.data["observations"]), step.module
    seen, following = data.observations[rows], data.next_observations[rows]
    following[data.terminated[rows]] = seen[data.terminated[rows]]  # Replay stores none there.
    if space is DISCRETE:
        choice = Categorical(logits=policy(following))
        values, entropy = (choice.probs * target(following).amin(0)).sum(-1), choice.entropy()
        q = critics(seen)[:, range(SIZE), data.actions[rows]]
        soft_maximum = critics(seen).exp().sum(-1).log()
    else:
        actions, log_density = tanh_normal(policy(following), torch.randn(SIZE, 2))
        values, entropy = target(following, actions)[..., 0].amin(0), -log_density
        q = critics(seen, data.actions[rows])[..., 0]
        proposals = [(uniform, math.log(1 / 4)) for uniform in 2 * _draws(torch.rand) - 1]
        for outputs in policy(seen).detach(), policy(following).detach():
            proposals += [tanh_normal(outputs, noise) for noise in _draws(torch.randn)]
        terms = [(critics(seen, action)[..., 0] - log).exp() for action, log in proposals]
        soft_maximum = (sum(terms) / 12).log()
    values = values + alpha * entropy if backup_entropy else values
    targets = (data.rewards[rows] + GAMMA * ~data.terminated[rows] * values).detach()
    td_loss, gap = ((q - targets) ** 2).mean() / 2, (soft_maximum - q).mean()
    assert data.terminated[rows].any()
    assert_gradient(step, td_loss + 0.7 * gap)
    assert_metrics(metrics, td_loss=td_loss, conservative_gap=gap, q_mean=q.mean())


def _draws(draw):
    return draw(SIZE, 4, 2).transpose(0, 1)


@pytest.mark.parametrize("q_scale", [1, 0.01])
def test_td3bc_weighs_q_by_its_mean_size_against_the_cloning_error(q_scale, tmp_path):
    """Fujimoto and Gu, equation 5, with Q at the policy's actions as in their code."""
    config = {"observation_filter": "NoFilter", "alpha": 1.7, "policy_delay": 3, "tau": 0.25}
    td3bc, data = offline("TD3BC", BOX, tmp_path, 3, critic_lr=0, **config)
    with torch.no_grad():
        head = td3bc.critics.networks[0][-1]
        head.bias -= td3bc.critics(data.observations, td3bc.policy(data.observations))[0].mean()
        head.weight *= q_scale
        head.bias *= q_scale
    target = copy.deepcopy(td3bc.target_actor.module)
    minibatches, steps = calls_of(td3bc, "update"), steps_of(td3bc.actor_optimizer, td3bc.policy)
    metrics = learn(td3bc, Steps(BOX, 1).batch())

    (step,) = steps
    rows = data.rows(minibatches[2]["observations"])
    actions = step.module(data.observations[rows])
    q = td3bc.critics(data.observations[rows], actions)[0]
    bc_loss = ((actions - data.actions[rows]) ** 2).mean()
    assert q.min() < 0 < q.max()
    assert_gradient(step, -1.7 / q.abs().mean().item() * q.mean() + bc_loss)
    assert_metrics(metrics, bc_loss=bc_loss, updates=3)
    assert minibatches[0]["weights"].tolist() == [1] * SIZE
    pairs = zip(target.parameters(), td3bc.policy.parameters(), strict=True)
    assert_close(list(td3bc.target_actor.parameters()), [0.75 * a + 0.25 * b for a, b in pairs])


def test_td3bc_stays_finite_where_q_is_zero(tmp_path):
    td3bc, _ = offline("TD3BC", BOX, tmp_path, critic_lr=0, policy_delay=1)
    for weight in td3bc.critics.parameters():
        weight.data.zero_()
    metrics = learn(td3bc, Steps(BOX, 1).batch())
    assert metrics["actor_total_loss"] == metrics["bc_loss"] > 0
