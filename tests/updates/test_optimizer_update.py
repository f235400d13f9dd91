"""Steps of AdamW and Muon, and the learning rate's schedules, beside their equations."""

import functools
import math

import pytest
import torch
from pydantic import ValidationError
from scripted import STEPS, Script, make_off_policy
from torch import nn

from procgen_kit.api import LearningConfig, Optimizer, Target, independent_samples, value_at

LR = 0.1
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def step(optimizer, gradients):
    def loss(module, _):
        trained = (each for each in module.parameters() if each.requires_grad)
        return sum((each * g).sum() for each, g in zip(trained, gradients, strict=True)), {}

    optimizer.step(loss, torch.zeros(1))


def adam(gradients, epsilon=1e-8):
    """The direction of the step after these gradients (Kingma and Ba, 2015)."""
    steps = len(gradients)
    first = sum(0.1 * 0.9**age * g for age, g in enumerate(reversed(gradients)))
    second = sum(0.001 * 0.999**age * g**2 for age, g in enumerate(reversed(gradients)))
    return first / (1 - 0.9**steps) / ((second / (1 - 0.999**steps)).sqrt() + epsilon)


def muon(gradients):
    """Nesterov momentum, with the quintic applied five times to its singular values."""
    momentum = sum(0.9**age * g for age, g in enumerate(reversed(gradients)))
    nesterov = (gradients[-1] + 0.9 * momentum).flatten(1)
    left, values, right = torch.linalg.svd(nesterov / nesterov.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return 0.2 * math.sqrt(max(nesterov.shape)) * (left * values @ right).view_as(momentum)


@pytest.mark.parametrize("clip", [None, 2.5])
def test_adamw_with_the_whole_gradients_norm_clipped(clip):
    torch.manual_seed(0)
    layer, history, norms = nn.Linear(3, 2), [], []
    config = LearningConfig(weight_decay=0.3, adam_epsilon=0.05, grad_clip=clip)
    optimizer = Optimizer(layer, config, LR)
    for scale in (3, 0.2, 1.5):
        before = nn.utils.parameters_to_vector(layer.parameters())
        gradient = scale * torch.randn(8)
        step(optimizer, [gradient[:6].view(2, 3), gradient[6:]])
        norms.append(gradient.norm().item())
        history.append(gradient * min(1, (clip or math.inf) / norms[-1]))
        after = nn.utils.parameters_to_vector(layer.parameters())
        assert_close(after, before - LR * (adam(history, 0.05) + 0.3 * before))
        assert_close(layer.bias.grad, history[-1][6:])
    assert optimizer.means()["grad_norm"] == pytest.approx(sum(norms) / 3)
    assert optimizer.means() == {}


def test_a_zero_gradient_is_clipped_to_zero():
    layer = nn.Linear(3, 2, bias=False)
    step(Optimizer(layer, LearningConfig(grad_clip=1), LR), [torch.zeros(2, 3)])
    assert not layer.weight.grad.any()


def test_muon_trains_matrices_and_kernels_and_adam_the_rest(monkeypatch):
    # It stays in float32 without mixed_precision, on any processor.
    monkeypatch.setattr("procgen_kit.learning.optimizer.has_bfloat16", lambda device: True)
    torch.manual_seed(0)
    wide, tall, narrow = nn.Linear(20, 16), nn.Linear(16, 24), nn.Linear(32, 15)
    kernel, frozen = nn.Conv2d(2, 16, 3), nn.Linear(16, 16).requires_grad_(False)
    network = nn.Sequential(wide, tall, frozen, narrow, kernel)
    parameters = [each for each in network.parameters() if each.requires_grad]
    optimizer, history = Optimizer(network, LearningConfig(muon=True, weight_decay=0.3), LR), []
    for _ in range(3):
        before = [each.detach().clone() for each in parameters]
        history.append(list(map(torch.randn_like, parameters)))
        step(optimizer, history[-1])
        for parameter, old, *gradients in zip(parameters, before, *history, strict=True):
            rule = muon if parameter in {wide.weight, tall.weight, kernel.weight} else adam
            assert_close(parameter.detach(), old - LR * (rule(gradients) + 0.3 * old))
    # Adam can take over from a checkpoint, because its second moment is kept up.
    second = sum(0.001 * 0.999**age * each[0] ** 2 for age, each in enumerate(reversed(history)))
    assert_close(optimizer.state_dict()["state"][0]["exp_avg_sq"], second, atol=0)


def test_muon_makes_no_step_without_a_gradient():
    layer = nn.Linear(16, 16, bias=False)
    before = layer.weight.detach().clone()
    step(Optimizer(layer, LearningConfig(muon=True), LR), [torch.zeros(16, 16)])
    assert layer.weight.equal(before)


class OwnTrain(nn.Linear):
    def train(self, mode=True):
        self.was_told = mode
        return super().train(mode)


@pytest.mark.parametrize("kind", [nn.Linear, OwnTrain])
def test_the_module_is_in_training_mode_only_within_a_step(kind):
    network, modes = nn.Sequential(kind(2, 1)).eval(), []

    def loss(module, inputs):
        modes.append((module[0].training, getattr(module[0], "was_told", True)))
        return module(inputs).mean(), {}

    Optimizer(network, LearningConfig(), LR).step(loss, torch.ones(2, 2))
    assert modes == [(True, True)]
    assert not network[0].training


@pytest.mark.parametrize("micro_batch_size", ["auto", 2])
@pytest.mark.parametrize("rows", [None, torch.tensor([4, 0, 3])])
def test_the_gradient_and_the_errors_are_those_of_the_chosen_rows(rows, micro_batch_size):
    layer, inputs, sizes = nn.Linear(1, 1, bias=False), torch.arange(5.0)[:, None] ** 2, []

    @independent_samples
    def loss(module, samples):
        sizes.append(len(samples))
        return module(samples).mean(), {"errors": samples[:, 0]}

    optimizer = Optimizer(layer, LearningConfig(micro_batch_size=micro_batch_size), LR)
    optimizer.step(loss, inputs, rows)
    sizes.clear()
    errors, chosen = optimizer.step(loss, inputs, rows), inputs if rows is None else inputs[rows]
    assert_close((layer.weight.grad[0], errors), (chosen.mean(0), chosen[:, 0]))
    assert max(sizes) == (len(chosen) if micro_batch_size == "auto" else 2)
    assert sum(sizes) == len(chosen)


def test_a_target_network_takes_no_gradient_and_copies_running_statistics_whole():
    source = nn.BatchNorm1d(1)
    target = Target(source)
    source.weight.data.fill_(5)
    source.running_mean.fill_(3)
    target.follow(0.25)
    assert (target.module.weight.item(), target.module.running_mean.item()) == (2, 3)
    assert not target(torch.ones(2, 1)).requires_grad


POINTS = [[10, 1.0], [30, 5.0], [70, 3.0]]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (2, [2] * 7),
        (POINTS, [1, 1, 2, 5, 4.5, 3, 3]),
        ({"cosine": POINTS}, [1, 1, 3 - math.sqrt(2), 5, 4 + math.sqrt(0.5), 3, 3]),
    ],
)
def test_a_schedule_interpolates_between_its_points_and_holds_beyond_them(schedule, expected):
    schedule = LearningConfig(lr=schedule).lr
    found = [value_at(schedule, at) for at in (5, 10, 15, 30, 40, 70, 99)]
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("schedule", [-0.5, math.inf, [[0, "a"]], [[0, 1], [5, -1]]])
def test_a_schedule_is_finite_and_not_negative(schedule):
    assert LearningConfig(lr=0).lr == 0
    with pytest.raises(ValidationError, match="at least 0"):
        LearningConfig(lr=schedule)


def test_an_optimizers_own_schedule_starts_at_step_zero():
    assert Optimizer(nn.Linear(1, 1), LearningConfig(), [(0, 0.5), (2, 0)]).lr == 0.5


def test_the_learning_rate_follows_its_schedule_and_falls_on_each_plateau():
    plateau = {"patience": 10, "factor": 0.5, "min_factor": 0.2}
    algorithm = make_off_policy("DDPG", lr=[[0, 0.4], [8, 0.0]], lr_on_plateau=plateau)
    returns = {0: -5, 5: -4, 14: -4, 15: -6, 24: -7, 25: -4, 34: -3, 43: -3, 46: -3}
    rates = []
    for timesteps, mean_return in returns.items():
        algorithm._note_return(mean_return, timesteps)
        algorithm._update(Script().batch(torch.zeros(STEPS, 2)), 6)
        rates.append(algorithm.actor_optimizer.lr)
    assert rates == pytest.approx([0.1, 0.1, 0.1, 0.05, 0.05, 0.025, 0.025, 0.025, 0.02])
