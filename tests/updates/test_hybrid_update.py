"""The updates of HPPO, PDQN, MPDQN, PADDPG and HyAR equal their papers' equations."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tiny_tasks import (
    DISCRETE,
    ONE_PPO_STEP,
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
)
from torch.distributions import Categorical, Normal, kl_divergence

from procgen_kit.api import InputError

BOXES = spaces.Tuple(spaces.Box(-1, 1, (size,), np.float32) for size in (1, 0, 3))
HYBRID = spaces.Tuple([DISCRETE, BOXES])
OWNED = torch.tensor([[1.0, 0, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]])
SIZE, GAMMA = 16, 0.9
REPLAY = {
    "train_batch_size": SIZE,
    "gamma": GAMMA,
    "num_steps_sampled_before_learning_starts": 0,
    "replay_buffer_config": {"capacity": 64},
}


def flat(actions):
    return actions[0], torch.cat(actions[1], -1)


@pytest.mark.parametrize("boxes", [BOXES[:2], [*BOXES[:2], spaces.Box(0, np.inf, (1,))]])
def test_each_choice_needs_one_bounded_box(boxes):
    with pytest.raises(InputError, match="needs hybrid actions"):
        build("HPPO", spaces.Tuple([DISCRETE, spaces.Tuple(boxes)]))


def hppo_distributions(outputs):
    return Categorical(logits=outputs[:, :3]), Normal(outputs[:, 3:7], outputs[:, 7:].exp())


def test_hppo_sums_a_clipped_surrogate_for_the_choice_and_one_for_its_parameters():
    config = {"clip_param": 0.2, "entropy_coeff": 0.3, "kl_coeff": 0.4, "vf_loss_coeff": 0}
    hppo, data = build("HPPO", HYBRID, **ONE_PPO_STEP, **config), Steps(DISCRETE)
    batch, old_policy = data.played_by(hppo.policy), copy.deepcopy(hppo.policy)
    perturb(hppo.policy, 0.3)
    steps = steps_of(hppo.optimizer, hppo.policy)
    metrics = learn(hppo, batch)

    (step,) = steps
    rows, advantages = data.rows(step.data["observations"]), step.data["advantages"]
    choices, parameters = (part[rows] for part in flat(data.actions))
    old = hppo_distributions(old_policy(data.observations[rows])[0].detach())
    new = hppo_distributions(step.module(data.observations[rows])[0])
    log_ratios = (
        new[0].log_prob(choices) - old[0].log_prob(choices),
        ((new[1].log_prob(parameters) - old[1].log_prob(parameters)) * OWNED[choices]).sum(1),
    )
    surrogate = 0
    for ratio in map(torch.exp, log_ratios):
        plain, clipped = ratio * advantages, ratio.clamp(0.8, 1.2) * advantages
        assert (clipped < plain).any()
        surrogate += torch.minimum(plain, clipped).mean()
    entropy = (new[0].entropy() + new[1].entropy().sum(1)).mean()
    kl = (kl_divergence(old[0], new[0]) + kl_divergence(old[1], new[1]).sum(1)).mean()
    assert_gradient(step, -surrogate - 0.3 * entropy + 0.4 * kl)
    assert_metrics(metrics, policy_loss=-surrogate, entropy=entropy, kl=kl)


def test_hppo_acts_by_its_tempered_distribution():
    policy, seen = build("HPPO", HYBRID, temperature=0.25).policy, torch.ones(2000, 3)
    with torch.no_grad():
        choice, normal = hppo_distributions(policy(seen[:1])[0])
        (choices, parameters), extras = policy.act(seen, True)
        best = flat(policy.act(seen[:1], False)[0])
    tempered = Categorical(logits=4 * choice.logits), Normal(normal.mean, normal.stddev / 2)
    parameters = torch.cat(parameters, 1)
    own = (tempered[1].log_prob(parameters) * OWNED[choices]).sum(1)
    assert_close(extras["log_probs"], torch.stack([tempered[0].log_prob(choices), own], 1))
    shares = choices.bincount(minlength=3) / 2000
    assert shares.tolist() == pytest.approx(tempered[0].probs[0].tolist(), abs=0.04)
    assert parameters.std(0).tolist() == pytest.approx(tempered[1].stddev[0].tolist(), rel=0.1)
    assert_close(best, (choice.mode, normal.mean))


def one_update(algorithm, data, batch):
    """Return the rows of `data` that were replayed, the critics' step and the actor's."""
    minibatches = calls_of(algorithm, "update")
    critic_steps = steps_of(algorithm.critic_optimizer, algorithm.critics)
    actor_steps = steps_of(algorithm.actor_optimizer, algorithm.actor())
    metrics = learn(algorithm, batch)
    (minibatch,), (critic_step,), (actor_step,) = minibatches, critic_steps, actor_steps
    rows = data.rows(minibatch["observations"])
    assert data.terminated[rows].any()
    return rows, critic_step, actor_step, metrics


def assert_td_gradient(step, q, data, rows, next_values):
    targets = data.rewards[rows] + GAMMA * ~data.terminated[rows] * next_values.detach()
    assert_gradient(step, ((q - targets) ** 2).mean())


def q_of_each_choice(critics, seen, parameters, is_multi_pass):
    """Return `[critic, batch, choice]`. Bester et al. zero the other choices' parameters."""
    passes = [parameters * OWNED[k] if is_multi_pass else parameters for k in range(3)]
    q = [[net((seen, x))[:, k] for k, x in enumerate(passes)] for net in critics.networks]
    return torch.stack([torch.stack(each, 1) for each in q])


