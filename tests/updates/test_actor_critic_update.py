"""Updates of DDPG, TD3, D4PG and SAC, beside their papers' equations."""

import copy
import functools
import math

import pytest
import torch
from gymnasium import spaces
from helpers import make_trial
from scripted import BOX, OBSERVED, STEPS, Script, make_off_policy
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution

from procgen_kit.loading.stored import stored_trial

SCRIPT, GAMMA, TAU, ALPHA = Script(), 0.9, 0.2, 0.4
STATES, NEXT_STATES = SCRIPT.observations[:-1], SCRIPT.next_observations
ACTIONS = torch.linspace(-9, 9, 2 * STEPS).sin().view(STEPS, 2)
WEIGHTS = torch.linspace(0.2, 1, STEPS)
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


class Update:
    """Runs one update with importance weights, and keeps the networks as they were before it."""

    def __init__(self, algorithm, actions=ACTIONS):
        self.algorithm = algorithm
        self.actor = copy.deepcopy(algorithm.policy.network)
        self.critics = copy.deepcopy(algorithm.critics.networks)
        self.target_critics = copy.deepcopy(algorithm.target_critics.module.networks)
        if hasattr(algorithm, "target_actor"):
            self.target_actor = copy.deepcopy(algorithm.target_actor.module.network)
        algorithm.replay.weights = lambda slots, timesteps: WEIGHTS.numpy()
        algorithm.replay.set_priorities = lambda slots, errors: vars(self).update(priorities=errors)
        torch.manual_seed(5)
        algorithm._update(SCRIPT.batch(actions), 0)
        self.metrics = algorithm.summarize()
        torch.manual_seed(5)  # The test draws the same noise.

    def check_loss(self, name, loss, before, after):
        assert self.metrics[f"{name}_total_loss"] == pytest.approx(loss.item(), rel=1e-4)
        gradients = torch.autograd.grad(loss, list(before.parameters()))
        assert_close([each.grad for each in after.parameters()], list(gradients))

    def check_critics(self, q, next_values):
        """Each critic regresses on r + γ (1 - d) V(s'), where a time-out is no end."""
        targets = (SCRIPT.rewards + GAMMA * ~SCRIPT.terminated * next_values).detach()
        loss = sum((WEIGHTS * (each - targets) ** 2).mean() for each in q) / len(q)
        self.check_loss("critic", loss, self.critics, self.algorithm.critics)
        errors = sum((each - targets).abs() for each in q) / len(q)
        assert_close(torch.tensor(self.priorities), errors.detach())
        assert self.metrics["q_mean"] == pytest.approx(torch.cat(q).mean().item(), rel=1e-4)

    def check_actor(self, objectives):
        self.check_loss("actor", -objectives.mean(), self.actor, self.algorithm.policy)

    def check_target(self, name, source, tau):
        before, after = getattr(self, name), getattr(self.algorithm, name)
        assert_close(flat(after), tau * flat(source) + (1 - tau) * flat(before))


def make(run, *space, **config):
    options = {
        "gamma": GAMMA,
        "tau": TAU,
        "lr": 0.05,
        "replay_buffer_config": {"type": "prioritized"},
    }
    return make_off_policy(run, *space, **options | config)


