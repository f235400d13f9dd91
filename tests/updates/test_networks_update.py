"""The actor-critic's heads, and the blocks and encoders that networks are built from."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import make_trial
from on_policy import CHOICES, IMAGES, MODEL, TORQUES, VECTORS, build, make_batch, pi, randomize
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from procgen_kit.api import (
    ActorCritic,
    InputError,
    LearningConfig,
    ResidualBlock,
    Task,
    dense_layers,
    xavier_init,
)
from procgen_kit.learning.encoders import ChannelsLast, encoder_per_image, image_model


def actor_critic(make_model, observed=VECTORS, acted=CHOICES, share_layers=None, **model):
    task = Task(observed, acted, lambda *_: make_model())
    return ActorCritic(make_trial(model=model).config, task, share_layers=share_layers)


def test_a_new_policy_is_nearly_uniform_or_a_unit_normal():
    net = actor_critic(lambda: nn.Linear(2, 4), acted=TORQUES)
    assert_close(1e4 * net.action_head.weight @ net.action_head.weight.T, torch.eye(2))
    assert net.action_head.bias.tolist() == net.log_std.tolist() == [0, 0]
    assert net.sequence_length == 1


@pytest.mark.parametrize(
    ("observed", "default", "option", "is_shared"),
    [
        (VECTORS, None, None, False),
        (IMAGES, None, None, True),
        (IMAGES, False, None, False),
        (VECTORS, False, True, True),
    ],
)
def test_layers_are_shared_by_option_then_by_default_then_for_images(
    observed, default, option, is_shared
):
    net = actor_critic(
        nn.Flatten if observed is VECTORS else Mean,
        observed,
        CHOICES,
        default,
        vf_share_layers=option,
    )
    assert (net.value_encoder is None) == is_shared


class Mean(nn.Module):
    def forward(self, images):
        return images.float().mean((1, 2))


def test_images_in_another_layout_share_layers_too():
    grey = spaces.Box(0, 1, (8, 8))
    net = actor_critic(lambda: nn.Sequential(ChannelsLast(grey), Mean()), grey)
    assert net.value_encoder is None


@pytest.mark.parametrize(("acted", "width"), [(CHOICES, 3), (TORQUES, 4)])
def test_a_model_with_its_own_heads_gives_the_parameters_and_then_the_value(acted, width):
    model, seen = nn.Linear(2, width + 1), torch.randn(5, 2)
    model.has_heads = True
    net = actor_critic(lambda: model, acted=acted, vf_share_layers=False)
    assert_close(net(seen), (model(seen)[:, :-1], model(seen)[:, -1]))
    assert [p for p in net.parameters() if p.requires_grad] == list(model.parameters())
    assert net.value_encoder is None


@pytest.mark.parametrize("key", ["hl_gauss", "gvf"])
def test_a_model_with_its_own_heads_takes_no_other(key):
    model, config = nn.Linear(2, 4), make_trial(vf_clip_param=None, **{key: {}}).config
    model.has_heads = True
    with pytest.raises(InputError, match=f"{key}: this model has its own heads"):
        ActorCritic(config, Task(VECTORS, CHOICES, lambda *_: model))


@pytest.mark.parametrize("temperature", [1, 2])
def test_acting_records_the_tempered_distribution_and_without_exploring_takes_its_mode(temperature):
    _, net = build("PPO", temperature=temperature)
    seen = torch.randn(200, 2)
    logs = (pi(net, seen).logits / temperature).log_softmax(-1)
    (drawn, extras), (greedy, _) = net.act(seen, True), net.act(seen, False)
    assert_close(extras["log_probs"], logs[range(200), drawn])
    assert_close(extras["values"], net.values(seen))
    assert torch.equal(greedy, logs.argmax(-1))
    assert not torch.equal(drawn, greedy)
    assert net.initial_state(torch.arange(2)) is None


def test_an_algorithm_without_a_temperature_acts_by_its_own_logits():
    net = ActorCritic(LearningConfig(), Task(VECTORS, CHOICES, lambda *_: nn.Linear(2, 4)))
    seen = torch.randn(5, 2)
    assert_close(net.act(seen, True)[1]["action_parameters"], net(seen)[0])


def test_a_sequence_forgets_after_each_end_within_it_and_starts_from_its_recorded_state():
    algorithm, net = build("PPO", model=MODEL | {"use_lstm": True, "lstm_cell_size": 3})
    batch = make_batch(algorithm)
    batch.extras["state"] = batch.extras["next_state"] = torch.randn(6, 3, 2, 2, 3)
    data = net.sequences(batch, 2)
    assert not {"state", "next_state"} & data.keys()
    assert data["observations"]["starts"].nonzero().tolist() == [[4, 1]]
    assert_close(data["observations"]["state"], batch.extras["state"][::2].flatten(0, 1))
    assert_close(net.unroll(data["observations"]), net(data["observations"]))
    assert_close(net.sequences(batch, 9)["actions"], batch.actions.T)


def test_dense_layers_are_orthogonal_with_a_gain_of_root_2():
    first, activation, second, _ = dense_layers(5, [4, 3], "elu")
    assert (type(activation), second.in_features) == (nn.ELU, 4)
    assert_close(first.weight @ first.weight.T, 2 * torch.eye(4))
    assert not first.bias.any()


def test_xavier_weights_are_uniform_within_the_root_of_6_over_both_fans():
    network = nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Linear(100, 50))
    xavier_init(network)
    for layer, fans in ((network[0], 9 * 24), (network[2], 150)):
        assert layer.weight.abs().max().item() == pytest.approx(math.sqrt(6 / fans), rel=0.03)
        assert not layer.bias.any()


@pytest.mark.parametrize("normalization", ["none", "batch", "group"])
def test_a_residual_block_adds_two_preactivated_convolutions(normalization):
    torch.manual_seed(0)
    block, images = ResidualBlock(2, normalization), torch.randn(3, 2, 4, 4)
    randomize(block)
    assert len(block.norms) == (0 if normalization == "none" else 2)
    change = images
    for at, layer in enumerate((block.first, block.second)):
        if normalization != "none":
            axes, norm = (0, 2, 3) if normalization == "batch" else (1, 2, 3), block.norms[at]
            variance, mean = torch.var_mean(change, axes, correction=0, keepdim=True)
            change = (change - mean) / (variance + 1e-5).sqrt()
            change = change * norm.weight[:, None, None] + norm.bias[:, None, None]
        change = functional.conv2d(change.relu(), layer.weight, layer.bias, padding=1)
    assert_close(block(images), images + change, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("shape", "high", "dtype", "divisor"),
    [
        ((8, 9, 3), 255, np.uint8, 1),
        ((8, 9, 3), 255, np.float32, 255),
        ((3, 8, 9), 255, np.uint8, 1),
        ((3, 8, 9), 2, np.float32, 1),
    ],
)
def test_an_image_model_gets_channels_last_and_floats_up_to_255_scaled(shape, high, dtype, divisor):
    space, given = spaces.Box(0, high, shape, dtype, seed=0), []
    make = image_model(lambda part: given.append(part) or nn.Identity())
    encoder, images = encoder_per_image(space, make, None), torch.tensor(space.sample()[None])
    expected = images.permute(0, 2, 3, 1) if shape[0] == 3 else images
    assert_close(encoder(images).float(), expected / divisor)
    assert given == [spaces.Box(0, high // divisor, (8, 9, 3), dtype)]
    assert make.is_image_model


def test_stacked_frames_become_channels_with_the_widest_of_their_bounds():
    high = np.float32([2, 3])[:, None, None, None] * np.ones((2, 8, 9, 3), np.float32)
    given = []
    encoder_per_image(spaces.Box(-high, high), lambda part: given.append(part) or Mean(), None)
    assert given == [spaces.Box(-3, 3, (8, 9, 6))]


def test_a_model_of_images_that_need_no_change_is_not_wrapped():
    model = Mean()
    assert (
        encoder_per_image(spaces.Box(0, 255, (8, 9, 3), np.uint8), lambda _: model, None) is model
    )


class Joined(nn.Module):
    def forward(self, parts):
        return torch.cat(parts, 1)


@pytest.mark.parametrize("kinds", ["v", "i", "ii", "viv"])
def test_each_image_is_encoded_apart_and_one_dense_layer_joins_several_parts(kinds):
    image = spaces.Box(-1, 1, (8, 8, 3))
    space = spaces.Tuple([image if kind == "i" else VECTORS for kind in kinds])
    encoder = encoder_per_image(space, lambda _: Mean(), lambda _: Joined())
    parts = tuple(torch.randn(4, *part.shape) for part in space)
    features = [part.mean((1, 2)) for part in parts if part.ndim == 4]
    expected = torch.cat(features + [part for part in parts if part.ndim == 2], 1)
    if len(kinds) > 1:
        expected = encoder.joint[0](expected).relu()
        assert expected.shape == (4, 256)
    assert_close(encoder(parts), expected)
    assert encoder.training