@pytest.mark.parametrize("twin_q", [False, True])
@pytest.mark.parametrize("run", ["PDQN", "MPDQN"])
def test_pdqn_backs_up_the_best_choice_and_climbs_the_sum_of_all_qs(run, twin_q):
    pdqn, data = build(run, HYBRID, twin_q=twin_q, **REPLAY), Steps(DISCRETE)
    actor, critics = copy.deepcopy((pdqn.target_actor.module, pdqn.target_critics.module))
    rows, critic_step, actor_step, _ = one_update(pdqn, data, data.played_by(pdqn.policy))

    def q_of(critics, seen, parameters):
        return q_of_each_choice(critics, seen, parameters, run == "MPDQN")

    choices, parameters = (part[rows] for part in flat(data.actions))
    seen, following = data.observations[rows], data.next_observations[rows]
    values = q_of(critics, following, actor.network(following).tanh()).amin(0).amax(1)
    q = q_of(critic_step.module, seen, parameters)[:, range(SIZE), choices]
    assert len(q) == 1 + twin_q
    assert_td_gradient(critic_step, q, data, rows, values)
    q = q_of(pdqn.critics, seen, actor_step.module(seen).tanh())[0]
    assert_gradient(actor_step, -q.sum(1).mean())


def test_paddpg_feeds_the_critic_all_its_outputs_and_inverts_their_gradients():
    paddpg, data = build("PADDPG", HYBRID, twin_q=True, **REPLAY), Steps(DISCRETE)
    actor, critics = copy.deepcopy((paddpg.target_actor.module, paddpg.target_critics.module))
    rows, critic_step, actor_step, _ = one_update(paddpg, data, data.played_by(paddpg.policy))

    choices, parameters = flat(data.actions)
    assert choices.equal(data.extras["scores"].argmax(1))
    seen, following = data.observations[rows], data.next_observations[rows]
    assert actor.network(following).min() < -1 < 1 < actor.network(following).max()
    values = critics(following, actor.network(following).clamp(-1, 1))[..., 0].amin(0)
    q = critic_step.module(seen, torch.cat([data.extras["scores"], parameters], 1)[rows])[..., 0]
    assert_td_gradient(critic_step, q, data, rows, values)

    outputs = actor_step.module.network(seen)
    p = outputs.detach().requires_grad_()
    (slopes,) = torch.autograd.grad(paddpg.critics(seen, p)[0].sum(), p)
    factors = torch.where(slopes > 0, (1 - p) / 2, (p + 1) / 2).detach()
    assert (factors < 0).any()
    assert_gradient(actor_step, -(slopes * factors * outputs).sum(1).mean())


def test_paddpgs_gumbel_form_has_a_straight_through_gradient(monkeypatch):
    """The estimator is that of Jang et al., 2017."""
    config = REPLAY | {"gumbel_temperature": 0.6, "twin_q": True}
    paddpg, data = build("PADDPG", HYBRID, **config), Steps(DISCRETE)
    actor, critics = copy.deepcopy((paddpg.target_actor.module, paddpg.target_critics.module))
    noise = torch.empty(SIZE, 3).exponential_()
    monkeypatch.setattr(torch.Tensor, "exponential_", lambda self: noise[: len(self)])
    rows, critic_step, actor_step, _ = one_update(paddpg, data, data.played_by(paddpg.policy))

    def action(choices, parameters, gradient_carrier=0):
        return torch.cat([torch.eye(3)[choices] + gradient_carrier, parameters * OWNED[choices]], 1)

    seen, following = data.observations[rows], data.next_observations[rows]
    outputs = actor.network(following)
    values = critics(following, action(outputs[:, :3].argmax(1), outputs[:, 3:].tanh()))[..., 0]
    values = values.amin(0)
    q = critic_step.module(seen, action(*flat(data.actions))[rows])[..., 0]
    assert_td_gradient(critic_step, q, data, rows, values)

    logits, raw = actor_step.module.network(seen).split([3, 4], 1)
    soft = ((logits - noise.log()) / 0.6).softmax(1)
    q = paddpg.critics(seen, action(soft.argmax(1), raw.tanh(), soft - soft.detach()))[0]
    assert_gradient(actor_step, 1e-3 * (logits**2).mean() - q.mean())


