"""The mechanism of each multi-agent algorithm."""

import pytest
import torch
from helpers import ROOT, Loop, make_trial

from procgen_kit.api import InputError, flatten_time, take, to_tensors
from procgen_kit.evaluation.periodic import Evaluator
from procgen_kit.loading.stored import stored_trial
from procgen_kit.loading.trials import load_trials

MODEL = {"model": {"fcnet_hiddens": [8]}, "num_envs_per_env_runner": 4}


def joint_observations(loop, steps=3):
    return flatten_time(loop.sample(steps).batch.observations)


def depends_on(outputs, inputs):
    (gradient,) = torch.autograd.grad(
        outputs.sum(), inputs, materialize_grads=True, retain_graph=True
    )
    return gradient != 0


def test_mappos_critic_sees_the_state_and_its_actors_only_their_own_view():
    loop = Loop(make_trial("errands", "MAPPO", use_recurrent_policy=False, **MODEL))
    joint, roster = joint_observations(loop), loop.policy.roster
    state, sights = joint["state"].requires_grad_(), joint["observations"].requires_grad_()
    parameters, values = map(roster.by_agent, loop.policy(roster.rows(joint)))
    assert depends_on(values, state).all()
    assert not depends_on(parameters, state).any()
    assert depends_on(parameters[:, 1], sights).any(2).any(0).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("config", "lstm"),
    [
        ({}, (64, 10)),
        ({"model": {"lstm_cell_size": 8}}, (8, 10)),
        ({"model": {"use_lstm": False}}, None),
        ({"use_recurrent_policy": False}, None),
    ],
)
def test_mappo_is_recurrent_unless_told_otherwise_and_stays_as_it_was_stored(config, lstm):
    trial = make_trial("errands", "MAPPO", **config)
    for model in (trial.config.model, stored_trial("test", trial.to_dict()).config.model):
        assert (
            (model["lstm_cell_size"], model["max_seq_len"]) if "use_lstm" in model else None
        ) == lstm


def test_a_mappo_run_from_before_it_had_memory_has_none_and_a_contradiction_is_refused():
    stored = make_trial("errands", "MAPPO", use_recurrent_policy=False).to_dict()
    del stored["config"]["use_recurrent_policy"]
    assert "use_lstm" not in stored_trial("old", stored).config.model
    with pytest.raises(InputError, match="disagree"):
        make_trial("errands", "MAPPO", use_recurrent_policy=False, model={"use_lstm": True})


def test_the_shipped_qmix_files_bootstrap_after_one_step():
    trials = [load_trials(file)[0] for file in ROOT.glob("experiments/*/*qmix-*.yaml")]
    assert [trial.config.n_step for trial in trials] == [1] * 4


@pytest.mark.parametrize("run", ["MAPPO", "MASAC", "QMIX"])
@pytest.mark.parametrize(
    ("policies", "moved"),
    [
        ("shared", [True, True, True]),
        ("separate", [True, False, False]),
        ({"middle": ["runner_1"], "ends": ["runner_[02]"]}, [True, False, True]),
    ],
)
def test_a_network_plays_just_its_own_agents(run, policies, moved):
    loop = Loop(make_trial("errands", run, policies=policies, **MODEL))
    policy, seen = loop.policy, loop.sample(3).batch.observations

    def outputs():
        if run == "QMIX":
            data = {"observations": seen, "starts": torch.zeros(4, 4, dtype=bool)}
            return policy.unroll(data, policy.initial_state(range(4)))[0].flatten(0, 1)
        joint = flatten_time(seen)
        if run == "MASAC":
            return policy(joint)
        return policy.act_with_state(joint, policy.initial_state(range(16)), False)[1][
            "action_parameters"
        ]

    before = outputs()
    for parameter in (policy.agents if run == "QMIX" else policy.actors)[0].parameters():
        parameter.data += 0.1
    assert (outputs() != before).any(2).any(0).tolist() == moved


@pytest.mark.parametrize("continuous", [False, True])
def test_masacs_critics_see_the_others_actions_and_its_targets_their_entropy(continuous):
    loop = Loop(make_trial("errands", "MASAC", env_config={"continuous": continuous}, **MODEL))
    batch, sac = loop.sample(1).batch, loop.algorithm
    joint, actions = take(batch.observations, 0), batch.actions[0].clone()
    other = actions.clone()
    other[:, 2] = -other[:, 2] if continuous else (other[:, 2] + 1) % 5
    changed = (sac.critics(joint, other) != sac.critics(joint, actions)).flatten(0, 1).all(0)
    assert changed[:, 0].tolist() == [True, True, continuous]
    if continuous:
        q = sac.critics(joint, actions.requires_grad_())
        assert depends_on(q[:, :, 1], actions).any(2).any(0).tolist() == [False, True, False]

    data = sac.with_noise(joint)
    values, entropy = sac.soft_values(sac.policy, sac.critics, data)
    sac.alpha.log_alpha.data.fill_(-torch.inf)
    torch.testing.assert_close(values - sac.soft_values(sac.policy, sac.critics, data)[0], entropy)
    joint["terminated"][:, 0] = True
    assert (sac.next_values(joint) == 0).all(0).tolist() == [True, False, False]


def test_qmixs_mixer_is_monotonic_whatever_its_weights():
    policy = Loop(make_trial("errands", "QMIX", **MODEL)).policy
    for parameter in policy.mixer.parameters():
        parameter.data.normal_()
    q = torch.randn(500, 3, requires_grad=True)
    (slopes,) = torch.autograd.grad(policy.mixer(q, torch.randn(500, 16)).sum(), q)
    assert slopes.min() > 0
    assert slopes.std() > 0.1


def test_qmixs_agents_remember_and_replay_as_they_played():
    keys = {"epsilon": 0, "sequence_length": 4, "burn_in": 0, "policies": "separate"}
    loop = Loop(make_trial("errands", "QMIX", **keys, **MODEL))
    slots = loop.algorithm.store(loop.sample(6).batch)
    data = to_tensors(loop.algorithm.read(slots[2]))
    q, _ = loop.policy.unroll(data, data["state"].float())
    best = q.masked_fill(~data["observations"]["action_masks"], -9).argmax(-1)
    assert best[data["has_step"]].equal(data["actions"][data["has_step"]])
    assert not torch.allclose(q, loop.policy.unroll(data, 0 * data["state"].float())[0])


@pytest.mark.parametrize(
    ("run", "weighting", "best"),
    [("QMIX", None, 0), ("WQMIX", "optimistic", 8), ("WQMIX", "central", 8)],
)
def test_weighting_solves_the_non_monotonic_game_that_qmix_fails(run, weighting, best):
    (shipped,) = load_trials(ROOT / "experiments/multi_agent/wqmix-central-matrix.yaml")
    config = shipped.to_dict()["config"] | {"weighting": weighting}
    if run == "QMIX":
        del config["weighting"], config["alpha"]
    loop = Loop(make_trial("matrix_game", run, **config))
    loop.train(300)
    result = {"training_iteration": 1, "episode_reward_mean": 0}
    assert (
        Evaluator(loop.trial).evaluate(loop.policy.state_dict(), result)["episode_reward_mean"]
        == best
    )
