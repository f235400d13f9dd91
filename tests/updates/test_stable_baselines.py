"""From the same weights and episodes, updates equal those of Stable-Baselines3's own `train()`.

Stable-Baselines3 plays the script into its own buffers, so returns, advantages and the handling
of time-outs are compared as well. docs/testing.md lists the conventions that differ.
"""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from scripted import BOX, OBSERVED, STEPS, Script, make_algorithm, make_off_policy

sb3 = pytest.importorskip("stable_baselines3")

SCRIPT, UPDATES, LR, GAMMA = Script(), 4, 0.03, 0.9
SPACES = [spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), BOX]
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=2e-5)


class ScriptedEnv(gymnasium.Env):
    def __init__(self, action_space):
        self.observation_space, self.action_space, self.at = OBSERVED, action_space, 0

    def reset(self, *, seed=None, options=None):
        return SCRIPT.observations[self.at].numpy(), {}

    def step(self, action):
        at, self.at = self.at, self.at + 1
        ends = bool(SCRIPT.terminated[at]), bool(SCRIPT.truncated[at])
        return SCRIPT.next_observations[at].numpy(), float(SCRIPT.rewards[at]), *ends, {}


def make_peer(kind, action_space, policy_kwargs=None, **options):
    policy_kwargs = {"net_arch": [5], "activation_fn": torch.nn.Tanh} | (policy_kwargs or {})
    options |= {"learning_rate": LR, "gamma": GAMMA, "seed": 0, "device": "cpu"}
    peer = kind("MlpPolicy", ScriptedEnv(action_space), policy_kwargs=policy_kwargs, **options)
    peer.set_logger(sb3.common.logger.Logger(None, []))
    return peer


def paired(ours, theirs):
    """The parameters of two modules, side by side. Theirs take our values."""
    pairs = list(zip(ours.parameters(), theirs.parameters(), strict=True))
    for own, their in pairs:
        their.data.copy_(own)
    return pairs


def assert_same_weights(pairs):
    assert_close([own for own, _ in pairs], [their for _, their in pairs])


def assert_same_gradients(pairs, gradients=None, factor=1):
    theirs = gradients or [their.grad for _, their in pairs]
    assert all(gradient.any() for gradient in theirs)
    assert_close([factor * own.grad for own, _ in pairs], theirs)


def assert_same_metrics(peer, **ours):
    theirs = {name: float(peer.logger.name_to_value[f"train/{name}"]) for name in ours}
    assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)


def learn_on_policy(algorithm, peer):
    """Both learn from the actions that the peer plays. Returns our metrics."""
    ours, theirs = algorithm.policy, peer.policy
    pairs = [
        *paired(ours.encoder, theirs.mlp_extractor.policy_net),
        *paired(ours.value_encoder, theirs.mlp_extractor.value_net),
        *paired(ours.action_head, theirs.action_net),
        *paired(ours.value_head, theirs.value_net),
    ]
    if ours.log_std is not None:
        theirs.log_std.data.copy_(ours.log_std)
        pairs.append((ours.log_std, theirs.log_std))
    peer.learn(STEPS, log_interval=None)

    actions = torch.tensor(peer.rollout_buffer.actions)
    if peer.action_space != BOX:
        actions = actions.long().reshape(STEPS, *peer.action_space.shape)
    with torch.no_grad():
        parameters, values = ours(SCRIPT.observations[:-1])
        log_probs = ours.distribution.log_prob(parameters, actions)
    batch = SCRIPT.batch(actions, action_parameters=parameters, log_probs=log_probs, values=values)
    metrics = algorithm._update(batch, 0) | algorithm.summarize()
    assert_same_gradients(pairs)
    assert_same_weights(pairs)
    return metrics


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("space", SPACES, ids=str)
def test_ppo(space, normalize, monkeypatch):
    # The kit, like OpenAI's PPO, divides advantages by their deviation without Bessel's correction.
    monkeypatch.setattr(torch.Tensor, "std", lambda tensor: torch.std(tensor, correction=0))
    algorithm = make_algorithm(
        "PPO",
        space,
        **{"lr": LR, "gamma": GAMMA, "lambda": 0.8, "adam_epsilon": 1e-5, "grad_clip": 0.5},
        train_batch_size=STEPS,
        minibatch_size=STEPS,
        num_epochs=UPDATES,
        clip_param=0.1,
        vf_clip_param=None,
        vf_loss_coeff=0.7,
        entropy_coeff=0.05,
        kl_coeff=0,
        normalize_advantages=normalize,
    )
    peer = make_peer(
        sb3.PPO,
        space,
        gae_lambda=0.8,
        n_steps=STEPS,
        batch_size=STEPS,
        n_epochs=UPDATES,
        clip_range=0.1,
        vf_coef=0.7,
        ent_coef=0.05,
        normalize_advantage=normalize,
    )
    metrics = learn_on_policy(algorithm, peer)
    assert metrics["clip_fraction"] > 0.1
    assert_same_metrics(
        peer,
        policy_gradient_loss=metrics["policy_loss"],
        value_loss=metrics["vf_loss"],
        entropy_loss=-metrics["entropy"],
        clip_fraction=metrics["clip_fraction"],
        explained_variance=metrics["vf_explained_var"],
    )


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_a2c(space):
    algorithm = make_algorithm(
        "A2C",
        space,
        **{"lr": LR, "gamma": GAMMA, "lambda": 0.8, "adam_epsilon": 1e-5, "grad_clip": 100},
        vf_loss_coeff=0.6,
        entropy_coeff=0.05,
    )
    # The kit's coefficient weighs half the squared error, and the peer's the whole.
    options = {"gae_lambda": 0.8, "n_steps": STEPS, "vf_coef": 0.3, "ent_coef": 0.05}
    peer = make_peer(sb3.A2C, space, use_rms_prop=False, max_grad_norm=100, **options)
    metrics = learn_on_policy(algorithm, peer)
    assert_same_metrics(
        peer,
        policy_loss=metrics["policy_loss"],
        value_loss=2 * metrics["vf_loss"],
        entropy_loss=-metrics["entropy"],
    )