HYAR = REPLAY | {"embedding_size": 2, "latent_size": 3, "policy_delay": 1, "dynamics_coeff": 0.6}


def encode(vae, seen, choices, parameters):
    inputs = torch.cat([seen, vae.table.tanh()[choices], parameters * OWNED[choices]], 1)
    mean, log_std = vae.encoder(inputs).split(3, 1)
    return Normal(mean, log_std.clamp(-6, 2).exp())


def decode(vae, seen, choices, latents):
    outputs = vae.decoder(torch.cat([seen, vae.table.tanh()[choices], latents], 1))
    return outputs[:, :4].tanh(), outputs[:, 4:]


def decode_action(vae, seen, actions):
    choices = torch.cdist(actions[:, :2], vae.table.tanh()).argmin(1)
    return choices, decode(vae, seen, choices, vae.bounds[0] + vae.bounds[1] * actions[:, 2:])[0]


@pytest.mark.parametrize("log_std_shift", [0, 7])
def test_hyars_representation_descends_the_vae_and_dynamics_losses(log_std_shift, monkeypatch):
    """The bounds of the latent space constraint then move towards the central 96% of latents."""
    hyar, data = build("HyAR", HYBRID, pretraining_updates=0, **HYAR), Steps(DISCRETE)
    trained = hyar.policy.representation
    trained.encoder[-1].bias.data[3:5] += log_std_shift * torch.tensor([1, -1])
    batch, steps = data.played_by(hyar.policy), steps_of(hyar.vae_optimizer, trained)
    fix_noise(monkeypatch)
    rows, _, _, metrics = one_update(hyar, data, batch)

    (step,) = steps
    seen, (choices, parameters) = data.observations[rows], (p[rows] for p in flat(data.actions))
    posterior, noise = encode(step.module, seen, choices, parameters), torch.randn(SIZE, 3)
    decoded, residual = decode(step.module, seen, choices, posterior.mean + posterior.scale * noise)
    reconstruction = ((decoded - parameters) ** 2 * OWNED[choices]).sum(1).mean()
    errors = ((residual - (data.next_observations[rows] - seen)) ** 2).sum(1)
    dynamics = errors[~data.terminated[rows]].sum() / SIZE
    kl = kl_divergence(posterior, Normal(0, 1)).sum(1).mean()
    loss = reconstruction + 0.005 * kl + 0.6 * dynamics
    assert_gradient(step, loss)
    assert_metrics(metrics, reconstruction_loss=reconstruction, dynamics_loss=dynamics)
    assert_metrics(metrics, vae_total_loss=loss)

    posterior = encode(trained, seen, choices, parameters)
    low, high = np.percentile((posterior.mean + posterior.scale * noise).detach(), [2, 98], 0)
    centre, reach = 0.02 * (high + low) / 2, 0.98 + 0.02 * (high - low + 1e-3) / 2
    np.testing.assert_allclose(trained.bounds, [centre, reach], atol=2e-6, rtol=1e-6)


