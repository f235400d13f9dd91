"""One update of QMIX, WQMIX, MAPPO and MASAC, against their papers' equations."""

import copy
import math

import pytest
import torch
from replayed import (
    GAMMA,
    REPLAY,
    assert_gradient,
    central_features,
    lstm_step,
    n_step,
    near,
    one_update,
    own_features,
    perturb,
    q_head,
    rescale,
    steps_of,
    team,
    unrescale,
)
from torch.distributions import Categorical, Normal

from algorithms.multi_agent.chunks import cut_into_chunks
from procgen_kit.api import take

AGENTS = range(3)
PAIRED = {"ends": ["a", "c"], "middle": ["b"]}
NETWORK = [0, 1, 0]


def utilities(policy, joints, state, burn_in):
    """Return `[time][agent]`, each agent's values of its actions."""
    values, state = [], list(state.float())
    for time, joint in enumerate(joints):
        values.append([])
        for agent in AGENTS:
            network = policy.agents[NETWORK[agent]]
            with torch.set_grad_enabled(time >= burn_in):
                features = own_features(network.sight, joint, agent)
                state[agent] = lstm_step(network.memory, features, state[agent])
            inputs = torch.cat([state[agent][0], features])
            values[-1].append(q_head(network.head, inputs, [3], False)[0][:, 0])
    return values


def greedy(q, joint):
    return [
        max((a for a in range(3) if joint["action_masks"][i, a]), key=lambda a: q[i][a])
        for i in AGENTS
    ]


def q_total(policy, q, actions, joint):
    chosen = torch.stack([q[i][actions[i]] * joint["present"][i] for i in AGENTS])
    weights = policy.mixer.weights(policy.mixer.encoder(joint["state"][None]))[0]
    w1, b1, w2, b2 = weights[:6].view(3, 2), weights[6:8], weights[8:10], weights[10]
    return torch.nn.functional.elu(chosen @ w1.abs() + b1) @ w2.abs() + b2


def q_star(policy, actions, joint):
    chosen = torch.cat([torch.eye(3)[actions[i]] * joint["present"][i] for i in AGENTS])
    critic = policy.joint_critic
    return critic.head(critic.encoder((joint["state"][None], chosen[None])))[0, 0]


@pytest.mark.parametrize(
    ("run", "config"),
    [
        ("QMIX", {}),
        ("QMIX", {"n_step": 2, "double_q": False, "value_rescaling": True}),
        ("WQMIX", {"weighting": "optimistic"}),
        ("WQMIX", {"weighting": "central"}),
    ],
)
def test_qmix(run, config):
    sizes = {"sequence_length": 3, "burn_in": 1, "memory_size": 3, "mixing_embed_dim": 2}
    loop = team(run, policies=PAIRED, **REPLAY | sizes | config | {"train_batch_size": 6})
    update, n = one_update(loop, 7), config.get("n_step", 1)
    online, target = update.before.policy, update.before.target
    total, count, priorities, firsts, weights = 0, 0, [], [], set()
    for first, importance in zip(update.steps, update.weights, strict=True):
        begin, errors = max(0, first.index - 1), []
        read = first.episode[begin : first.index + 2 + n]
        joints = [each.seen for each in read] + [read[-1].next]
        q, target_q = (
            utilities(each, joints, read[0].extras["state"], first.index - begin)
            for each in (online, target)
        )
        for step in first.episode[first.index : first.index + 3]:
            rewards, last, discount = n_step(step, n)
            now, after = step.index - begin, last.index + 1 - begin
            best = greedy((q if config.get("double_q", True) else target_q)[after], last.next)
            if run == "QMIX":
                value = q_total(target, target_q[after], best, last.next)
            else:
                value = q_star(target, best, last.next)
            if config.get("value_rescaling"):
                y = rescale(rewards.mean() + discount * unrescale(value))
            else:
                y = rewards.mean() + discount * value
            errors.append(q_total(online, q[now], step.action, step.seen) - y)
            loss = errors[-1] ** 2
            if run == "WQMIX":
                best, present = greedy(q[now], step.seen), step.seen["present"]
                is_best = all(best[i] == step.action[i] for i in AGENTS if present[i])
                is_central = is_best or y > q_star(online, best, step.seen)
                is_full = errors[-1] < 0 if config["weighting"] == "optimistic" else is_central
                weights.add(weight := 1 if is_full else 0.1)
                loss = weight * loss + (q_star(online, step.action, step.seen) - y) ** 2
            total, count = total + importance * loss, count + 1
        priorities.append(torch.stack(errors).abs().mean())
        firsts.append(q_total(online, q[first.index - begin], first.action, first.seen))
    assert weights == ({1, 0.1} if run == "WQMIX" else set())
    assert update.metrics["total_loss"] == near(total / count / 2)
    assert update.metrics["q_mean"] == near(sum(firsts) / 6)
    assert update.priorities == near(priorities)
    assert_gradient(loop.policy, online, total / count / 2)


