"""One update of R2D2, GTrXL and NGU, against their papers' equations."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from gymnasium import spaces
from replayed import (
    GAMMA,
    assert_gradient,
    lstm_step,
    n_step,
    near,
    one_update,
    q_head,
    rescale,
    solo,
    steps_of,
    unrescale,
)

LENGTH, BURN_IN, N = 3, 3, 2
SEQUENCES = {
    "sequence_length": LENGTH,
    "burn_in": BURN_IN,
    "n_step": N,
    "memory_size": 4,
    "hiddens": [],
    "train_batch_size": 8,
}


def lstm(memory, features, burn_in, first):
    state, outputs = first.extras["state"].float(), []
    for time, each in enumerate(features):
        with torch.set_grad_enabled(time >= burn_in):
            state = lstm_step(memory, each, state)
        outputs.append(state[0])
    return outputs


def gate(layer, x, y):
    reset, update = layer.gates(torch.cat([x, y], -1)).split(8, -1)
    candidate = torch.tanh(torch.cat([reset.sigmoid() * x, y], -1) @ layer.candidate.weight.T)
    share = torch.sigmoid(update - 0.5)
    return (1 - share) * x + share * candidate


def transformer(memory, features, burn_in, first):
    """Two heads of width 4 attend to a step and the two before it, by content and by distance."""
    stream = memory.embed(torch.stack(features))
    angles = torch.arange(3)[:, None] * torch.tensor([1, 1e-4 ** (1 / 3), 1e-4 ** (2 / 3), 1e-4])
    for layer in memory.layers:
        stream = torch.cat([stream[:burn_in].detach(), stream[burn_in:]])
        normed, (u, v), attended = layer.attention_norm(stream), layer.biases[:, :, 0], []
        queries = (normed @ layer.query.weight.T).view(-1, 2, 4)
        keys, values = layer.key_value(normed).view(-1, 2, 2, 4).unbind(1)
        places = layer.place(torch.cat([angles.sin(), angles.cos()], 1)).view(3, 2, 4)
        for i, query in enumerate(queries):
            j = torch.arange(max(0, i - 2), i + 1)
            scores = ((query + u) * keys[j] + (query + v) * places[i - j]).sum(2) / math.sqrt(4)
            attended.append((scores.softmax(0)[..., None] * values[j]).sum(0).flatten())
        stream = gate(layer.attention_gate, stream, layer.merge(torch.stack(attended)).relu())
        stream = gate(layer.mlp_gate, stream, layer.mlp(layer.mlp_norm(stream)).relu())
    return list(stream)


def chosen(branches, actions):
    return torch.cat([each[action] for each, action in zip(branches, actions, strict=True)])


def check(loop, recall, gammas=None, double=True, rescales=True, residual=False, burn_in=BURN_IN):
    update, choices = one_update(loop, 11), loop.policy.choices
    online, target = update.before.policy, update.before.target
    squares, priorities, firsts, count = 0, [], [], 0
    for first, weight in zip(update.steps, update.weights, strict=True):
        assert first.index % 2 == 0  # Sequences overlap by half, rounded down.
        begin, member = max(0, first.index - burn_in), first.extras.get("members")
        read = first.episode[begin : first.index + LENGTH + N]
        seen = torch.stack([each.seen for each in read] + [read[-1].next])

        def q_values(network, begin=begin, first=first, member=member, seen=seen):
            features = network.encoder(seen) + (network.members.weight[member] if gammas else 0)
            outputs = recall(
                network.memory, list(features), first.index - begin, first.episode[begin]
            )
            inputs = map(torch.cat, zip(outputs, features, strict=True)) if residual else outputs
            return [q_head(network.head, each, choices, True) for each in inputs]

        q, target_q, errors = q_values(online), q_values(target), []
        for step in first.episode[first.index : first.index + LENGTH]:
            rewards, last, discount = n_step(step, N, gammas[member] if gammas else GAMMA)
            after = last.index + 1 - begin
            best = [each.argmax() for each in (q if double else target_q)[after]]
            value = chosen(target_q[after], best).mean()
            y = rewards + discount * (unrescale(value) if rescales else value)
            errors.append(
                chosen(q[step.index - begin], step.action) - (rescale(y) if rescales else y)
            )
        errors = torch.stack(errors)
        squares, count = squares + weight * errors.square().mean(1).sum(), count + len(errors)
        priorities.append(0.9 * errors.abs().mean(1).max() + 0.1 * errors.abs().mean())
        firsts.append(chosen(q[first.index - begin], first.action))
    assert count < LENGTH * len(update.steps)  # Some sequences are padded.
    assert update.metrics["total_loss"] == near(squares / count / 2)
    assert update.metrics["q_mean"] == near(torch.stack(firsts).mean())
    assert update.metrics["epsilon"] == loop.policy.epsilon
    assert update.priorities == near(priorities)
    assert_gradient(loop.policy, online, squares / count / 2)


def test_r2d2():
    check(solo("R2D2", **SEQUENCES), lstm)


def test_r2d2_with_its_options_reversed():
    options = {"double_q": False, "value_rescaling": False, "residual": True, "burn_in": 0}
    loop = solo("R2D2", spaces.MultiDiscrete([2, 3]), **SEQUENCES | options)
    check(loop, lstm, double=False, rescales=False, residual=True, burn_in=0)


def test_r2d2_records_the_state_that_it_acted_from():
    loop = solo("R2D2", **SEQUENCES)
    for step in steps_of(loop.sample(9).batch).values():
        if not step.index:
            state = torch.zeros(2, 4)
        assert torch.allclose(step.extras["state"].float(), state, atol=2e-3)
        features = loop.policy.encoder(step.seen[None])[0]
        state = torch.stack(lstm_step(loop.policy.memory, features, state))


def test_gtrxl():
    config = {"memory_size": 8, "num_heads": 2, "context_length": 2, "gate_bias": 0.5}
    check(solo("GTrXL", **SEQUENCES | config), transformer)


def test_ngu_learns_each_policy_with_its_own_discount():
    loop = solo("NGU", num_policies=2, gamma_min=0.5, bonus_coeff=0.01, **SEQUENCES)
    check(loop, lstm, gammas=[GAMMA, 0.5])


@pytest.mark.parametrize("spacing", ["sigmoid", "linear"])
def test_ngus_family_of_policies(spacing):
    config = {"num_policies": 6, "num_envs_per_env_runner": 7, "gamma_min": 0.5, "bonus_coeff": 2}
    loop = solo("NGU", policy_spacing=spacing, **SEQUENCES | config)
    betas = [0, *(2 / (1 + math.exp(-10 * (2 * i - 4) / 4)) for i in range(1, 5)), 2]
    gammas = [1 - math.exp(((5 - i) * math.log(0.2) + i * math.log(0.5)) / 5) for i in range(6)]
    if spacing == "linear":
        betas, gammas = [0.4 * i for i in range(6)], [0.8 - 0.06 * i for i in range(6)]
    assert loop.algorithm.betas(torch.arange(6)).tolist() == near(betas)
    assert loop.algorithm.gammas({"members": torch.arange(6)}).tolist() == near(gammas)
    state = loop.policy.initial_state(torch.arange(7))
    for explore, members in ((True, [0, 1, 2, 3, 4, 5, 0]), (False, [0] * 7)):
        extras = loop.policy.act_with_state(torch.zeros(7, 3), state, explore)[1]
        assert extras["members"].tolist() == members


def embedding_of(ngu):
    network = copy.deepcopy((ngu.controllable._filter, ngu.controllable.model.embedding))
    return lambda seen: network[1](network[0](seen[None]))[0].detach().double()


@pytest.mark.parametrize(("size", "prior", "horizon"), [(1000, 0, 13), (3, 1, 5)])
def test_ngus_intrinsic_reward(size, prior, horizon):
    """Algorithm 1 of the paper, over episodes that span batches, with one exact revisit."""
    config = {"episodic_memory_size": size, "prior_count": prior, "horizon": horizon}
    loop = solo(
        "NGU", num_policies=2, num_steps_sampled_before_learning_starts=99, **SEQUENCES | config
    )
    ngu, stored, episodes, mean = loop.algorithm, [], [None, None], 0
    ngu.store = stored.append
    loop.sample(1)
    loop.env.time[:] = 3, -99
    for _ in range(3):
        batch = loop.sample(5).batch
        batch.observations[3, 1] = batch.observations[1, 1]
        errors = 12 * torch.rand(5, 2) ** 2
        ngu.lifelong.surprises = lambda _, errors=errors: errors
        ngu.lifelong.moments.mean.fill_(3)
        ngu.lifelong.moments.variance.fill_(4)
        multipliers = (1 + errors - 3 / 2).clamp(1, 5)
        novelty, steps = ngu.learn(batch)["novelty"], steps_of(batch)
        embed, expected = embedding_of(ngu), torch.zeros(5, 2)
        for time in range(5):
            nearest = []
            for env in range(2):
                network, memory = episodes[env] or (embed, [embed(steps[time, env].seen)])
                new = network(steps[time, env].next)
                nearest.append(sorted(((new - old) ** 2).sum() for old in memory[-size:])[:10])
                episodes[env] = None if batch.ended[time, env] else (network, [*memory, new])
            latest = sum(map(sum, nearest)) / sum(map(len, nearest))
            mean = 0.99 * mean + 0.01 * latest if mean else latest
            for env, distances in enumerate(nearest):
                kernels = [1e-4 / (max(each / mean - 0.008, 0) + 1e-4) for each in distances]
                reward = 1 / (math.sqrt(prior + sum(kernels)) + 0.001)
                expected[time, env] = 0 if batch.terminated[time, env] else reward
        expected *= multipliers
        assert novelty == near(expected.mean())
        shaped = batch.rewards + torch.tensor([0, 0.3]) * expected
        torch.testing.assert_close(stored[-1].rewards, shaped, rtol=2e-4, atol=1e-5)


def test_ngus_bonus_falls_on_a_revisited_state_although_its_embedding_has_learnt_since():
    loop = solo("NGU", num_policies=2, **SEQUENCES)
    ngu, batch = loop.algorithm, loop.sample(3).batch
    ngu.lifelong.surprises = lambda _: torch.zeros(3, 2)
    weights = copy.deepcopy(ngu.controllable.model.embedding.state_dict())
    new = ngu.bonus(batch)
    back = ngu.bonus(replace(batch, observations=batch.observations.flip(0)))
    assert not any(
        map(torch.equal, weights.values(), ngu.controllable.model.embedding.parameters())
    )
    assert new.min() > 10
    assert back.flatten().tolist() == pytest.approx([1] * 6, abs=0.01)
