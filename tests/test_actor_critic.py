import pytest
import torch
from helpers import Loop, make_trial
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from algorithms.actor_critic.sac import squashed
from procgen_kit.api import to_tensors

SMALL = {
    "model": {"fcnet_hiddens": [16]},
    "num_steps_sampled_before_learning_starts": 0,
    "train_batch_size": 32,
}


def loop_of(run, env="Pendulum-v1", **config):
    return Loop(make_trial(env, run, **SMALL | config))


def flat(module):
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])


def fix(critics, *values):
    for network, value in zip(critics.networks, values, strict=True):
        network[-1].weight.data.zero_()
        network[-1].bias.data.copy_(torch.as_tensor(value))


def test_ddpg_climbs_its_critic_and_its_targets_trail_by_tau(monkeypatch):
    loop = loop_of("DDPG", tau=0.25, lr=0.02)
    algorithm, before = loop.algorithm, flat(loop.policy)
    loop.train()
    torch.testing.assert_close(flat(algorithm.target_actor), before.lerp(flat(loop.policy), 0.25))
    monkeypatch.setattr(algorithm.critics, "forward", lambda _, a, first: -((a - 0.4) ** 2))
    for _ in range(100):
        algorithm.improve_actor({"observations": torch.ones(4, 3)})
    assert loop.policy(torch.ones(1, 3)).item() == pytest.approx(0.4, abs=0.02)


def test_td3_takes_the_lower_critic_smooths_the_action_and_delays_the_actor():
    loop = loop_of("TD3", policy_delay=3, target_noise=1, target_noise_clip=0.3)
    algorithm, seen = loop.algorithm, torch.zeros(1000, 3)
    noise = algorithm.next_actions(seen) - loop.policy(seen)
    assert (noise.min().item(), noise.max().item()) == pytest.approx((-0.3, 0.3))
    fix(algorithm.target_critics.module, 7.0, 5.0)
    assert algorithm.next_values(seen[:1]).item() == 5
    moved = []
    for _ in range(6):
        before = flat(loop.policy), flat(algorithm.target_critics)
        loop.train()
        moved.append(
            {
                not a.equal(b)
                for a, b in zip(
                    before, (flat(loop.policy), flat(algorithm.target_critics)), strict=True
                )
            }
        )
    assert moved == [{False}, {False}, {True}] * 2


def test_d4pg_backs_up_a_distribution():
    algorithm = loop_of("D4PG", num_atoms=5, v_min=0, v_max=4).algorithm
    fix(algorithm.target_critics.module, [0.0, -99, -99, -99, 0])
    data = {
        "next_observations": torch.zeros(1, 3),
        "rewards": torch.tensor([1.5]),
        "discounts": torch.tensor([0.5]),
    }
    assert algorithm.targets(data)[0].tolist() == pytest.approx([0, 0.25, 0.25, 0.25, 0.25])


def test_sacs_density_allows_for_tanh():
    torch.manual_seed(0)
    parameters = torch.randn(50, 4).double() / 2
    actions, logs = squashed(parameters, torch.randn(50, 2).double())
    normal = Normal(parameters[:, :2], parameters[:, 2:].exp())
    torch.testing.assert_close(
        logs, TransformedDistribution(normal, TanhTransform()).log_prob(actions).sum(1)
    )


def test_discrete_sac_backs_up_the_exact_soft_value():
    loop = loop_of("SAC", "CartPole-v1", initial_alpha=2)
    loop.policy.network[-1].weight.data.zero_()
    loop.policy.network[-1].bias.data.zero_()
    fix(loop.algorithm.target_critics.module, [1.0, 9], [3.0, 5])
    value = loop.algorithm.next_values(torch.zeros(1, 4)).item()
    assert value == pytest.approx((1 + 5) / 2 + 2 * 0.69315, abs=1e-4)