def flat(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def q_values(networks, states, actions):
    return [network((states, actions))[:, 0] for network in networks]


def lowest(values):
    return functools.reduce(torch.minimum, values)


@pytest.mark.parametrize("twin_q", [False, True])
def test_ddpg(twin_q):
    algorithm = make("DDPG", twin_q=twin_q)
    update = Update(algorithm)
    assert len(update.critics) == (2 if twin_q else 1)
    next_q = q_values(update.target_critics, NEXT_STATES, update.target_actor(NEXT_STATES).tanh())
    update.check_critics(q_values(update.critics, STATES, ACTIONS), lowest(next_q))
    update.check_actor(q_values(algorithm.critics.networks, STATES, update.actor(STATES).tanh())[0])
    update.check_target("target_critics", algorithm.critics, TAU)
    update.check_target("target_actor", algorithm.policy, TAU)


def test_td3_smooths_the_target_and_delays_the_actor_and_the_target_networks():
    algorithm = make("TD3", policy_delay=3, target_noise=0.7, target_noise_clip=0.6)
    for number in range(1, 5):
        update = Update(algorithm)
        noise = (0.7 * torch.randn(STEPS, 2)).clip(-0.6, 0.6)
        unclipped = update.target_actor(NEXT_STATES).tanh() + noise
        assert unclipped.min() < -1 and unclipped.max() > 1  # noqa: PT018
        first, second = q_values(update.target_critics, NEXT_STATES, unclipped.clip(-1, 1))
        update.check_critics(q_values(update.critics, STATES, ACTIONS), first.minimum(second))
        if number == 3:
            actions = update.actor(STATES).tanh()
            update.check_actor(q_values(algorithm.critics.networks, STATES, actions)[0])
        else:
            assert flat(algorithm.policy).equal(flat(update.actor))
        update.check_target("target_critics", algorithm.critics, TAU if number == 3 else 0)
        update.check_target("target_actor", algorithm.policy, TAU if number == 3 else 0)


def test_td3_with_a_target_interval_follows_that_and_not_the_delay():
    algorithm = make("TD3", target_network_update_freq=STEPS)
    Update(algorithm).check_target("target_critics", algorithm.critics, TAU)


def n_step_return(start, steps):
    """The discounted rewards, the discount of the value that follows, and its state."""
    total = 0
    for ahead, at in enumerate(range(start, start + steps)):
        total += GAMMA**ahead * SCRIPT.rewards[at]
        if SCRIPT.terminated[at] or SCRIPT.truncated[at]:
            break
    return total, GAMMA ** (ahead + 1) * ~SCRIPT.terminated[at], NEXT_STATES[at]


def test_d4pg():
    algorithm = make("D4PG", num_atoms=5, v_min=-3, v_max=5, n_step=3)
    update, atoms = Update(algorithm), torch.tensor([-3.0, -1, 1, 3, 5])
    rewards, discounts, states = map(
        torch.stack, zip(*(n_step_return(at, 3) for at in range(STEPS)), strict=True)
    )
    masses = update.target_critics[0]((states, update.target_actor(states).tanh())).softmax(1)
    moved = (rewards[:, None] + discounts[:, None] * atoms).clip(-3, 5)
    hats = (1 - (moved[:, :, None] - atoms).abs() / 2).relu()  # The paper's projection Φ.
    targets = torch.einsum("bi,bij->bj", masses, hats)

    logits = update.critics[0]((STATES, ACTIONS))
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    update.check_loss("critic", (WEIGHTS * losses).mean(), update.critics, algorithm.critics)
    assert_close(torch.tensor(update.priorities), losses.detach())
    assert_close(update.metrics["q_mean"], (logits.softmax(1) * atoms).sum(1).mean().item())
    logits = algorithm.critics.networks[0]((STATES, update.actor(STATES).tanh()))
    update.check_actor((logits.softmax(1) * atoms).sum(1))


@pytest.mark.parametrize("replay", [{}, {"capacity": 999}])
def test_d4pgs_importance_weights_are_inverse_to_the_sampling_probabilities(replay):
    algorithm = make("D4PG", replay_buffer_config=replay)
    del algorithm.replay.draw
    slots = algorithm.store(SCRIPT.batch(ACTIONS))[:, 0]
    algorithm.replay.set_priorities(slots, slots + 1.0)
    drawn = algorithm.replay.draw(50)
    products = algorithm.replay.weights(drawn, 0) * (drawn + 1.0) ** 0.6
    assert len(set(drawn)) > 1
    assert products == pytest.approx(products[0], rel=1e-4)


@pytest.mark.parametrize("kind", ["uniform", "prioritized"])
def test_a_stored_d4pg_run_keeps_its_beta(kind):
    stored = make_trial("Pendulum-v1", "D4PG", replay_buffer_config={"type": kind}).to_dict()
    stored["config"]["replay_buffer_config"]["beta"] = 0.4
    assert stored_trial("old", stored).config.replay_buffer_config.beta == 0.4


def sample_squashed(actor, states):
    """A reparameterised action of the tanh-Gaussian policy, and its log-probability."""
    mean, log_std = actor(states).double().chunk(2, 1)
    normal, tanh = Normal(mean, log_std.clip(-20, 2).exp()), TanhTransform(cache_size=1)
    actions = tanh(mean + normal.stddev * torch.randn(STEPS, 2))
    log_probs = TransformedDistribution(normal, tanh).log_prob(actions).sum(1)
    return actions.float(), log_probs.float()


def check_temperature(update, entropies, target):
    """J(α) = α (H - target), descended in log α as the authors' code does."""
    alpha, excess = update.algorithm.alpha, entropies.mean().item() - target
    assert_close(alpha.log_alpha.grad.item(), excess)
    assert_close(alpha.log_alpha.item(), math.log(ALPHA) - math.copysign(0.01, excess))
    assert_close((update.metrics["alpha"], update.metrics["entropy"]), (ALPHA, excess + target))


@pytest.mark.parametrize(
    ("config", "target", "log_std"),
    [({}, -2, [0.0, 0]), ({"twin_q": False, "target_entropy": 1.5}, 1.5, [2.0, -20])],
)
def test_sac(config, target, log_std):
    algorithm = make("SAC", initial_alpha=ALPHA, alpha_lr=0.01, **config)
    algorithm.policy.network[1].bias.data[2:] = torch.tensor(log_std)
    update = Update(algorithm)
    assert len(update.critics) == (1 if config else 2)
    actions, log_probs = sample_squashed(update.actor, NEXT_STATES)
    next_values = lowest(q_values(update.target_critics, NEXT_STATES, actions)) - ALPHA * log_probs
    update.check_critics(q_values(update.critics, STATES, ACTIONS), next_values)
    actions, log_probs = sample_squashed(update.actor, STATES)
    q = lowest(q_values(algorithm.critics.networks, STATES, actions))
    update.check_actor(q - ALPHA * log_probs)
    check_temperature(update, -log_probs, target)
    update.check_target("target_critics", algorithm.critics, TAU)


def test_discrete_sac_takes_exact_expectations():
    algorithm = make("SAC", spaces.Discrete(3), initial_alpha=ALPHA, alpha_lr=0.01)
    actions = torch.arange(STEPS) % 3
    update = Update(algorithm, actions)

    def soft_values(critics, states):
        policy = Categorical(logits=update.actor(states))
        q = lowest([critic(states) for critic in critics])
        return (policy.probs * (q - ALPHA * policy.logits)).sum(1), policy.entropy()

    q = [critic(STATES)[range(STEPS), actions] for critic in update.critics]
    update.check_critics(q, soft_values(update.target_critics, NEXT_STATES)[0])
    values, entropies = soft_values(algorithm.critics.networks, STATES)
    update.check_actor(values)
    check_temperature(update, entropies, math.log(3) / 2)


def test_the_actor_and_the_critics_each_have_their_learning_rate():
    algorithm = make("DDPG", actor_lr=0.01, critic_lr=0.03)
    update = Update(algorithm)  # Adam's first step is as long as the learning rate.
    assert_close((flat(algorithm.policy) - flat(update.actor)).abs().max().item(), 0.01)
    assert_close((flat(algorithm.critics) - flat(update.critics)).abs().max().item(), 0.03)


def act(policy, explore, timesteps):
    """The actions for `STATES`. The next random draw repeats the policy's."""
    policy.timesteps.fill_(timesteps)
    torch.manual_seed(5)
    actions = policy.act(STATES, explore)[0]
    torch.manual_seed(5)
    return actions


@pytest.mark.parametrize("run", ["DDPG", "SAC"])
def test_warm_up_actions_are_uniform_and_evaluation_has_no_noise(run):
    policy = make(run, random_timesteps=10).policy
    assert_close(act(policy, True, 9), torch.empty(STEPS, 2).uniform_(-1, 1))
    assert_close(act(policy, False, 9), policy.network(STATES)[:, :2].tanh())


def test_ddpg_explores_by_clipped_gaussian_noise_on_a_schedule():
    policy = make("DDPG", random_timesteps=10, exploration_noise=[[0, 1], [20, 0.4]]).policy
    actions = act(policy, True, 10)
    assert_close(actions, (policy.network(STATES).tanh() + 0.7 * torch.randn(STEPS, 2)).clip(-1, 1))


def test_sac_explores_by_sampling_the_policy_that_it_trains():
    policy = make("SAC", random_timesteps=10).policy
    policy.network[1].bias.data[2:] = 1.5
    assert_close(act(policy, True, 10), sample_squashed(policy.network, STATES)[0])


@pytest.mark.parametrize(
    ("explore", "timesteps", "shares"),
    [(True, 9, [1 / 3] * 3), (True, 10, [0.1, 0.7, 0.2]), (False, 9, [0, 1, 0])],
)
def test_discrete_sac_samples_its_softmax_after_a_uniform_warm_up(explore, timesteps, shares):
    policy = make("SAC", spaces.Discrete(3), random_timesteps=10).policy
    policy.network[1].weight.data.zero_()
    policy.network[1].bias.data = torch.tensor([0.1, 0.7, 0.2]).log()
    policy.timesteps.fill_(timesteps)
    actions = policy.act(torch.zeros(4000, 3), explore)[0]
    assert (actions.bincount(minlength=3) / 4000).tolist() == pytest.approx(shares, abs=0.03)


@pytest.mark.parametrize("run", ["DDPG", "SAC"])
def test_a_new_actors_outputs_are_where_tanh_is_steep(run):
    torch.manual_seed(0)
    trial = make_trial("Pendulum-v1", run, model={"fcnet_hiddens": [16]})
    assert 0 < trial.make_policy(OBSERVED, BOX).network[1].weight.abs().max() < 0.1 / 16**0.5


def test_inspecting_sac_gives_its_actors_outputs():
    policy = make("SAC", spaces.Discrete(3)).policy
    assert_close(policy.inspect(STATES, None)["probabilities"], policy.network(STATES).softmax(-1))
    policy = make("SAC").policy
    assert_close(policy.inspect(STATES, None), {"action_parameters": policy.network(STATES)})