def test_qmixs_agents_act_greedily_on_legal_actions_and_carry_their_own_memory():
    loop = team("QMIX", policies=PAIRED, epsilon=0, memory_size=3, sequence_length=3, **REPLAY)
    episode = steps_of(loop.sample(5).batch)[0, 1].episode
    values = utilities(loop.policy, [step.seen for step in episode], torch.zeros(3, 2, 3), 0)
    for step, q in zip(episode, values, strict=True):
        assert step.action.tolist() == greedy(q, step.seen)


@pytest.mark.parametrize("agent_ids", [False, True])
def test_a_shared_network_tells_its_agents_apart_only_by_their_ids(agent_ids):
    loop = team("MASAC", agent_ids=agent_ids, **REPLAY)
    joint = take(loop.sample(1).batch.observations, 0)
    joint["observations"][:], joint["action_masks"][:] = 1, torch.tensor([True, True, False])
    chances = loop.policy(joint)[0].softmax(1)
    assert (len(loop.policy.actors), chances[:, 2].any()) == (1, False)
    assert torch.allclose(chances[0], chances[1]) != agent_ids


def mappo(recurrent, continuous=False, **config):
    model = {"use_lstm": True, "lstm_cell_size": 3, "max_seq_len": 6} if recurrent else {}
    config |= {"model": {"fcnet_hiddens": [5], **model}, "use_recurrent_policy": recurrent}
    config |= {"gamma": GAMMA, "num_epochs": 1, "grad_clip": None, "policies": PAIRED}
    return team("MAPPO", continuous, **config)


def actor_step(policy, joint, agent, state):
    actor, mask = policy.actors[NETWORK[agent]], joint["action_masks"][agent]
    features = own_features(actor.sight, joint, agent)
    if state is not None:
        features, _ = state = lstm_step(actor.memory, features, state)
    if actor.log_std is None:
        return Categorical(logits=actor.head(features)[mask]), state
    return Normal(actor.head(features)[mask], actor.log_std[mask].exp()), state


def critic_step(policy, joint, agent, state):
    critic = policy.critics[NETWORK[agent]]
    features = central_features(critic, joint, agent)
    if state is not None:
        features, _ = state = lstm_step(critic.memory, features, state)
    return policy.value_head(critic.head(features)), state


def log_prob(distribution, step, agent):
    action, mask = step.action[agent], step.seen["action_masks"][agent]
    if isinstance(distribution, Categorical):
        return distribution.log_prob(mask[:action].sum())
    return distribution.log_prob(action[mask]).sum()


def recorded(step, agent, network, key="state"):
    return step.extras[key][network][agent] if key in step.extras else None


