"""Models on fused kernels learn what they learn in torch, and leave to torch what is unknown."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import Loop, make_trial
from torch import nn

from procgen_kit import cpu
from procgen_kit.api import FusedSequential, ResidualBlock
from procgen_kit.evaluation.periodic import Evaluator
from procgen_kit.kernels import jit
from procgen_kit.kernels.winograd import Winograd
from procgen_kit.learning.fused import enable_fusion
from procgen_kit.training.learner import Learner

pytestmark = pytest.mark.skipif(not cpu.has_avx2(), reason="the fused kernels need AVX2")

MODELS = {
    "impala_cnn_compact": {"channels": [16, 16], "global_pooling": True},
    "impala_cnn_torch": {"channels": [16], "hidden_size": 8},
    "conv_net": {"conv_filters": [[16, 8, 4], [32, 5, 2], [16, 3, 1]]},
}


@pytest.fixture
def calls(monkeypatch):
    """The batch size of each call of a kernel, with two cores to share the work."""
    sizes, call = [], jit.Compiled.__call__
    monkeypatch.setattr(
        jit.Compiled, "__call__", lambda self, *given: sizes.append(given[0]) or call(self, *given)
    )
    before = cpu.thread_counts()
    cpu.set_thread_counts((2, 1))
    yield sizes
    cpu.set_thread_counts(before)


def one_update(model, fused):
    trial = make_trial(
        "procgen_env_wrapper",
        env_config={"env_name": "starpilot"},
        model={"custom_model": model, "custom_model_config": MODELS[model]},
        num_envs_per_env_runner=16,
        train_batch_size=48,
        minibatch_size=48,
        num_epochs=1,
        fused_kernels=fused,
    )
    loop = Loop(trial)
    metrics = loop.train()
    return metrics, torch.cat([each.grad.flatten() for each in loop.policy.parameters()])


@pytest.mark.parametrize("model", MODELS)
def test_ppo_takes_the_same_step_as_in_torch(model, calls):
    wanted_metrics, wanted = one_update(model, fused=False)
    assert not calls
    metrics, gradient = one_update(model, fused=True)
    assert {8, 24} <= set(calls)  # Acting and learning were each shared between the cores.
    # Rounding moves a few activations across the kink of a ReLU.
    assert (gradient - wanted).norm() < 1e-2 * wanted.norm()
    assert metrics["vf_loss"] == pytest.approx(wanted_metrics["vf_loss"], rel=1e-3)
    assert abs(metrics["kl"]) < 1e-6  # The learner sees the policy that acted.
    assert torch.equal(gradient, one_update(model, fused=True)[1])


def network(*middle):
    torch.manual_seed(0)
    first = [nn.Conv2d(3, 16, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
    return FusedSequential(*first, *middle, nn.ReLU(True), nn.Flatten(), nn.Linear(256, 2))


def frames():
    return torch.randint(256, (16, 8, 8, 3), generator=torch.manual_seed(1), dtype=torch.uint8)


class Doubled(nn.Conv2d):
    def forward(self, images):
        return 2 * super().forward(images)


def hooked(layer):
    layer.register_forward_hook(lambda _, __, output: -output)
    return layer


def with_hooked_block():
    block = ResidualBlock(16)
    hooked(block.second)
    return [block]


@pytest.mark.parametrize(
    "middle",
    [
        lambda: [Doubled(16, 16, 3, padding=1)],
        lambda: [hooked(nn.ReLU())],
        with_hooked_block,
        lambda: [nn.ReLU(), ResidualBlock(16)],
        lambda: [ResidualBlock(16, "group")],
        lambda: [nn.Conv2d(16, 16, 3, padding=2, dilation=2)],
        lambda: [nn.Conv2d(16, 16, 3, padding=1, groups=2)],
        lambda: [nn.Conv2d(16, 16, 3, padding=1, padding_mode="reflect")],
        lambda: [nn.Conv2d(16, 16, 3, padding="same")],
        lambda: [nn.Conv2d(16, 16, 1, bias=False)],
        lambda: [nn.Conv2d(16, 8, 1), nn.Conv2d(8, 16, 1)],
        lambda: [nn.utils.parametrizations.weight_norm(nn.Conv2d(16, 16, 1))],
        lambda: [nn.MaxPool2d(3, 1, 1)],
    ],
)
def test_what_the_kernels_do_not_know_is_left_to_torch(middle, calls):
    layers = network(*middle())
    wanted = layers.encode(frames())
    layers.is_fused = True
    assert torch.equal(layers.encode(frames()), wanted)
    assert not calls


def test_a_gradient_penalty_and_per_sample_gradients_work(calls):
    plain = network(ResidualBlock(16))
    fused = copy.deepcopy(plain)
    assert enable_fusion(fused) == set(fused.parameters())

    def penalty_gradient(layers):
        weights = list(layers.parameters())
        loss = layers.encode(frames(), 0.4, 0.25).square().sum()
        first = torch.autograd.grad(loss, weights, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), weights[0])[0]

    wanted = penalty_gradient(plain)
    assert (penalty_gradient(fused) - wanted).norm() < 1e-3 * wanted.norm()
    assert calls
    each = torch.func.vmap(lambda frame: fused.encode(frame[None])[0])(frames())
    assert torch.allclose(each, plain.encode(frames()), atol=1e-5)


def test_a_tied_weight_has_torchs_gradient_also_with_create_graph(calls):
    block = ResidualBlock(16)
    layers = network(block, block)
    layers[0].requires_grad_(False)

    def gradient(create_graph):
        loss = layers.encode(frames()).square().sum()
        return torch.autograd.grad(loss, block.first.weight, create_graph=create_graph)[0]

    wanted = gradient(False)
    assert enable_fusion(layers)
    for create_graph in (False, True):
        assert (gradient(create_graph) - wanted).norm() < 1e-2 * wanted.norm()
    assert calls


def test_batched_gradients_are_torchs(calls):
    layers = network(ResidualBlock(16))

    def jacobian():
        outputs = layers.encode(frames()).sum(0)
        return torch.autograd.grad(outputs, layers[0].weight, torch.eye(2), is_grads_batched=True)

    (wanted,) = jacobian()
    assert enable_fusion(layers)
    assert (jacobian()[0] - wanted).norm() < 1e-2 * wanted.norm()
    assert calls


def test_a_mean_that_is_a_tensor_is_left_to_torch(calls):
    layers, mean = network(), torch.tensor(0.5, requires_grad=True)
    assert enable_fusion(layers)
    layers.encode(frames(), mean).sum().backward()
    assert mean.grad
    assert not calls


def test_negative_padding_is_torchs_error(calls):
    layers = FusedSequential(nn.Conv2d(3, 16, 1, padding=-1))
    enable_fusion(layers)
    with pytest.raises(RuntimeError, match="negative padding"):
        layers.encode(frames())


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_global_backward_hook_sees_the_convolutions(calls):
    layers, seen = FusedSequential(nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 1)), []
    assert enable_fusion(layers)
    hook = nn.modules.module.register_module_full_backward_pre_hook
    with hook(lambda layer, _: seen.append(layer)):
        layers.encode(frames()).sum().backward()
    assert layers[1] in seen


def test_a_fused_model_uses_torch_on_a_processor_without_avx2(calls, monkeypatch):
    layers = network()
    wanted = layers.encode(frames())
    assert enable_fusion(layers)
    monkeypatch.setattr(cpu, "has_avx2", lambda: False)
    assert torch.equal(pickle.loads(pickle.dumps(layers)).encode(frames()), wanted)
    assert not calls


@pytest.mark.parametrize(("dtype", "torchs_threads"), [(np.uint8, 1), (np.float32, 2)])
def test_torch_keeps_its_threads_if_it_computes_the_convolutions(dtype, torchs_threads, calls):
    trial = make_trial(
        "procgen_env_wrapper",
        env_config={"env_name": "starpilot"},
        model={"custom_model": "conv_net", "custom_model_config": {"conv_filters": [[16, 8, 8]]}},
    )
    cpu.set_thread_counts((2, 2))
    Learner(trial, (Box(0, 255, (16, 16, 3), dtype), Discrete(2)), torch.device("cpu"))
    assert torch.get_num_threads() == torchs_threads


def test_a_model_with_a_hook_on_its_sequential_is_not_counted_as_fused():
    assert not enable_fusion(hooked(network()))


def small_cnn_trial(**config):
    model = {"custom_model": "conv_net", "custom_model_config": {"conv_filters": [[16, 8, 8]]}}
    game = {"env_name": "starpilot"}
    return make_trial("procgen_env_wrapper", env_config=game, model=model, **config)


def test_torch_keeps_its_threads_for_the_convolutions_of_curiosity(calls):
    cpu.set_thread_counts((2, 2))
    spaces = Box(0, 255, (64, 64, 3), np.uint8), Discrete(2)
    Learner(small_cnn_trial(curiosity={}), spaces, torch.device("cpu"))
    assert torch.get_num_threads() == 2


def test_evaluation_during_training_uses_the_kernels(calls):
    trial = small_cnn_trial(evaluation_duration=1, seed=0)
    policy = trial.make_policy(Box(0, 255, (64, 64, 3), np.uint8), Discrete(15))
    assert Evaluator(trial).evaluate(policy.state_dict(), {"training_iteration": 1})
    assert calls


def test_an_evaluation_leaves_no_packed_weights_behind(calls, monkeypatch):
    packed, pack = [], Winograd.pack

    def watched(shape, weight):
        packed.append(weakref.ref(result := pack(shape, weight)))
        return result

    monkeypatch.setattr(Winograd, "pack", staticmethod(watched))
    model = {"custom_model": "impala_cnn_compact", "channels": [16, 16]}
    settings = {"env_config": {"env_name": "starpilot"}, "evaluation_interval": 1}
    trial = make_trial("procgen_env_wrapper", model=model, evaluation_duration=1, **settings)
    Evaluator(trial).evaluate(Loop(trial).policy.state_dict(), {"training_iteration": 1})
    gc.collect()
    assert packed
    assert not any(each() is not None for each in packed)
