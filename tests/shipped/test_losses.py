"""A user's algorithm is computed as it is written, and its mistakes are named."""

import copy
import functools
import shutil
import sys

import pytest
import torch
from helpers import DATA, SMALL_PPO, Loop, experiment, make_trial, write_experiments
from test_algorithms import CASES, small
from torch import distributed, nn

import procgen_kit as pk
from algorithms.policy_gradient.components import Component
from algorithms.policy_gradient.ppo import PPO, PPOConfig
from procgen_kit import cpu
from procgen_kit.api import (
    InputError,
    LearningConfig,
    Optimizer,
    independent_samples,
)
from procgen_kit.learning import gradients, independence, peers
from procgen_kit.learning.planner import Planner
from procgen_kit.options import added_options, fixed_options
from procgen_kit.training.trial_update import try_update


@pytest.fixture
def plugins(workspace):
    shutil.copytree(DATA / "plugins", workspace / "algorithms", dirs_exist_ok=True)
    return workspace


@pytest.fixture
def calls(monkeypatch):
    """The number of samples in each piece whose gradient is computed."""
    sizes, original = [], gradients.of_whole

    def record(module, parameters, loss, samples, *rest):
        sizes.append(len(samples["advantages"] if isinstance(samples, dict) else samples))
        return original(module, parameters, loss, samples, *rest)

    monkeypatch.setattr(gradients, "of_whole", record)
    return sizes


def trainer(run, **config):
    stop = {"timesteps_total": 10**6}
    return pk.Trainer(experiment(run=run, stop=stop, **SMALL_PPO | config), seed=0)


def test_a_contrastive_loss_sees_whole_minibatches_of_frames(plugins, monkeypatch):
    monkeypatch.setattr(gradients, "_ACTIVATION_BYTES", 1)
    config = {"train_batch_size": 16, "minibatch_size": 16, "num_epochs": 1}
    loop = Loop(make_trial("procgen_env_wrapper", "ContrastivePPO", **config))
    assert loop.train()["nce_samples"] == 16
    assert [p.plan(16).micro_batch_size for p in loop.algorithm.optimizer._planners.values()] == [8]


def test_an_unmarked_loss_is_never_probed_and_micro_batch_size_is_declined(plugins, calls, capsys):
    with trainer("TopEight", micro_batch_size=4) as run:
        assert run.step()["learners"]["default_policy"]["top"] > 0
    assert calls == [128, 128]
    assert capsys.readouterr().err.count("since TopEight.loss is not marked") == 1


class Unmarked(PPO):
    def value_error(self, values, data):
        return super().value_error(values, data) + values.std()


class Marked(PPO):
    @independent_samples
    def value_error(self, values, data):
        {}.update(loss=0)
        return 2 * super().value_error(values, data)

    def update(self): ...


class MarkedAboveUnmarked(Unmarked):
    @independent_samples
    def value_error(self, values, data):
        return 2 * super().value_error(values, data)


class UnmarkedHelper(PPO):
    @independent_samples
    def value_error(self, values, data):
        return self.spread(values) if self.timesteps else super().value_error(values, data)

    def spread(self, values):
        return values.std()


class Wrapped(PPO):
    @functools.wraps(PPO.value_error)
    def value_error(self, values, data):
        return values.std()


class Spread(Component):
    def loss(self, network, outputs, data):
        return outputs.values.std(), {}


class WithComponent(PPO):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.spread = Spread()


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (PPO, None),
        (Marked, None),
        (Unmarked, "Unmarked.value_error"),
        (MarkedAboveUnmarked, "Unmarked.value_error"),
        (UnmarkedHelper, "UnmarkedHelper.spread"),
        (Wrapped, "value_error"),
        (WithComponent, "Spread.loss"),
    ],
)
def test_a_loss_is_split_only_if_every_method_that_it_calls_is_marked(run, cause, calls, capsys):
    with trainer("PPO" if run is PPO else run, micro_batch_size=32) as each:
        each.step()
    assert set(calls) == {128 if cause else 32}
    assert not cause or f"{cause} is not marked" in capsys.readouterr().err


class Layer(nn.Module):
    def __init__(self, function, needs_whole_minibatch=False):
        super().__init__()
        self.function, self.needs_whole_minibatch = function, needs_whole_minibatch
        self.gate = nn.Parameter(torch.zeros(()))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


