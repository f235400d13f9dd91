import pytest
import torch
from gymnasium import spaces
from helpers import Counting, Loop, experiment, kit, make_trial, results, write_experiments

from algorithms.policy_gradient.acer import retrace, within_trust_region
from algorithms.policy_gradient.impala import v_trace
from procgen_kit.api import generalized_advantages, to_tensors

TINY = {"model": {"fcnet_hiddens": [8]}}


def test_a2c_takes_one_step_along_the_n_step_advantage(monkeypatch):
    loop = Loop(make_trial(run="A2C", gamma=0.5, **TINY), Counting([3]))
    batch, steps = loop.sample(3).batch, []
    monkeypatch.setattr(loop.algorithm.optimizer, "step", lambda loss, data: steps.append(data))
    loop.algorithm.learn(batch)
    (data,) = steps
    assert data["targets"].tolist() == pytest.approx([1.75, 1.5, 1])
    expected = -(data["log_probs"] * (data["targets"] - data["values"])).mean()
    torch.testing.assert_close(loop.algorithm.loss(loop.policy, data)[1]["policy_loss"], expected)


def test_v_trace_is_the_n_step_return_on_policy_and_cuts_traces_off_it():
    loop = Loop(make_trial(run="IMPALA", num_env_runners=0, **TINY), Counting([3, 4]))
    batch = loop.sample(10).batch
    values = batch.extras["values"]
    following = loop.policy.next_values(batch, values)
    data = {"rewards": batch.rewards.T, "ended": batch.ended.T, "next_values": following.T}
    n_step = generalized_advantages(batch.rewards, values, following, batch.ended, 0.9, 1).T
    for ratio in (1.0, 5.0):  # Larger weights are clipped to 1.
        targets, advantages = v_trace(data, values.T, torch.full((2, 10), ratio), 0.9, 1, 1)
        torch.testing.assert_close((targets, advantages), (values.T + n_step, n_step))
    halved = generalized_advantages(batch.rewards, values, following, batch.ended, 0.9, 0.5).T / 2
    targets = v_trace(data, values.T, torch.full((2, 10), 0.5), 0.9, 1, 1)[0]
    torch.testing.assert_close(targets, values.T + halved)


def test_off_policy_ppo_clips_against_the_policy_that_acted():
    loop = Loop(make_trial(run="OffPolicyPPO", **TINY), Counting([5]))
    slots = loop.algorithm.store(loop.sample(50).batch).flatten()
    data = to_tensors(loop.algorithm.read(slots)) | dict.fromkeys(
        ("weights", "advantages", "targets"), torch.ones(50)
    )
    network = loop.policy.network
    assert loop.algorithm.loss(network, data)[1]["clip_fraction"] == 0
    network.action_head.bias.data[0] += 3
    metrics, share = loop.algorithm.loss(network, data)[1], (data["actions"] == 0).numpy().mean()
    assert metrics["clip_fraction"] == 1
    assert -metrics["policy_loss"].item() == pytest.approx(
        1.2 * share + 0.095 * (1 - share), abs=0.01
    )


def test_retrace_matches_a_hand_calculation():
    data = {
        "rewards": torch.ones(1, 3),
        "terminated": torch.zeros(1, 3).bool(),
        "has_step": torch.ones(1, 3).bool(),
    }
    q, values, traces = torch.full((1, 3), 2.0), torch.full((1, 3), 4.0), torch.full((1, 3), 0.5)
    assert retrace(data, q, values, traces, 0.5)[0, :2].tolist() == [
        1 + 0.5 * (4 + 0.5 * (3 - 2)),
        3,
    ]


def test_the_trust_region_only_trims_the_part_along_the_kl():
    gradients, along = torch.tensor([[3.0, 4], [0.5, 4]]), torch.tensor([[1.0, 0]] * 2)
    assert within_trust_region(gradients, along, 1).tolist() == [[1, 4], [0.5, 4]]


def test_acers_correction_makes_up_for_the_truncation():
    """Where Q is exact, the mean gradient under the old policy is the true one, at any cut-off."""
    loop = Loop(make_trial(run="ACER", truncation=1.5, **TINY), Counting([5]))
    old, logits, q = (
        torch.tensor([0.9, 0.1]),
        torch.zeros(2, requires_grad=True),
        torch.tensor([1.0, 3]),
    )
    loop.policy.q_head.weight.data.zero_()
    loop.policy.q_head.bias.data.copy_(q)
    data = {
        "actions": torch.tensor([[0, 0], [1, 1]]),
        "rewards": q[:, None].expand(2, 2),
        "action_parameters": old.log().expand(2, 2, 2),
        **dict.fromkeys(("terminated", "has_step"), torch.ones(2, 2).bool()),
    }
    gains = loop.algorithm.discrete_terms(
        loop.policy, logits.log_softmax(0).expand(2, 2, 2), torch.zeros(2, 2, 8), data
    )[0]
    true = torch.autograd.grad(logits.softmax(0) @ q, logits)
    torch.testing.assert_close(torch.autograd.grad(old @ gains[:, 0], logits), true)


def test_the_stochastic_dueling_network_averages_to_the_value():
    policy = Loop(make_trial(run="ACER", **TINY), Counting([5], spaces.Box(-1, 1, (2,)))).policy
    policy.q_head[-1].weight.data *= 10
    parameters, features = policy.parts(torch.ones(20_000, 1))
    (q,) = policy.dueling_q(features, parameters, policy.network.distribution.sample(parameters))
    assert (q.mean() - policy.network.value_head(features[0])).abs() < 0.03 * q.std()


@pytest.mark.parametrize("kind", ["rnd", "icm"])
def test_curiosity_pays_less_for_what_it_has_often_seen(kind):
    loop = Loop(make_trial(curiosity={"type": kind}, **TINY), Counting([4] * 8))
    for _ in range(100):
        loop.algorithm._curiosity.surprises(loop.sample(4).batch)
    longer = Loop(loop.trial, Counting([9])).sample(8).batch
    surprises = loop.algorithm._curiosity.surprises(longer)
    assert surprises[5:].mean() > 3 * surprises[:3].mean()


def test_whole_episodes_stand_end_to_end_and_a_budget_cuts_them_as_time_outs():
    loop = Loop(make_trial(batch_mode="complete_episodes", **TINY), Counting([2, 5]))
    batch = loop.sample(3).batch
    assert batch.observations[:-1].flatten().tolist() == [0, 1, 0, 1, 0, 1, 2, 3, 4]
    assert batch.ended.flatten().nonzero().flatten().tolist() == [1, 3, 8]
    assert batch.timeout_observations.tolist() == [[5]]
    short = loop.sample(3, budget=5)
    assert (short.game_steps, short.batch.timeout_observations.tolist()) == (5, [[1], [2]])


@pytest.mark.ray
def test_asynchronous_runners_lag_and_keep_to_the_budget(tmp_path):
    shared = TINY | {"num_env_runners": 2, "num_envs_per_env_runner": 4, "lr": 0.01}
    stop = {"timesteps_total": 3003}
    file = write_experiments(
        tmp_path, a=experiment(run="IMPALA", stop=stop, train_batch_size=40, **shared)
    )
    kit("train", "-f", file, "--local-dir", tmp_path)
    rows = results(tmp_path)
    assert (rows[-1]["timesteps_total"], rows[-1]["stop_reason"]) == (3003, "timesteps_total")
    assert rows[0]["learners"]["default_policy"]["kl"] > 1e-6  # Played by older weights.
