import pytest
import torch
from helpers import SMALL_PPO, Loop, make_trial, saved_and_loaded
from torch import nn

from procgen_kit.api import LearningConfig, Optimizer
from procgen_kit.errors import collecting_notices
from procgen_kit.learning import muon


def changes(module, gradients, optimizer=None, **config):
    """Of each parameter, in one step at a rate of 0.1."""
    optimizer = optimizer or Optimizer(module, LearningConfig(**config), 0.1)
    before = [parameter.detach().clone() for parameter in module.parameters()]

    def loss(module, _):
        pairs = zip(module.parameters(), gradients, strict=True)
        return sum((parameter * gradient).sum() for parameter, gradient in pairs), {}

    optimizer.step(loss, torch.zeros(1))
    return [new.detach() - old for new, old in zip(module.parameters(), before, strict=True)]


@pytest.mark.parametrize("mixed_precision", [False, True])
@pytest.mark.parametrize("shape", [(16, 4, 3, 3), (64, 2, 3, 3)])
def test_a_step_is_about_as_long_in_a_weak_direction_as_in_a_strong_one(shape, mixed_precision):
    torch.manual_seed(0)
    layer = nn.Conv2d(shape[1], shape[0], 3, bias=False).to(memory_format=torch.channels_last)
    left, sizes, right = torch.linalg.svd(torch.randn(shape).flatten(1), full_matrices=False)
    gradient = left * torch.logspace(0, -2, len(sizes)) @ right
    (step,) = changes(layer, [gradient.view(shape)], muon=True, mixed_precision=mixed_precision)
    along = (left.T @ -step.flatten(1) @ right.T).diagonal()
    assert 0 < along.max() < 2 * along.min()
    assert float(step.square().mean().sqrt()) == pytest.approx(0.2 * 0.1, rel=0.25)


def test_it_agrees_with_torchs_muon_over_several_steps():
    torch.manual_seed(0)
    layer = nn.Linear(40, 24, bias=False)
    theirs = layer.weight.detach().clone().requires_grad_()
    ours = Optimizer(layer, LearningConfig(muon=True, weight_decay=0.5), 0.1)
    reference = torch.optim.Muon([theirs], 0.1, 0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        theirs.grad = torch.randn_like(theirs)
        changes(layer, [theirs.grad.clone()], ours)
        reference.step()
    torch.testing.assert_close(layer.weight, theirs, atol=3e-3, rtol=0)


def test_biases_and_narrow_layers_stay_with_adam():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 15))
    gradients = list(map(torch.randn_like, network.parameters()))
    plain, mixed = changes(network, gradients), changes(network, gradients, muon=True)
    assert not torch.allclose(plain[0], mixed[0], atol=0.01)
    torch.testing.assert_close(plain[1:], mixed[1:])


def test_no_gradient_makes_no_step():
    assert not muon.direction(torch.zeros(16, 16), torch.zeros(16, 16), torch.float32).any()


def test_adam_can_take_over_from_a_checkpoint(tmp_path):
    config = SMALL_PPO | {"model": {"fcnet_hiddens": [16, 16]}, "lr": 1e-3}
    first, second = (Loop(make_trial(**config, muon=on)) for on in (True, False))
    first.train(20)
    second.algorithm._restore(saved_and_loaded(first, tmp_path / "saved").state["algorithm"])
    weight = second.policy.encoder.layers[2].weight
    still = list(map(torch.zeros_like, second.policy.parameters()))
    before = weight.detach().clone()
    second.algorithm.optimizer.lr = 1e-3
    changes(second.policy, still, second.algorithm.optimizer)
    assert 0 < (weight - before).abs().max() < 3e-3


def test_weights_of_an_unknown_layout_stay_with_adam_and_the_user_is_told():
    network = nn.Sequential(nn.Conv2d(16, 16, 3))
    network.ensemble = nn.Parameter(torch.zeros(16, 16, 16))
    with collecting_notices() as notices:
        assert muon.suited(network) == {network[0].weight}
    assert "stay with Adam" in notices[0]
