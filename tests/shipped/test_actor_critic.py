import pytest
import torch
from helpers import Loop, make_trial

from procgen_kit.api import to_tensors

SMALL = {
    "model": {"fcnet_hiddens": [16]},
    "num_steps_sampled_before_learning_starts": 0,
    "train_batch_size": 32,
}


def loop_of(run, env="Pendulum-v1", **config):
    return Loop(make_trial(env, run, **SMALL | config))


def fix(critics, *values):
    for network, value in zip(critics.networks, values, strict=True):
        network[-1].weight.data.zero_()
        network[-1].bias.data.copy_(torch.as_tensor(value))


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
    loop, inputs = loop_of("PADDPG", "stop_on_target", gumbel_temperature=1), []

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