@pytest.mark.parametrize(("recurrent", "continuous"), [(False, False), (True, False), (True, True)])
def test_mappo(recurrent, continuous):
    loop = mappo(recurrent, continuous, normalize_values=False, vf_loss_coeff=0.7)
    loop.sample(2)
    batch, played = loop.sample(7).batch, copy.deepcopy(loop.policy)
    perturb(loop.policy, 0.2)
    policy, steps = copy.deepcopy(loop.policy), steps_of(batch)
    metrics = loop.algorithm._update(batch, 0)

    values, advantages = {}, {}
    for (time, env), step in reversed(steps.items()):
        for agent in step.seen["present"].nonzero()[:, 0].tolist():
            value = critic_step(policy, step.seen, agent, recorded(step, agent, "critic"))[0].item()
            state = recorded(step, agent, "critic", "next_state")
            is_over = step.terminated or step.next["terminated"][agent]
            ahead = 0 if is_over else critic_step(policy, step.next, agent, state)[0].item()
            later = 0 if batch.ended[time, env] else advantages.get((env, agent, time + 1), 0)
            delta = step.reward[agent].item() + GAMMA * ahead - value
            values[env, agent, time], advantages[env, agent, time] = (
                value,
                delta + GAMMA * 0.95 * later,
            )

    terms, length = [], 6 if recurrent else 1
    for network in (0, 1):  # Its steps end to end, with the last chunk filled up from the first.
        stream = sorted(key for key in values if NETWORK[key[1]] == network)
        stream += stream[: -len(stream) % length]
        for at, (env, agent, time) in enumerate(stream):
            step, key = steps[time, env], (env, agent, time)
            if not at % length or stream[at - 1] != (env, agent, time - 1) or not step.index:
                actor_state, critic_state = (recorded(step, agent, n) for n in ("actor", "critic"))
            new, actor_state = actor_step(policy, step.seen, agent, actor_state)
            value, critic_state = critic_step(policy, step.seen, agent, critic_state)
            old, _ = actor_step(played, step.seen, agent, recorded(step, agent, "actor"))
            ratio = (log_prob(new, step, agent) - log_prob(old, step, agent).detach()).exp()
            # An unused entry of a continuous action stays a standard normal.
            unused = continuous * (agent == 2) * math.log(2 * math.pi * math.e) / 2
            known = torch.tensor([values[key], advantages[key]])
            terms.append(torch.stack([ratio, new.entropy().sum() + unused, value, *known]))
    ratio, entropy, value, old_value, advantage = torch.stack(terms).T
    standard = (advantage - advantage.mean()) / advantage.std(correction=0)
    policy_loss = -torch.minimum(ratio * standard, ratio.clamp(0.8, 1.2) * standard).mean()
    clipped, target = old_value + (value - old_value).clamp(-0.2, 0.2), old_value + advantage
    value_loss = torch.maximum((value - target) ** 2, (clipped - target) ** 2).mean()
    loss = policy_loss + 0.7 * value_loss - 0.01 * entropy.mean()
    assert 0 < metrics["clip_fraction"] < 1
    found = [metrics[key] for key in ("policy_loss", "vf_loss", "entropy", "total_loss")]
    assert found == near([policy_loss, value_loss, entropy.mean(), loss])
    assert_gradient(loop.policy, policy, loss)


def test_mappos_agents_remember_from_when_they_join_until_they_leave():
    loop = mappo(recurrent=True)
    for step in steps_of(loop.sample(8).batch).values():
        if not step.index:
            states = {name: [torch.zeros(2, 3)] * 3 for name in ("actor", "critic")}
        for agent in step.seen["present"].nonzero()[:, 0].tolist():
            for name, advance in (("actor", actor_step), ("critic", critic_step)):
                assert torch.allclose(recorded(step, agent, name), states[name][agent], atol=1e-6)
                after = torch.stack(advance(loop.policy, step.seen, agent, states[name][agent])[1])
                assert torch.allclose(recorded(step, agent, name, "next_state"), after, atol=1e-6)
                states[name][agent] = after


