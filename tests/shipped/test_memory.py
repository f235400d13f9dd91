import pytest
import torch
from helpers import Counting, Loop, make_trial

from algorithms.memory.gtrxl import GTrXLConfig, TransformerMemory
from algorithms.memory.r2d2 import n_step_returns, squash, unsquash
from procgen_kit.api import LstmMemory, to_tensors
from procgen_kit.loading.stored import stored_trial

SMALL = {"model": {"fcnet_hiddens": [8]}, "memory_size": 8, "sequence_length": 4, "burn_in": 3}


def transformer(**options):
    config = GTrXLConfig(memory_size=8, num_heads=2, context_length=4, **{"gate_bias": 0} | options)
    return TransformerMemory(8, config)


@pytest.mark.parametrize("make", [transformer, lambda: LstmMemory(8, 8)])
def test_a_sequence_equals_its_cached_segments_is_causal_and_forgets_at_a_start(make):
    torch.manual_seed(0)
    memory, features, starts = make(), torch.randn(2, 12, 8), torch.zeros(2, 12, dtype=torch.bool)
    starts[1, 7] = True
    whole = memory(features.requires_grad_(), memory.initial_state(2), starts)[0]
    state, parts = memory.initial_state(2), []
    for part in (slice(5), slice(5, 6), slice(6, 9), slice(9, 12)):
        output, state = memory(features[:, part], state, starts[:, part])
        parts.append(output)
    torch.testing.assert_close(torch.cat(parts, 1), whole)
    reach = torch.autograd.grad(whole[:, 8].sum(), features)[0].abs().sum(-1) > 0
    assert reach[:, 4:].int().tolist() == [[1] * 5 + [0] * 3, [0] * 3 + [1] * 2 + [0] * 3]


def test_closed_gates_pass_the_input_through():
    memory, features = transformer(gate_bias=30), torch.randn(1, 3, 8)
    torch.testing.assert_close(
        memory(features, memory.initial_state(1), None)[0], memory.embed(features)
    )


def test_value_rescaling_is_undone_exactly():
    values = torch.tensor([-1e4, -3, 0, 0.01, 8, 1e4])
    torch.testing.assert_close(unsquash(squash(values)), values, rtol=1e-4, atol=1e-5)
    assert squash(values)[4] == pytest.approx(2.008)


def test_n_step_returns_within_a_sequence():
    data = {
        "rewards": torch.ones(2, 4),
        "has_step": torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]]).bool(),
        "terminated": torch.tensor([[0, 0, 0, 0], [0, 1, 1, 1]]).bool(),
    }
    returns = n_step_returns(data, torch.full((2, 4), 8.0), 0.5, 2)
    assert (returns[0, :3].tolist(), returns[1, :2].tolist()) == ([3.5, 3.5, 5], [1.5, 1])


@pytest.mark.parametrize("residual", [False, True])
def test_r2d2_burns_in_from_the_stored_state_without_a_gradient(residual, monkeypatch):
    trial = make_trial(run="R2D2", residual=residual, **SMALL)
    loop = Loop(trial, Counting([100]))
    batch, algorithm = loop.sample(20).batch, loop.algorithm
    slots = algorithm.store(batch)[[8], 0]
    data = to_tensors(algorithm.read(slots)) | {"weights": torch.ones(1)}
    seen = data["observations"].requires_grad_()

    def step(loss, rows):
        torch.testing.assert_close(
            rows["state"], batch.extras["state"][8].float(), atol=2e-3, rtol=0
        )
        reach = torch.autograd.grad(loss(loop.policy, rows)[0], seen)[0].flatten() != 0
        return reach.int().tolist()

    monkeypatch.setattr(algorithm.optimizer, "step", step)
    assert algorithm.update(data) == [0] * 3 + [1] * 4 + [0] * 5
    assert loop.policy.head.advantages[0].in_features == 8 * (1 + residual)


def test_dqn_cannot_recall():
    """R2D2 can: see its experiment in test_algorithms.py."""
    config = {"num_envs_per_env_runner": 64, "epsilon": 0.05, "model": {"fcnet_hiddens": [16]}}
    loop = Loop(make_trial("recall", "DQN", hiddens=[], lr=0.01, **config))
    loop.train(100)
    assert loop.mean_return(1000) == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize("run", ["R2D2", "GTrXL", "NGU"])
def test_a_stored_run_keeps_one_epsilon_and_its_bonus(run):
    stored = make_trial(run=run, epsilon=0.1).to_dict()
    before = {"epsilon_spread": 0} | {"prior_count": 1, "policy_spacing": "linear"}
    before = {key: value for key, value in before.items() if key in stored["config"]}
    assert len(before) == (3 if run == "NGU" else 1)
    old = {key: value for key, value in stored["config"].items() if key not in before}
    assert stored_trial("old", stored | {"config": old}).to_dict()["config"] == old | before


@pytest.mark.parametrize("shared", [True, False])
def test_ppo_with_an_lstm_learns_on_the_very_outputs_that_it_acted_on(shared):
    model = {"fcnet_hiddens": [8], "use_lstm": True, "max_seq_len": 4, "vf_share_layers": shared}
    loop = Loop(make_trial(model=model), Counting([3, 5]))
    loop.sample(2)
    batch = loop.sample(10).batch
    data = loop.algorithm.prepare(batch)
    parameters, values = loop.policy(data["observations"])
    torch.testing.assert_close((parameters, values), (data["action_parameters"], data["values"]))
    following = loop.policy.next_values(batch, batch.extras["values"])[-1]
    torch.testing.assert_close(following[1], loop.sample(1).batch.extras["values"][0, 1])
