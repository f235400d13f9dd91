"""The updates of DQfD, R2D3 and SQIL equal their papers' equations."""

import copy

import pytest
import torch
from gymnasium import spaces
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
    perturb,
    steps_of,
    tanh_normal,
)

SIZE, GAMMA, ALPHA, BETA = 16, 0.9, 0.7, 0.5
PRIORITIZED = {"capacity": 64, "alpha": ALPHA, "beta": BETA}
REPLAY = {"train_batch_size": SIZE, "gamma": GAMMA, "num_steps_sampled_before_learning_starts": 0}
Q_LEARNING = REPLAY | {"hiddens": [], "grad_clip": None, "replay_buffer_config": PRIORITIZED}


def sources(observations, demonstrations, play):
    """Return the `Steps` and the row of each sample."""
    tables = [demonstrations if held else play for held in demonstrations.holds(observations)]
    assert set(tables) == {demonstrations, play}
    pairs = zip(tables, observations, strict=True)
    return [(table, int(table.rows(seen[None]))) for table, seen in pairs]


def huber(errors):
    return torch.where(errors.abs() < 1, errors**2 / 2, errors.abs() - 0.5)


@pytest.mark.parametrize("space", [DISCRETE, spaces.MultiDiscrete([3, 3])], ids=["one", "two"])
def test_dqfd_sums_the_one_step_n_step_margin_and_l2_losses(space, tmp_path):
    """Hester et al.'s J(Q). The branches of a multi-discrete action are averaged."""
    demonstrations, play = Steps(space), Steps(space, 1)
    play.actions = play.actions.view(12, -1)
    demonstrations.rewards /= 20  # So that some targets lie between the branches' values.
    config = {"n_step": 3, "n_step_coeff": 0.6, "margin": 0.5, "margin_coeff": 1.3}
    config |= {"l2_coeff": 0.02, "demo_ratio": 0.6, "pretraining_updates": 0}
    dqfd = build("DQfD", space, input=demonstrations.write(tmp_path), **Q_LEARNING, **config)
    perturb(dqfd.policy.head, 3)
    minibatches, steps = calls_of(dqfd, "update"), steps_of(dqfd.optimizer, dqfd.policy)
    learn(dqfd, play.batch())
    metrics = learn(dqfd, play.batch())

    def q_of(network, seen):
        return network(seen).view(len(seen), -1, 3)

    def terms(step, table, row):
        def double_q(seen):
            best = q_of(step.module, seen).argmax(-1, keepdim=True)
            return q_of(dqfd.target.module, seen).gather(-1, best).mean((1, 2))

        q = q_of(step.module, table.observations[[row]])[0]
        is_taken = torch.eye(3, dtype=torch.bool)[table.actions[row].view(-1)]
        one_step, n_step = (table.returns([row], n, GAMMA, double_q) - q[is_taken] for n in (1, 3))
        margin = (q + 0.5 * ~is_taken).amax(1) - q[is_taken]
        margin = margin if table is demonstrations else 0 * margin
        parts = huber(one_step), huber(n_step), margin, one_step.abs(), q[is_taken]
        return torch.stack([part.mean() for part in parts])

    first, second = (sources(each["observations"], demonstrations, play) for each in minibatches)
    one_step, n_step, margin, _, q = torch.stack([terms(steps[1], *each) for each in second]).T
    weights, l2 = minibatches[1]["weights"], sum((w**2).sum() for w in steps[1].module.parameters())
    loss = (weights * (one_step + 0.6 * n_step + 1.3 * margin)).mean() + 0.02 * l2
    assert_gradient(steps[1], loss)
    assert_metrics(metrics, total_loss=loss, margin_loss=margin.mean(), q_mean=q.mean())

    # The demonstrations' priorities are their one-step errors, or 1 until they have been drawn.
    errors = {each: terms(steps[0], *each)[3].item() for each in first}
    priorities = torch.tensor([errors.get(each, 1) for each in second if each[0] is demonstrations])
    expected = priorities ** (-ALPHA * BETA)
    assert_close(weights[: len(expected)], expected / expected.max())
    assert weights[len(expected) :].min() < 1


@pytest.mark.parametrize(
    ("config", "follows_after"),
    [
        ({"target_network_update_freq": 24}, [2, 4]),
        ({"target_network_update_freq": 24, "training_intensity": 2}, [3]),
        ({"target_network_update_freq": 0}, [1, 2, 3, 4]),
    ],
)
def test_dqfd_pretrains_on_the_demonstrations_alone(config, follows_after, tmp_path):
    demonstrations, followed = Steps(DISCRETE), []
    config = config | {"pretraining_updates": 4, "num_steps_sampled_before_learning_starts": 99}
    config |= {"input": demonstrations.write(tmp_path), "observation_filter": "MeanStdFilter"}
    dqfd = build("DQfD", DISCRETE, n_step=2, **Q_LEARNING | config)
    dqfd.follow_targets = lambda: followed.append(dqfd.updates)
    minibatches, steps = calls_of(dqfd, "update"), steps_of(dqfd.optimizer, dqfd.policy)
    learn(dqfd, Steps(DISCRETE, 1).batch())
    assert (len(minibatches), followed) == (4, follows_after)
    assert all(demonstrations.holds(each["observations"]).all() for each in minibatches)
    assert minibatches[1]["weights"].min() < 1
    (mean,) = (mean for name, mean in steps[0].module.named_buffers() if name.endswith(".mean"))
    assert_close(mean.float(), demonstrations.observations.mean(0))