def test_hyar_runs_td3_on_latent_actions_and_relabels_the_stale_ones(monkeypatch):
    config = {"pretraining_updates": 0, "representation_lr": 0, "target_noise": 0}
    hyar, data = build("HyAR", HYBRID, **HYAR | config), Steps(DISCRETE)
    vae, stored = hyar.policy.representation, 2 * torch.rand(12, 5) - 1
    vae.bounds.copy_(torch.tensor([[0.3, -0.5, 0.1], [0.2, 0.3, 1.5]]))
    hyar.updates = 1  # The bounds stay put between the representation's steps.
    with torch.no_grad():
        meant, decoded = decode_action(vae, data.observations, stored)
    # In turn: still right, within the tolerance, off in one parameter, and another choice.
    cases = torch.arange(12) % 4
    choices = (meant + (cases == 3)) % 3
    errors = torch.tensor([0, -0.08, -0.12, 0])[cases, None] * torch.tensor([1, 1, 0.9, 0])
    parameters = decoded - errors * torch.tensor([1, -1, 1])[torch.arange(12) % 3, None]
    parameters += 0.5 * (1 - OWNED[choices])
    data.actions = choices, parameters.split([1, 0, 3], 1)
    actor, critics = copy.deepcopy((hyar.target_actor.module, hyar.target_critics.module))
    fix_noise(monkeypatch)
    rows, critic_step, actor_step, _ = one_update(hyar, data, data.batch(latents=stored))

    seen, following, actions = data.observations[rows], data.next_observations[rows], stored[rows]
    moved, stale = cases[rows] == 3, ((cases == 3) | (cases == 2) & (choices != 1))[rows]
    assert 0 < moved.sum() < stale.sum() < SIZE
    with torch.no_grad():
        embeddings = vae.table.tanh()[choices[rows]] + 0.1 * torch.randn(SIZE, 2)
        means = encode(vae, seen, choices[rows], parameters[rows]).mean
    actions[moved, :2] = embeddings[moved]
    actions[stale, 2:] = ((means - vae.bounds[0]) / vae.bounds[1])[stale]
    assert actions.min() < -1 < 1 < actions.max()
    q = critic_step.module(seen, actions.clamp(-1, 1))[..., 0]
    values = critics(following, actor.network(following).tanh())[..., 0].amin(0)
    assert_td_gradient(critic_step, q, data, rows, values)
    raw = actor_step.module(seen)
    assert_gradient(actor_step, 0.01 * (raw**2).mean() - hyar.critics(seen, raw.tanh())[0].mean())


def test_hyar_pretrains_its_representation_once_and_then_trains_it_at_intervals():
    config = {"pretraining_updates": 2, "representation_interval": 3, "policy_delay": 9}
    hyar, data = build("HyAR", HYBRID, **HYAR | config), Steps(DISCRETE)
    batch, minibatches, counts = data.played_by(hyar.policy), calls_of(hyar, "represent"), []
    for _ in range(4):
        learn(hyar, batch)
        counts.append(len(minibatches))
    assert counts == [3, 3, 3, 4]
    rows = data.rows(minibatches[0]["observations"])
    goes_on = ~data.terminated[rows]
    assert len(rows) == SIZE > len(set(rows.tolist())) > 5
    assert minibatches[0]["next_observations"][goes_on].equal(data.next_observations[rows][goes_on])


def greedy_action(run, policy, seen):
    outputs = policy.network(seen)
    if run == "HyAR":
        return decode_action(policy.representation, seen, outputs.tanh())
    if run == "PDQN":
        q = q_of_each_choice(policy.critics, seen, outputs.tanh(), False)
        return q[0].argmax(1), outputs.tanh()
    squash = torch.tanh if run == "Gumbel" else torch.nn.functional.hardtanh
    return outputs[:, :3].argmax(1), squash(outputs[:, 3:])


@pytest.mark.parametrize("run", ["PDQN", "PADDPG", "Gumbel", "HyAR"])
@torch.no_grad()
def test_acting_is_epsilon_greedy_after_a_random_start(run):
    config = {"epsilon": 0.3, "exploration_noise": 0.01, "random_timesteps": 5, "twin_q": True}
    config |= {"Gumbel": {"gumbel_temperature": 1}, "HyAR": {"embedding_size": 2}}.get(run, {})
    policy = build(run.replace("Gumbel", "PADDPG"), HYBRID, **REPLAY | config).policy
    seen = torch.randn(1500, 3)
    best, greedy = greedy_action(run, policy, seen)
    assert len(best.unique()) > 1
    assert_close(flat(policy.act(seen, False)[0]), (best, greedy))

    choices, parameters = flat(policy.act(seen, True)[0])
    assert (choices.bincount() / 1500).tolist() == pytest.approx([1 / 3] * 3, abs=0.05)
    assert (parameters.mean(), parameters.var()) == pytest.approx((0, 1 / 3), abs=0.03)

    policy.timesteps.fill_(5)
    choices, parameters = flat(policy.act(seen, True)[0])
    distances = (parameters - greedy).abs().amax(1)
    random_share = 0.3 if run in ("PADDPG", "HyAR") else 0
    assert (choices != best).float().mean() == pytest.approx(0.3 * 2 / 3, abs=0.05)
    assert (distances > 0.1).float().mean() == pytest.approx(random_share, abs=0.05)
    assert distances.median() > 1e-4
