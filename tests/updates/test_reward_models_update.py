"""The reward models of GAIL, GCL, TREX and DREX follow their papers' equations."""

import copy
import itertools

import pytest
import torch
from gymnasium import spaces
from tiny_tasks import (
    BOX,
    DISCRETE,
    ONE_PPO_STEP,
    Steps,
    assert_close,
    assert_gradient,
    assert_metrics,
    build,
    calls_of,
    learn,
    perturb,
    steps_of,
)
from torch.distributions import Normal

from procgen_kit.api import InputError

SIZE = 10


def imitator(run, space, data, folder, **config):
    """Return the algorithm, its reward model's gradient steps, and the batches that PPO gets."""
    config = ONE_PPO_STEP | {"reward_batch_size": SIZE, "reward_updates": 1} | config
    algorithm = build(run, space, input=data.write(folder), **config)
    model = algorithm.reward_model
    perturb(model.network)
    return algorithm, steps_of(model.optimizer, model.network), calls_of(algorithm, "learn")


def output(network, data, rows, encode=lambda actions: actions.clamp(-1, 1)):
    seen = data.observations[rows]
    features = network.encoder((seen, encode(data.actions[rows])) if encode else seen)
    return network.head(features)[:, 0]


def one_hot(actions):
    return torch.eye(3)[actions].flatten(1)


GAIL_REWARDS = {
    "positive": lambda d: -(1 - d).log(),
    "negative": lambda d: d.log(),
    "logit": lambda d: d.log() - (1 - d).log(),
}


@pytest.mark.parametrize(
    ("space", "form", "config", "encode"),
    [
        (BOX, "positive", {}, lambda actions: actions.clamp(-1, 1)),
        (BOX, "negative", {"clip_actions": False}, lambda actions: actions),
        (DISCRETE, "logit", {}, one_hot),
        (spaces.MultiDiscrete([3, 3]), "positive", {}, one_hot),
        (spaces.MultiBinary(2), "positive", {}, torch.Tensor.float),
        (spaces.Box(-torch.inf, torch.inf, (2,)), "positive", {}, lambda actions: actions),
    ],
    ids=["clipped", "unclipped", "discrete", "multi-discrete", "multi-binary", "unbounded"],
)
def test_gails_discriminator_descends_the_cross_entropy_and_then_pays_the_policy(
    space, form, config, encode, tmp_path
):
    """Ho and Ermon, equations 17 and 18. Their D is 1 - D here."""
    expert, play = Steps(space), Steps(space, 1)
    gail, steps, batches = imitator("GAIL", space, expert, tmp_path, reward_form=form, **config)
    metrics = learn(gail, play.played_by(gail.policy, envs=2))

    (step,) = steps
    of_expert, of_policy = (
        output(step.module, data, data.rows(step.data[key]["observations"]), encode).sigmoid()
        for data, key in ((expert, "expert"), (play, "policy"))
    )
    loss = -(of_expert.log().mean() + (1 - of_policy).log().mean()) / 2
    accuracy = ((of_expert > 0.5).sum() + (of_policy < 0.5).sum()) / (2 * SIZE)
    assert_gradient(step, loss)
    assert_metrics(metrics, reward_model_total_loss=loss, reward_model_accuracy=accuracy)
    d = output(gail.reward_model.network, play, slice(None), encode).sigmoid().detach()
    assert_close(batches[0].rewards.T.flatten(), GAIL_REWARDS[form](d))
    assert_metrics(metrics, learnt_reward_mean=GAIL_REWARDS[form](d).mean())


def test_a_reward_model_has_its_own_optimiser_settings_and_the_demonstrations_filter(tmp_path):
    expert, config = Steps(BOX), {"reward_lr": 0.03, "reward_weight_decay": 2}
    config |= {"observation_filter": "MeanStdFilter"}
    gail, steps, _ = imitator("GAIL", BOX, expert, tmp_path, **config)
    for _ in range(2):
        learn(gail, Steps(BOX, 1).played_by(gail.policy))
    before, after = (list(step.module.parameters()) for step in steps)
    pairs = zip(before, steps[0].gradients, strict=True)
    assert_close(after, [(1 - 0.03 * 2) * w - 0.03 * g / (g.abs() + 1e-8) for w, g in pairs])
    for step in steps:
        buffers = {name.split(".")[-1]: each for name, each in step.module.named_buffers()}
        assert_close(buffers["mean"].float(), expert.observations.mean(0))
        assert buffers["count"] == expert.count