def test_mbpo_learns_the_dynamics_and_branches_short_rollouts_from_real_states():
    sizes = {"ensemble_size": 3, "num_elites": 2, "dynamics_hiddens": [32, 32], "num_rollouts": 200}
    loop = loop_of(
        "MBPO",
        dynamics_updates=300,
        dynamics_lr=0.01,
        rollout_length=2,
        num_envs_per_env_runner=8,
        **sizes,
    )
    algorithm = loop.algorithm
    algorithm.store(loop.sample(100).batch)
    imagined = algorithm.imagine(algorithm.fit())
    is_real = (
        (imagined["observations"][:, None] == algorithm.real(1000)["observations"]).all(-1).any(-1)
    )
    assert is_real.tolist() == [True] * 200 + [False] * 200
    cosine, sine, speed = imagined["observations"].T
    true_rewards = -(sine.atan2(cosine) ** 2 + 0.1 * speed**2)
    assert (imagined["rewards"] - true_rewards).abs().mean() < 0.25 * true_rewards.std()
    assert not algorithm.ensemble.weights[0][0].equal(algorithm.ensemble.weights[0][1])


def test_paddpgs_choice_is_one_hot_and_yet_gets_a_gradient(monkeypatch):
    loop, inputs = loop_of("PADDPG", "stop_on_target"), []

    def critic(observations, actions, first):
        inputs.append(actions)
        return actions[:, 2]

    monkeypatch.setattr(loop.algorithm.critics, "forward", critic)
    loop.algorithm.actor_loss(loop.policy, torch.ones(64, 5))[0].backward()
    assert set(inputs[0][:, :3].flatten().round(decimals=5).tolist()) == {0, 1}
    assert loop.policy.network[-1].bias.grad[:3].sign().tolist() == [1, 1, -1]


@pytest.mark.parametrize(("run", "is_isolated"), [("PDQN", False), ("MPDQN", True)])
def test_only_in_mpdqn_does_a_choices_q_ignore_the_others_parameters(run, is_isolated):
    policy = loop_of(run, "dash_turn_kick").policy
    slopes = torch.autograd.functional.jacobian(
        lambda x: policy.critics(torch.ones(1, 7), x[None])[0, 0], torch.rand(4)
    )
    assert (slopes != 0).equal(
        policy.hybrid.owned.bool() if is_isolated else torch.ones(3, 4).bool()
    )


def test_pdqn_takes_and_backs_up_the_best_choice():
    loop = loop_of("PDQN", "stop_on_target")
    fix(loop.policy.critics, [1.0, 3, 2])
    fix(loop.algorithm.target_critics.module, [4.0, 5, 6])
    seen = torch.ones(1, 5)
    assert (loop.policy.act(seen, False)[0][0].item(), loop.algorithm.next_values(seen).item()) == (
        1,
        6,
    )


def test_hppo_clips_the_choice_and_its_own_parameters_apart():
    loop = Loop(
        make_trial(
            "stop_on_target", "HPPO", clip_param=0.2, kl_coeff=0, model={"fcnet_hiddens": [4]}
        )
    )
    parameters = torch.zeros(1, 7, requires_grad=True)
    actions = (torch.tensor([1]), (torch.ones(1, 1), torch.ones(1, 1), torch.ones(1, 0)))
    logs = loop.policy.distribution.log_prob(parameters.detach(), actions)
    data = {
        "actions": actions,
        "action_parameters": parameters.detach(),
        "advantages": torch.ones(1),
    }
    for shift, moving in (([1.0, 0], [4]), ([0, 1.0], [0, 1, 2])):
        total = loop.algorithm.policy_error(
            parameters, data | {"log_probs": logs - torch.tensor(shift)}
        )[0]
        assert torch.autograd.grad(total, parameters)[0][0].nonzero().flatten().tolist() == moving


def test_hyars_latent_actions_decode_to_what_was_done():
    config = {"num_envs_per_env_runner": 16, "pretraining_updates": 300, "representation_lr": 0.003}
    loop = loop_of(
        "HyAR", "stop_on_target", rollout_fragment_length=50, train_batch_size=64, **config
    )
    loop.train()
    data = to_tensors(loop.algorithm.read(loop.algorithm.replay.draw(500)))
    vae = loop.policy.representation
    choices, parameters = vae.hybrid.unpack(data["actions"])
    decoded = vae(data["observations"], vae.relabelled(data))
    assert decoded[0].equal(choices)
    assert ((decoded[1] - parameters) * vae.hybrid.owned[choices]).abs().sum(1).mean() < 0.1
    assert loop.algorithm.critics.networks[0][0].after.layers[0].in_features == 5 + 6