@independent_samples
def squares(network, inputs):
    return (network(inputs) - inputs[:, :1]).square().mean(), {}


def around(*layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), *copy.deepcopy(layers), nn.Linear(8, 1))


@pytest.mark.parametrize(
    "layers",
    [
        [nn.BatchNorm1d(8)],
        [Layer(lambda _, x: x, needs_whole_minibatch=True)],
        [Layer(lambda _, x: x - x.mean(0))],
        [Layer(lambda _, x: x + 0.02 * x.roll(1, 0))],
        [Layer(lambda _, x: (x @ x.T).softmax(1) @ x)],
        [Layer(lambda layer, x: x + layer.gate * x.flip(0))],
        [Layer(lambda _, x: x / len(x))],
        [Layer(lambda _, x: x - x.topk(20, 0).values[-1])],
        [Layer(lambda layer, x: x + 0 * layer.count.add_(1))],
        [nn.Dropout(), Layer(lambda _, x: x - x.mean(0))],
    ],
)
def test_a_model_whose_samples_meet_gets_the_whole_minibatchs_gradient(layers, calls):
    network, inputs = around(*layers), torch.randn(32, 3)
    twin, before = copy.deepcopy(network), torch.get_rng_state()
    Optimizer(network, LearningConfig(micro_batch_size=4)).step(squares, inputs)
    torch.set_rng_state(before)
    expected = torch.autograd.grad(
        squares(twin, inputs)[0], list(twin.parameters()), materialize_grads=True
    )
    assert calls == [32]
    torch.testing.assert_close([each.grad for each in network.parameters()], list(expected))
    torch.testing.assert_close(network.state_dict(), twin.state_dict())


def test_samples_that_begin_to_meet_later_are_noticed(calls):
    network, inputs = around(Layer(lambda layer, x: x - layer.count * x.mean(0))), torch.randn(8, 3)
    optimizer = Optimizer(network, LearningConfig(micro_batch_size=4))
    for step in range(5):
        network[2].count.fill_(step >= 3)
        optimizer.step(squares, inputs)
    assert calls == [4] * 6 + [8, 8]


@pytest.mark.parametrize(
    ("layers", "threads"), [([], 2), ([nn.GroupNorm(2, 16)], 2), ([nn.Dropout()], 1)]
)
def test_an_ordinary_model_is_split_among_threads(layers, threads, monkeypatch):
    @independent_samples
    def loss(module, samples):
        return module(samples).mean(), {}

    monkeypatch.setattr(cpu, "_threads", 2)
    network = nn.Sequential(nn.Conv2d(3, 16, 3), *copy.deepcopy(layers), nn.ReLU())
    planner = Planner(network, list(network.parameters()), LearningConfig())
    planner.begin_step(loss, torch.rand(16, 3, 64, 64), torch.arange(512) % 16)
    assert planner.plan(512).threads == threads
    assert planner.plan(512).micro_batch_size < 512


@pytest.mark.parametrize(("is_marked", "share"), [(True, 16), (False, 32)])
def test_learners_share_only_a_marked_loss(is_marked, share, calls, monkeypatch):
    monkeypatch.setattr(peers, "have_peers", lambda: True)
    monkeypatch.setattr(distributed, "get_rank", lambda: 1)
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(distributed, "all_reduce", lambda tensor: None)
    monkeypatch.setattr(distributed, "broadcast", lambda tensor, source: tensor.fill_(7))
    network, loss = around(), squares if is_marked else lambda *given: squares(*given)
    Optimizer(network, LearningConfig()).step(loss, torch.randn(32, 3))
    assert calls == [share]
    assert bool((network[0].weight.grad == 7).all()) != is_marked  # The first learner's.


@pytest.mark.parametrize(("run", "env"), CASES)
def test_every_shipped_loss_may_be_split_and_runs_in_the_check(run, env, monkeypatch):
    verdicts, original = {}, Planner.begin_step

    def record(planner, loss, data, rows):
        original(planner, loss, data, rows)
        verdicts[loss.__qualname__] = planner.obstacle or independence.obstacle(nn.Module(), loss)

    monkeypatch.setattr(Planner, "begin_step", record)
    monkeypatch.setattr("procgen_kit.training.trial_update._MOST_STEPS_OF_A_LOSS", 4)
    trial = small(run, env, micro_batch_size=3)
    try_update(trial)
    assert bool(verdicts) == isinstance(trial.config, LearningConfig)
    assert not {name: cause for name, cause in verdicts.items() if cause}