def fill_replay(peer):
    """The peer plays the script at random, and will replay it in order. Returns it as a batch."""
    peer.learning_starts = 1000
    peer.learn(STEPS, log_interval=None)
    buffer = peer.replay_buffer
    buffer.sample = lambda size, env=None: buffer._get_samples(np.arange(STEPS))
    return SCRIPT.batch(torch.tensor(buffer.actions[:STEPS, 0]))


def keep_gradients(optimizer):
    """The list that it returns holds the gradients of the latest step."""
    kept = []

    def keep(*_):
        kept[:] = [parameter.grad.clone() for parameter in optimizer.param_groups[0]["params"]]

    optimizer.register_step_pre_hook(keep)
    return kept


@pytest.mark.parametrize("n_step", [1, 3])
def test_dqn(n_step):
    space = spaces.Discrete(3)
    plain = {"double_q": False, "dueling": False, "hiddens": [], "n_step": n_step}
    algorithm = make_off_policy("DQN", space, lr=LR, gamma=GAMMA, grad_clip=10, **plain)
    peer = make_peer(sb3.DQN, space, buffer_size=100, n_steps=n_step)
    batch = fill_replay(peer)
    pairs = paired(algorithm.policy, peer.q_net)
    paired(algorithm.target, peer.q_net_target)
    for _ in range(UPDATES):
        algorithm._update(batch, 0)
        peer.train(1, STEPS)
        assert_same_metrics(peer, loss=algorithm.summarize()["total_loss"])
        assert_same_gradients(pairs)
        assert_same_weights(pairs)


@pytest.mark.parametrize("run", ["TD3", "DDPG"])
def test_td3_and_ddpg(run):
    # The kit averages the critics' losses and the peer adds them, which Adam's step cancels.
    critics = 2 if run == "TD3" else 1
    algorithm = make_off_policy(run, lr=LR, gamma=GAMMA, tau=0.2)
    peer = make_peer(getattr(sb3, run), BOX, buffer_size=100, tau=0.2)
    batch, critic_gradients = fill_replay(peer), keep_gradients(peer.critic.optimizer)
    actor, critic = paired(algorithm.policy, peer.actor), paired(algorithm.critics, peer.critic)
    targets = paired(algorithm.target_actor, peer.actor_target)
    targets += paired(algorithm.target_critics, peer.critic_target)
    for update in range(1, UPDATES + 1):
        torch.manual_seed(update)  # For the noise on the target's action.
        algorithm._update(batch, 0)
        torch.manual_seed(update)
        peer.train(1, STEPS)
        metrics = algorithm.summarize()
        assert_same_metrics(peer, critic_loss=critics * metrics["critic_total_loss"])
        assert_same_gradients(critic, critic_gradients, critics)
        if update % peer.policy_delay == 0:
            assert_same_metrics(peer, actor_loss=metrics["actor_total_loss"])
            assert_same_gradients(actor)
        assert_same_weights(actor + critic + targets)


def test_sac(monkeypatch):
    algorithm = make_off_policy("SAC", lr=LR, gamma=GAMMA, tau=0.2, initial_alpha=0.5)
    peer = make_peer(sb3.SAC, BOX, buffer_size=100, tau=0.2, ent_coef="auto_0.5")
    batch, critic_gradients = fill_replay(peer), keep_gradients(peer.critic.optimizer)
    critic = paired(algorithm.critics, peer.critic)
    targets = paired(algorithm.target_critics, peer.critic_target)
    encoder, head = algorithm.policy.network
    actor = paired(encoder, peer.actor.latent_pi)
    # The peer adds 1e-6 to the slope of tanh, which shows where actions are near their bounds.
    head.weight.data.mul_(0.2)
    head.bias.data.copy_(torch.tensor([0.2, -0.3, -0.5, -1]))
    halves = [
        [getattr(each, name) for each in (peer.actor.mu, peer.actor.log_std)]
        for name in ("weight", "bias")
    ]
    for whole, (mean, log_std) in zip(head.parameters(), halves, strict=True):
        mean.data, log_std.data = whole.detach().clone().chunk(2)

    noises = []
    monkeypatch.setattr(
        "torch.distributions.normal._standard_normal", lambda *_, **__: noises.pop()
    )
    for update in range(UPDATES):
        torch.manual_seed(update)
        noises[:] = (
            torch.randn(STEPS, 2),
            torch.randn(STEPS, 2),
        )  # The peer draws the actor's first.
        torch.manual_seed(update)
        algorithm._update(batch, 0)
        peer.train(1, STEPS)
        metrics = algorithm.summarize()
        assert_same_metrics(
            peer,
            critic_loss=metrics["critic_total_loss"],
            actor_loss=metrics["actor_total_loss"],
            ent_coef_loss=metrics["alpha_total_loss"],
            ent_coef=metrics["alpha"],
        )
        assert_same_gradients(critic, critic_gradients)
        assert_same_gradients(actor)
        assert_same_weights(actor + critic + targets)
        for whole, parts in zip(head.parameters(), halves, strict=True):
            assert_close(whole.grad, torch.cat([part.grad for part in parts]))
            assert_close(whole, torch.cat(parts))
        log_alpha = algorithm.alpha.log_alpha
        assert_close((log_alpha, log_alpha.grad), (peer.log_ent_coef[0], peer.log_ent_coef.grad[0]))