@pytest.mark.parametrize(
    ("length", "chunks", "begins"),
    [
        (
            3,
            [[0, 3, 6], [9, 0, 3], [1, 7, 1], [11, 11, 11]],
            [[1, 0, 1], [1, 1, 0], [1] * 3, [1] * 3],
        ),
        (9, [[0, 3, 6, 9], [1, 7, 1, 7], [11] * 4], [[1, 0, 1, 0], [1] * 4, [1] * 4]),
    ],
)
def test_a_chunk_holds_one_networks_steps_and_restarts_after_a_gap_or_an_end(
    length, chunks, begins
):
    is_used = torch.tensor([[1, 1, 0], [1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool()[:, None]
    members, ended = torch.arange(3).expand(4, 1, 3), (torch.arange(12) == 3).view(4, 1, 3)
    found = cut_into_chunks(is_used, members, ended, length)
    assert [each.long().tolist() for each in found] == [chunks, begins]


def test_mappo_values_a_step_by_the_critic_of_the_network_that_took_it():
    loop = mappo(recurrent=False, normalize_values=False)
    batch = loop.sample(1).batch
    loop.algorithm.members = lambda batch: torch.tensor([7, 0, 0]).expand(1, 2, 3)
    data, joint, expected = loop.algorithm.prepare(batch), take(batch.observations, (0, 0)), []
    for agent, critic in enumerate(reversed(loop.policy.critics)):  # 7 has no critic of its own.
        expected.append(loop.policy.value_head(critic.head(central_features(critic, joint, agent))))
    assert data["values"][:2].tolist() == near(expected)
    assert data["observations"]["members"].tolist() == [1, 0, 1, 0]


def test_mappos_return_ends_with_an_agents_life_even_if_it_respawns_at_once():
    loop = mappo(recurrent=False)
    batch = loop.sample(3).batch
    batch.observations["present"][2, :, 0] = True
    data = loop.algorithm.prepare(batch)
    targets = data["targets"][data["observations"]["ids"][:, 0] == 1]
    assert targets[2:4].tolist() == near(list(batch.rewards[1, :, 0]))


def test_mappos_actors_start_nearly_uniform_and_a_temperature_divides_their_logits():
    loop = mappo(recurrent=False, temperature=2)
    head = loop.algorithm.make_policy(loop.trial.config, loop.algorithm.task).actors[0].head
    torch.testing.assert_close(1e4 * head.weight @ head.weight.T, torch.eye(3))
    assert not head.bias.any()
    step = steps_of(loop.sample(1).batch)[0, 0]
    logits = actor_step(loop.policy, step.seen, 0, None)[0].logits
    found = step.extras["action_parameters"][0][step.seen["action_masks"][0]]
    torch.testing.assert_close(found.softmax(0), (logits / 2).softmax(0))


def test_mappo_normalises_values_by_the_targets_of_present_agents():
    loop = mappo(recurrent=False)
    targets = loop.algorithm.prepare(loop.sample(6).batch)["targets"]
    assert len(targets) == 2 * (2 + 6 + 3)
    assert loop.policy.value_head.mean.item() == near(targets.mean())
    assert loop.policy.value_head.scale.item() == near(targets.std(correction=0))


@pytest.mark.parametrize("continuous", [False, True])
def test_masac(continuous):
    config = {"policies": PAIRED, "train_batch_size": 6, "initial_alpha": 0.5}
    loop = team("MASAC", continuous, **REPLAY | config)
    sac, noises, with_noise = loop.algorithm, [], loop.algorithm.with_noise
    sac.with_noise = lambda joint: noises.append(with_noise(joint)) or noises[-1]
    update = one_update(loop, 6)
    before, alpha = update.before, update.before.alpha.log_alpha.exp().item()

    def q_values(critics, joint, agent, actions):
        """Each critic sees the actions of present agents, from this agent's on."""
        parts = []
        for other in ((agent + turn) % 3 for turn in AGENTS):
            action = actions[other]
            action = action * joint["action_masks"][other] if continuous else torch.eye(3)[action]
            parts.append(
                action * continuous if other == agent else action.detach() * joint["present"][other]
            )
        networks = [each[NETWORK[agent]] for each in critics.teams]
        return torch.stack(
            [each.head(central_features(each, joint, agent, *parts)) for each in networks]
        )

    def soft_values(critics, joint, noise):
        actions, chances, entropies = [], [], []
        for agent, mask in enumerate(joint["action_masks"]):
            sight, head = before.policy.actors[NETWORK[agent]]
            outputs = head(own_features(sight, joint, agent))
            if continuous:
                normal = Normal(outputs[:2], outputs[2:].exp())
                raw = normal.loc + normal.scale * noise[agent]
                actions.append(raw.tanh())
                entropies.append(-(normal.log_prob(raw) + 2 * raw.cosh().log())[mask].sum())
            else:
                actions.append((outputs + noise[agent]).masked_fill(~mask, -math.inf).argmax())
                chances.append(outputs.masked_fill(~mask, -math.inf).softmax(0))
                entropies.append(Categorical(logits=outputs[mask]).entropy())
        lower = [q_values(critics, joint, agent, actions).amin(0) for agent in AGENTS]
        q = [lower[i][0] if continuous else chances[i] @ lower[i] for i in AGENTS]
        return torch.stack(q) + alpha * torch.stack(entropies), torch.stack(entropies)

    critic_loss, actor_loss, q_mean, priorities, excess = 0, 0, 0, [], []
    for row, (step, weight) in enumerate(zip(update.steps, update.weights, strict=True)):
        ahead = soft_values(before.target_critics, step.next, noises[0]["noise"][row])[0].detach()
        y = step.reward + GAMMA * ahead * (not step.terminated) * ~step.next["terminated"]
        values, entropies = soft_values(sac.critics, step.seen, noises[1]["noise"][row])
        priorities.append(0)
        for agent in step.seen["present"].nonzero()[:, 0].tolist():
            q = q_values(before.critics, step.seen, agent, step.action)
            errors = q[:, 0 if continuous else step.action[agent]] - y[agent]
            critic_loss = critic_loss + weight * errors.square().mean() / (6 * 3)
            assert q.shape == (2, 1 if continuous else 3)
            q_mean += (errors + y[agent]).mean() / (6 * 3)
            actor_loss = actor_loss - values[agent] / (6 * 3)
            priorities[-1] += errors.abs().mean() / 3
            options = int(step.seen["action_masks"][agent].sum())
            excess.append(
                entropies[agent].item() - (-options if continuous else math.log(options) / 2)
            )
    found = [update.metrics[f"{name}_total_loss"] for name in ("critic", "actor", "alpha")]
    assert found == near([critic_loss, actor_loss, math.log(alpha) * sum(excess) / len(excess)])
    assert update.priorities == near(priorities)
    assert update.metrics["q_mean"] == near(q_mean)
    assert_gradient(sac.critics, before.critics, critic_loss)
    assert_gradient(loop.policy, before.policy, actor_loss)


@pytest.mark.parametrize("continuous", [False, True])
def test_masac_acts_uniformly_then_by_its_policy_and_in_rollout_by_its_mode(continuous):
    loop = team("MASAC", continuous, random_timesteps=5, **REPLAY)
    policy, joint = loop.policy, take(loop.sample(1).batch.observations, (0, [0] * 4000))
    joint["action_masks"][:] = True if continuous else torch.tensor([False, True, True])
    head = policy.requires_grad_(False).actors[0][1]
    head.weight.data.zero_()
    head.bias.data = torch.tensor([0.5, 0.5, -1, -1] if continuous else [9, 0, math.log(4)])
    mode, uniform = (policy.act(joint, explore)[0].float() for explore in (False, True))
    policy.timesteps.fill_(5)
    sampled = policy.act(joint, True)[0].float()
    sampled = sampled.atanh() if continuous else sampled
    expected = [0, 3**-0.5, 0.5, math.exp(-1)] if continuous else [1.5, 0.5, 1.8, 0.4]
    found = [uniform.mean(), uniform.std(), sampled.mean(), sampled.std()]
    assert found == pytest.approx(expected, abs=0.02)
    assert mode.unique().tolist() == near([math.tanh(0.5) if continuous else 2])


@pytest.mark.parametrize("continuous", [False, True])
def test_masac_draws_gumbel_or_normal_noise(continuous):
    sac = team("MASAC", continuous, **REPLAY).algorithm
    noise = sac.with_noise({"action_masks": torch.ones(20_000)})["noise"]
    expected = [0, 1] if continuous else [0.577, math.pi / math.sqrt(6)]
    assert [noise.mean(), noise.std()] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("run", ["MAPPO", "MASAC"])
def test_an_illegal_action_has_no_probability(run):
    loop = mappo(recurrent=False) if run == "MAPPO" else team(run, **REPLAY)
    joint = take(loop.sample(1).batch.observations, 0)
    logits = (
        loop.policy.act(joint, True)[1]["action_parameters"]
        if run == "MAPPO"
        else loop.policy(joint)
    )
    present = joint["present"].bool()
    assert torch.equal(logits.softmax(-1)[present] > 0, joint["action_masks"][present])