def test_gcl_descends_the_importance_sampled_negative_log_likelihood(tmp_path):
    """The samples' density is the mixture of Finn, Christiano et al., 2016."""
    expert, play = Steps(BOX), Steps(BOX, 1)
    config = {"segment_length": 3, "cost_penalty": 0.05, "reward_entropy_coeff": 0.3}
    gcl, steps, batches = imitator("GCL", BOX, expert, tmp_path, **config)
    policy = copy.deepcopy(gcl.policy).requires_grad_(False)
    metrics = learn(gcl, play.played_by(gcl.policy, envs=2))

    def log_probs(data, rows):
        mean, log_std = policy(data.observations[rows])[0].chunk(2, 1)
        return Normal(mean, log_std.exp()).log_prob(data.actions[rows]).sum(1)

    (step,) = steps
    firsts = step.data["observations"][:, 0]
    segments = [(expert, expert.segment(row, 3)) for row in expert.rows(firsts[:SIZE])]
    # Each env played 6 of the steps, so a segment stops there too.
    rows = play.rows(firsts[SIZE:])
    segments += [(play, play.segment(row, min(3, 6 - row % 6))) for row in rows]
    assert {len(rows) for _, rows in segments[SIZE:]} == {1, 2, 3}
    step_costs = [output(step.module, *segment) for segment in segments]
    costs = torch.stack([each.sum() for each in step_costs]).double()
    q, z = torch.stack([log_probs(*segment).sum() for segment in segments]).double().exp(), 1
    for _ in range(150):  # The samples' density depends on the partition function they estimate.
        density = (q + (-costs.detach()).exp() / z) / 2
        z = ((-costs.detach()).exp() / density).mean()
    weights = (-costs).exp() / density
    penalty = (torch.cat(step_costs) ** 2).sum() / (2 * SIZE)
    assert_gradient(step, costs[:SIZE].mean() + weights.mean().log() + 0.05 * penalty)
    assert_metrics(metrics, effective_samples=weights.sum() ** 2 / (weights**2).sum())
    cost = output(gcl.reward_model.network, play, slice(None)).detach()
    assert_close(batches[0].rewards.T.flatten(), -cost - 0.3 * log_probs(play, slice(None)))


def assert_bradley_terry(step, data, rank_of, length, penalty):
    """Brown et al., equation 3, on pairs of segments that are cut to the same length."""
    firsts = (data.rows(step.data[key]["observations"][:, 0]) for key in ("first", "second"))
    losses, squares, orders = 0, 0, []
    for pair in zip(*firsts, strict=True):
        segments = [data.segment(row, length) for row in sorted(pair, key=rank_of)]
        shared = min(map(len, segments))
        worse, better = (output(step.module, data, rows[:shared], None) for rows in segments)
        squares += (worse**2).sum() + (better**2).sum()
        orders.append(int(torch.sign(rank_of(pair[0]) - rank_of(pair[1]))))
        if orders[-1]:
            losses -= (better.sum().exp() / (worse.sum().exp() + better.sum().exp())).log()
    assert (len(orders), set(orders)) == (SIZE, {-1, 0, 1})
    loss = losses / SIZE + penalty * squares / (SIZE * length)
    assert_gradient(step, loss)
    return loss


def test_trex_ranks_segments_by_their_episodes_returns_once_and_then_pays_the_policy(tmp_path):
    data, play = Steps(BOX), Steps(BOX, 1)
    config = {"segment_length": 3, "reward_penalty": 0.2, "held_out": 0}
    trex, steps, batches = imitator("TREX", BOX, data, tmp_path, **config)
    for _ in range(2):
        metrics = learn(trex, play.played_by(trex.policy, envs=2))

    (step,) = steps
    loss = assert_bradley_terry(
        step, data, lambda row: data.rewards[data.episode_of(row)].sum(), 3, 0.2
    )
    assert_metrics(metrics, reward_model_total_loss=loss, unequal_minibatches=1)
    rewards = output(trex.reward_model.network, play, slice(None), None).detach()
    assert_close(batches[1].rewards.T.flatten(), rewards)


def test_trex_measures_its_ranking_on_the_episodes_that_it_never_drew(tmp_path):
    data = Steps(BOX, lengths=(2, 1, 2, 3, 2, 1, 2, 2))
    config = {"held_out": 0.625, "reward_updates": 3, "reward_batch_size": 20, "reward_lr": 0.2}
    trex, steps, _ = imitator("TREX", BOX, data, tmp_path, segment_length=2, **config)
    metrics = learn(trex, Steps(BOX, 1).played_by(trex.policy))

    drawn = data.rows(torch.cat([step.data["first"]["observations"][:, 0] for step in steps]))
    held_out = [rows for rows in data.episodes if not torch.isin(rows, drawn).any()]
    held_out.sort(key=lambda rows: data.rewards[rows].sum())
    sums = [output(trex.reward_model.network, data, rows, None).sum() for rows in held_out]
    right = [bool(worse < better) for worse, better in itertools.combinations(sums, 2)]
    assert (len(steps), len(right)) == (3, 10)
    assert 0 < sum(right) < 10
    assert_metrics(metrics, ranking_accuracy=sum(right) / 10)


