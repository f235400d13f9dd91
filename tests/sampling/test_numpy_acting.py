"""A plain MLP acts in NumPy exactly as it would in torch, and any other model is left to torch."""

import numpy as np
import pytest
import torch
from torch import nn

import procgen_kit as pk
from procgen_kit.learning.numpy_acting import numpy_act
from procgen_kit.sampling import player
from procgen_kit.trees import to_arrays, tree_map

SEEN = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)


def trainer(**model):
    config = {
        "model": {"custom_model": "mlp", "fcnet_hiddens": [16, 8], **model},
        "num_envs_per_env_runner": 4,
        "train_batch_size": 128,
        "num_epochs": 2,
        "normalize_values": True,
        "lr": 0.01,
    }
    return pk.Trainer({"env": "CartPole-v1", "run": "PPO", "config": config}, seed=0)


@pytest.mark.parametrize("explore", [True, False])
@pytest.mark.parametrize(("activation", "shared"), [("tanh", True), ("relu", False)])
def test_actions_and_records_are_torchs_also_after_an_update(activation, shared, explore):
    with trainer(fcnet_activation=activation, vf_share_layers=shared) as learning:
        policy = learning.algorithm.policy
        act = numpy_act(policy, SEEN, explore)
        learning.step()
    torch.manual_seed(1)
    ours = act(SEEN)
    torch.manual_seed(1)
    theirs = to_arrays(policy.act(torch.tensor(SEEN), explore))
    tree_map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5, strict=True), ours, theirs)


def test_training_goes_through_it_and_learns_the_same(monkeypatch):
    def weights():
        with trainer() as learning:
            learning.step()
            learning.step()
            is_used = learning.loop.runners._sampler.player._numpy_act is not None
            return is_used, learning.loop.policy_weights()

    is_used, ours = weights()
    monkeypatch.setattr(player, "numpy_act", lambda *_: None)
    assert is_used
    torch.testing.assert_close(ours, weights()[1], atol=1e-3, rtol=0)


class Around(nn.Module):
    has_static_graph = True

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 8), function

    def forward(self, seen):
        return self.function(self.layer, seen)


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, seen: layer(seen.clamp(-100, 100)),
        lambda layer, seen: layer(seen) + torch.randn(8),
        lambda layer, seen: layer(seen) if seen.sum() < 1e9 else None,
        lambda layer, seen: [layer(seen), layer(seen).tanh()][0],
        lambda layer, seen: [(hidden := layer(seen)), hidden.tanh()][0],
        lambda layer, seen: nn.functional.linear(seen, layer.weight.data, layer.bias),
        lambda layer, seen: layer(seen).reshape(-1, 4).reshape(-1, 8),
    ],
)
def test_a_model_that_does_more_is_left_to_torch(function):
    with trainer(vf_share_layers=True) as learning:
        policy = learning.algorithm.policy
    policy.encoder = Around(lambda layer, seen: layer(seen).tanh())
    assert numpy_act(policy, SEEN, True)
    policy.encoder = Around(function)
    assert numpy_act(policy, SEEN, True) is None


@pytest.mark.parametrize(
    "alter",
    [
        lambda policy: setattr(policy, "temperature", 0.5),
        lambda policy: setattr(policy, "act", print),
        lambda policy: policy.value_head.register_forward_hook(lambda *_: None),
        lambda policy: policy.encoder.layers[0].register_forward_hook(lambda *_: None),
        lambda policy: setattr(
            policy.encoder, "__class__", type("Own", (type(policy.encoder),), {})
        ),
        lambda policy: setattr(policy, "__class__", type("Own", (type(policy),), {})),
    ],
)
def test_an_altered_policy_is_left_to_torch(alter):
    with trainer() as learning:
        policy = learning.algorithm.policy
    alter(policy)
    assert numpy_act(policy, SEEN, True) is None