def test_a_module_in_no_optimiser_is_an_error(plugins):
    with trainer("ForgottenHead") as run, pytest.raises(InputError, match="`head` gets gradients"):
        run.step()


def test_optimisers_in_a_list_are_scheduled_and_saved(plugins):
    with trainer("Ensemble", lr=0.01) as run:
        first, second = (run.step()["learners"]["default_policy"] for _ in range(2))
        path, expected = run.save(plugins / "saved"), run.algorithm.optimizers[1].state_dict()
    assert second["ensemble_loss"] < first["ensemble_loss"] - 0.5
    with pk.Trainer.restore(path) as again:
        torch.testing.assert_close(again.algorithm.optimizers[1].state_dict(), expected)


class WithHeads(PPO):
    name = "heads"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        setattr(self, self.name, {"a": [nn.Linear(1, 1)], "size": 1})


def test_modules_in_dicts_are_saved_and_state_that_nothing_claims_is_an_error(
    tmp_path, monkeypatch
):
    top = experiment(run=WithHeads, stop={"timesteps_total": 10**6}, **SMALL_PPO)
    with pk.Trainer(top, seed=0, local_dir=tmp_path / "runs") as run:
        run.step()
        nn.init.constant_(run.algorithm.heads["a"][0].bias, 3)
        path = run.save(tmp_path / "saved")
    with pk.Trainer.restore(path, overrides={"run": WithHeads}) as again:
        assert again.algorithm.heads["a"][0].bias == 3
    monkeypatch.setattr(WithHeads, "name", "renamed")
    with pytest.raises(InputError, match=r"holds state for heads\.a\.0"):
        pk.Trainer(top, seed=0, local_dir=tmp_path / "runs", resume=True)
    with pytest.raises(InputError, match=r"holds state for heads\.a\.0"):
        pk.Trainer.restore(path, overrides={"run": WithHeads})


def test_restore_may_turn_a_part_off(tmp_path, capsys):
    with trainer("PPO", curiosity={}) as run:
        run.step()
        path = run.save(tmp_path)
    with pk.Trainer.restore(path, overrides={"config.curiosity": None}) as again:
        assert again.step()["training_iteration"] == 2
    assert "no use for the checkpoint's _curiosity" in capsys.readouterr().err


def test_a_field_that_is_declared_again_keeps_its_marks():
    class Config(PPOConfig):
        normalize_values: bool = True
        muon: bool = True

    assert "normalize_values" in fixed_options(Config)
    assert added_options(Config)["muon"] is False


def file_for(folder, run):
    return write_experiments(
        folder, a=experiment(run=run, stop={"training_iteration": 1}, **SMALL_PPO)
    )


def test_check_shows_a_wrong_shape_in_the_users_file(plugins, cli):
    text = cli("check", "-f", file_for(plugins, "WrongShape"), status=2).stderr
    assert "WrongShape fails in a small update" in text
    assert "size mismatch" in text
    assert "mistakes.py" in text.replace("\n", "").rpartition("File ")[2]
    assert text.count("File ") <= 4


def test_check_names_a_forgotten_module(plugins, cli):
    assert "`head`" in cli("check", "-f", file_for(plugins, "ForgottenHead"), status=2).stderr


def test_a_breakpoint_opens_in_process_and_nowhere_else(plugins, cli, monkeypatch):
    opened, file = [], file_for(plugins, "Paused")
    monkeypatch.setattr("pdb.set_trace", lambda: opened.append(sys._getframe(1).f_code.co_qualname))
    monkeypatch.setattr(sys, "breakpointhook", sys.__breakpointhook__)
    monkeypatch.setenv("PYTHONBREAKPOINT", "")
    cli("check", "-f", file)
    assert opened == []
    cli("train", "-f", file, "--in-process", "--local-dir", plugins / "runs")
    assert opened == ["Paused.loss"] * 2

    monkeypatch.setenv("PYTHONBREAKPOINT", "ray.util.rpdb.set_trace")  # As in Ray's workers.
    monkeypatch.setattr(sys, "breakpointhook", lambda: opened.append("remote"))
    with trainer("Paused") as run:
        run.step()
    assert len(opened) == 2