def test_r2d3_learns_from_both_buffers_and_burns_demonstrations_in_from_an_empty_memory(tmp_path):
    demonstrations, play = Steps(DISCRETE), Steps(DISCRETE, 1)
    play.actions, states = play.actions[:, None], torch.randn(12, 8).half()
    config = {"sequence_length": 3, "burn_in": 1, "n_step": 2, "memory_size": 4, "demo_ratio": 0.5}
    config |= {"input": demonstrations.write(tmp_path), "value_rescaling": False}
    config |= {"train_batch_size": 21}  # The two buffers' shares cannot be equal.
    r2d3 = build("R2D3", DISCRETE, num_envs_per_env_runner=1, **Q_LEARNING | config)
    states = states.view(r2d3.policy.memory.initial_state(12).shape)
    minibatches, steps = calls_of(r2d3, "update"), steps_of(r2d3.optimizer, r2d3.policy)
    metrics = learn(r2d3, play.batch(state=states))

    def q_along(network, table, rows):
        """Return Q at these steps and after the last, with one step of burn-in."""
        state, first = torch.zeros_like(states[:1]).float(), int(rows[0])
        if first != table.episode_of(first)[0]:
            state = states[[first - 1]].float() if table is play else state
            warm_up = {"observations": table.observations[None, [first - 1]]}
            state = network.unroll(warm_up, state)[1].detach()
        seen = torch.cat([table.observations[rows], table.next_observations[rows[-1:]]])
        return network.unroll({"observations": seen[None]}, state)[0].view(-1, 3)

    (step,), errors, offsets = steps, [], set()
    samples = sources(minibatches[0]["observations"][:, 1], demonstrations, play)
    for table, row in set(samples):
        rows = table.segment(row, 5)
        q, target_q = (q_along(each, table, rows) for each in (step.module, r2d3.target.module))
        values = torch.zeros(12)
        values[rows] = target_q[range(len(q)), q.argmax(1)][1:]
        targets = table.returns(rows[:3], 2, GAMMA, lambda _, values=values: values)
        taken = q[range(len(targets)), table.actions[rows[:3]].view(-1)]
        errors += [taken - targets] * samples.count((table, row))
        offsets.add((table, row - int(table.episode_of(row)[0])))
    loss = (torch.cat(errors) ** 2).mean() / 2
    assert {offset for _, offset in offsets} == {0, 2, 4}
    assert {(demonstrations, 2), (play, 2)} <= offsets
    assert_gradient(step, loss)
    assert_metrics(metrics, total_loss=loss)


def test_r2d3_learns_from_a_minibatch_of_demonstrations_alone(tmp_path):
    demonstrations = Steps(DISCRETE)
    config = {"sequence_length": 3, "burn_in": 0, "n_step": 2, "memory_size": 4, "demo_ratio": 1}
    r2d3 = build(
        "R2D3",
        DISCRETE,
        num_envs_per_env_runner=1,
        input=demonstrations.write(tmp_path),
        **Q_LEARNING | config,
    )
    minibatches = calls_of(r2d3, "update")
    learn(r2d3, Steps(DISCRETE, 1).batch())
    rows = demonstrations.rows(minibatches[0]["observations"][:, 0])
    assert minibatches[0]["actions"][:, 0].equal(demonstrations.actions[rows, None])


def test_sqil_is_sac_with_a_reward_of_1_for_demonstrations_and_0_for_play(tmp_path, monkeypatch):
    """Reddy et al., equation 1, in the form over SAC that they use for continuous actions."""
    demonstrations, play = Steps(BOX), Steps(BOX, 1)
    config = {"input": demonstrations.write(tmp_path), "replay_buffer_config": {"capacity": 64}}
    sqil = build("SQIL", BOX, initial_alpha=0.4, **REPLAY, **config)
    policy, target, alpha = copy.deepcopy((sqil.policy, sqil.target_critics.module, sqil.alpha()))
    steps = steps_of(sqil.critic_optimizer, sqil.critics)
    fix_noise(monkeypatch)
    learn(sqil, play.batch())

    (step,) = steps
    samples = sources(step.data["observations"], demonstrations, play)
    seen, actions, following, terminated = (
        torch.stack([getattr(table, key)[row] for table, row in samples])
        for key in ("observations", "actions", "next_observations", "terminated")
    )
    next_actions, log_density = tanh_normal(policy(following), torch.randn(SIZE, 2))
    values = target(following, next_actions)[..., 0].amin(0) - alpha * log_density
    targets = demonstrations.holds(seen) + GAMMA * ~terminated * values.detach()
    assert_gradient(step, ((step.module(seen, actions)[..., 0] - targets) ** 2).mean())


@pytest.mark.parametrize("ratio", [0, 0.25, 1])
def test_a_sample_is_a_demonstration_with_the_chance_demo_ratio(ratio, tmp_path):
    demonstrations = Steps(BOX)
    config = {"input": demonstrations.write(tmp_path), "replay_buffer_config": {"capacity": 64}}
    sqil = build("SQIL", BOX, demo_ratio=ratio, **REPLAY, **config)
    assert (sqil.replay.draw(2000) is None) == (ratio < 1)
    sqil.store(Steps(BOX, 1).batch())
    data = sqil.read(sqil.replay.draw(2000))
    is_demonstration = demonstrations.holds(torch.tensor(data["observations"]))
    assert is_demonstration.tolist() == data["is_demonstration"].tolist()
    assert len(is_demonstration) == 2000
    assert is_demonstration.float().mean() == pytest.approx(ratio, abs=0.03)
