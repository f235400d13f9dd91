import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import make_trial
from torch.utils.flop_counter import FlopCounterMode

from procgen_kit.errors import InputError
from procgen_kit.experiment.machine import Machine
from procgen_kit.training.preflight import prepare

FRAMES = spaces.Box(0, 255, (64, 64, 3), np.uint8)


def policy(model, space=FRAMES):
    return make_trial(model=model).make_policy(space, spaces.Discrete(15))


def size(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_impala_cnn_has_the_published_size():
    assert size(policy({"custom_model": "impala_cnn_torch"})) == 626_256


def test_the_compact_impala_cnn_needs_a_fifth_of_the_arithmetic():
    def flops(name):
        encoder = policy({"custom_model": name}).encoder
        with FlopCounterMode(display=False) as counter:
            encoder(torch.zeros(1, *FRAMES.shape, dtype=torch.uint8))
        return counter.get_total_flops()

    assert flops("impala_cnn_compact") / flops("impala_cnn_torch") == pytest.approx(0.2, abs=0.02)


def test_with_global_pooling_the_compact_cnn_sees_a_thing_alike_in_two_places():
    # So large that no feature sees both the thing and the padding at the border.
    frames = torch.zeros(2, 384, 384, 3, dtype=torch.uint8)
    frames[0, 176:180, 176:180] = frames[1, 192:196, 192:196] = 255

    def gap(pooling):
        model = {"custom_model": "impala_cnn_compact", "global_pooling": pooling}
        here, there = policy(model, spaces.Box(0, 255, (384, 384, 3), np.uint8)).encoder(frames)
        return (here - there).abs().max()

    assert gap(True) < 1e-5
    assert gap(False) > 1e-3


COMPACT = {"custom_model": "impala_cnn_compact", "channels": [4, 8]}


def test_the_compact_cnn_takes_its_stride_and_its_blocks_from_its_options():
    def convolutions(**options):
        layers = policy(COMPACT | options).encoder.modules()
        return [(each.out_channels, each.stride[0]) for each in layers if hasattr(each, "groups")]

    assert convolutions() == [(4, 2), (8, 1), (8, 1), (8, 1)]
    assert convolutions(strided=False, num_blocks=[1, 0]) == [(4, 1), (4, 1), (4, 1), (8, 1)]
    with pytest.raises(InputError, match="an entry for each of 2 stages"):
        convolutions(num_blocks=[1])


def test_feature_rms_bounds_the_features_however_the_weights_grow():
    encoder = policy(COMPACT | {"feature_rms": 0.25}).encoder
    for parameter in encoder.parameters():
        parameter.data *= 3
    features = encoder(torch.randint(256, (3, *FRAMES.shape), dtype=torch.uint8))
    assert features.square().mean(1).sqrt().tolist() == pytest.approx([0.25] * 3)


@pytest.mark.parametrize("shape", [(64, 64, 3), (64, 64, 12), (45, 70, 1)])
@pytest.mark.parametrize(
    ("model", "width"),
    [
        ({"custom_model": "impala_cnn_torch", "channels": [4, 8], "hidden_size": 20}, 20),
        ({"custom_model": "impala_cnn_compact", "channels": [4, 8, 6], "hidden_size": 20}, 20),
        (COMPACT | {"strided": False, "num_blocks": [2, 0], "hidden_size": 7}, 7),
        ({"custom_model": "my_vision_network", "custom_model_config": {"hidden_size": 9}}, 9),
        ({"custom_model": "mlp", "fcnet_hiddens": [7, 5]}, 5),
        ({"conv_filters": [[4, [5, 3], 2], [6, 3, [1, 2]]], "head_fcnet_hiddens": [11]}, 11),
        ({"conv_filters": [[4, 8, 99, "same"], [6, 4, 2], [3, 1, 1]]}, 3),
        ({}, 512),
    ],
)
def test_options_shape_the_network(model, width, shape):
    encoder = policy(model, spaces.Box(0, 255, shape, np.uint8)).encoder
    frames = torch.randint(256, (3, *shape), dtype=torch.uint8)
    assert encoder(frames).shape == (3, width)


def test_policy_and_value_share_the_model_for_images_unless_told_otherwise():
    vector = spaces.Box(-1, 1, (4,))
    assert policy({}).value_encoder is None
    assert policy({}, vector).value_encoder is not None
    assert policy({"vf_share_layers": False}).value_encoder is not None
    assert policy({"vf_share_layers": True}, vector).value_encoder is None


@pytest.mark.parametrize(
    ("model", "space", "message"),
    [
        ({"conv_filters": [[4, 8, 8], [4, 9, 1]]}, FRAMES, "layer 2 has a kernel of 9"),
        ({"custom_model": "impala_cnn_torch"}, spaces.Box(-1, 1, (4,)), "needs images"),
    ],
)
def test_a_model_that_does_not_suit_the_env_is_refused(model, space, message):
    with pytest.raises(InputError, match=message):
        policy(model, space)


def test_options_that_the_default_model_cannot_use_get_a_notice():
    (trial,) = prepare(
        [make_trial("procgen_env_wrapper", model={"fcnet_hiddens": [4]})], Machine(2, 0)
    )
    assert "no use for fcnet_hiddens" in trial.notices[-1]