def test_trex_counts_no_minibatch_of_ties_as_ranked(tmp_path):
    config = {"held_out": 0, "input_memory_gb": 1e-9}  # It holds one episode at a time.
    trex = imitator("TREX", BOX, Steps(BOX), tmp_path, **config)[0]
    with pytest.raises(InputError, match="nothing was ranked"):
        learn(trex, Steps(BOX, 1).played_by(trex.policy))


DREX = {"num_envs_per_env_runner": 3, "noise_levels": [0, 0.4, 1], "clone_updates": 1}


def test_drex_clones_ranks_the_clones_play_by_its_noise_and_starts_afresh(tmp_path):
    expert, noisy = Steps(BOX), Steps(BOX, 1, (4, 4, 4))
    config = DREX | {"ranking_timesteps": 12, "segment_length": 3, "reward_penalty": 0.2}
    drex, steps, batches = imitator("DREX", BOX, expert, tmp_path, clone_lr=0.03, **config)
    clone_steps, ppo_steps = (
        steps_of(optimizer, drex.policy) for optimizer in (drex.clone_optimizer, drex.optimizer)
    )
    untrained = copy.deepcopy(drex.untrained.module.state_dict())

    metrics = learn(drex, noisy.played_by(drex.policy, envs=3))
    (step,) = clone_steps
    rows = expert.rows(step.data["observations"])
    mean, log_std = step.module(expert.observations[rows])[0].chunk(2, 1)
    loss = -Normal(mean, log_std.exp()).log_prob(expert.actions[rows]).sum(1).mean()
    assert_gradient(step, loss)
    assert_metrics(metrics, clone_loss=loss, learnt_reward_mean=0)
    assert_close((drex.policy.log_std - step.module.log_std).abs(), torch.full((2,), 0.03))
    assert drex.policy.is_disturbed

    noise = torch.tensor([0.4, 0, 1]).repeat_interleave(4)
    learn(drex, noisy.batch(3, noise=noise))
    (step,) = steps
    assert_bradley_terry(step, noisy, lambda row: -noise[row], 3, 0.2)
    assert_close(drex.policy.state_dict(), untrained)
    assert (len(ppo_steps), len(drex.replay), bool(drex.policy.is_disturbed)) == (0, 0, False)

    learn(drex, noisy.played_by(drex.policy, envs=3))
    rewards = output(drex.reward_model.network, noisy, slice(None), None).detach()
    assert_close(batches[2].rewards.T.flatten(), rewards)
    assert (len(clone_steps), len(steps), len(ppo_steps)) == (1, 1, 1)


def test_drex_fits_its_filters_to_the_demonstrations_until_the_ranking_is_learnt(tmp_path):
    expert, play = Steps(BOX, lengths=(2, 3)), Steps(BOX, 1)
    config = DREX | {"ranking_timesteps": 13, "observation_filter": "MeanStdFilter"}
    config |= {"clone_updates": 2}
    drex, steps, _ = imitator("DREX", BOX, expert, tmp_path, segment_length=2, **config)
    clone_steps, counts = steps_of(drex.clone_optimizer, drex.policy), []
    for _ in range(3):
        learn(drex, play.played_by(drex.policy, envs=3))
        for network in drex.policy, drex.reward_model.network:
            counts.append(next(int(n) for name, n in network.named_buffers() if "count" in name))
    assert (counts, len(clone_steps), len(steps)) == ([5, 5, 5, 5, 12, 5], 2, 1)


def test_drex_keeps_all_of_the_clones_play_until_it_is_ranked(tmp_path):
    play, config = Steps(BOX, 1), DREX | {"ranking_timesteps": 97, "segment_length": 2}
    drex = imitator("DREX", BOX, Steps(BOX), tmp_path, **config)[0]
    buffers = calls_of(drex.reward_model, "fit")
    learn(drex, play.played_by(drex.policy))
    for _ in range(9):
        learn(drex, play.batch(noise=torch.arange(12.0)))
    assert [len(each) for each in buffers] == [9 * 12]


@pytest.mark.parametrize("space", [BOX, DISCRETE], ids=["box", "discrete"])
@torch.no_grad()
def test_drexs_noise_is_a_uniformly_random_action_with_each_envs_chance(space, tmp_path):
    policy = imitator("DREX", space, Steps(space), tmp_path, **DREX)[0].policy
    seen = torch.ones(3000, 3)
    greedy = policy.act(seen, False)[0]
    policy.is_disturbed.fill_(True)
    actions, extras = policy.act(seen, False)
    assert_close(extras["noise"], torch.tensor([0, 0.4, 1]).repeat(1000))
    changed = (actions != greedy).view(1000, 3, -1)[..., 0].float().mean(0)
    share = 1 if space is BOX else 2 / 3
    assert changed.tolist() == pytest.approx([0, 0.4 * share, share], abs=0.05)
    random = actions[2::3].float()
    moments = (0, 1 / 3) if space is BOX else (1, 2 / 3)
    assert (random.mean(), random.var()) == pytest.approx(moments, abs=0.06)
    policy.prepare_rollout()
    assert policy.act(seen, False)[0].equal(greedy)
