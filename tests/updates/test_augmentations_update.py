"""Each augmentation against its definition, and what the learner makes of stacks and sequences."""

import colorsys
import itertools
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import Counting
from on_policy import ENVS, IMAGES, MODEL, PPO, STEPS, build, gray, make_batch, update
from torch.nn import functional

from algorithms.generalization.augmentations import Augmentation, augment, grayscale
from envs.frame_stack import FrameDifference, FrameStack
from procgen_kit.api import FrameStackSpace, InputError

NAMES = get_args(Augmentation)


def noise(*shape):
    torch.manual_seed(0)
    return torch.randint(1, 256, shape, dtype=torch.uint8)


def seeded(function, *arguments, **keywords):
    torch.manual_seed(1)
    return function(*arguments, **keywords)


def inputs_of_the_network(algorithm, batch):
    seen = []
    algorithm.optimizer.step = lambda loss, data, rows=None: seen.append(data)
    algorithm.optimizer.means = lambda: {"kl": 0}
    update(algorithm, batch)
    return seen[0]


@pytest.mark.parametrize(("name", "mode"), [("crop", "edge"), ("translate", "constant")])
@pytest.mark.parametrize("pad", [{}, {"pad": 2}])
def test_a_shift_is_any_window_of_the_padded_frame(name, mode, pad):
    frame, reach = noise(6, 7, 3), pad.get("pad", 4)
    padded = np.pad(frame.numpy(), [(reach, reach), (reach, reach), (0, 0)], mode)
    corners = itertools.product(range(2 * reach + 1), repeat=2)
    windows = {padded[y : y + 6, x : x + 7].tobytes() for y, x in corners}
    found = augment(frame.expand(1000, -1, -1, -1), [name], **pad)
    assert {each.tobytes() for each in found.numpy()} == windows


@pytest.mark.parametrize("name", ["cutout", "cutout_black"])
def test_a_cutout_covers_one_rectangle(name):
    frames = noise(4, 20, 30, 3)
    found, expected = seeded(augment, frames, [name]), frames.clone()
    draws, colours = seeded(lambda: ([torch.rand(4) for _ in range(4)], torch.rand(4, 3) * 256))
    for at, (tall, top, wide, left) in enumerate(torch.stack(draws, 1).tolist()):
        spans = []
        for size, share, place in ((20, tall, top), (30, wide, left)):
            side = size * (0.15 + 0.25 * share)
            start = place * (size - side)
            spans.append(slice(int(np.ceil(start)), int(np.ceil(start + side))))
        expected[at, spans[0], spans[1]] = colours[at].byte() if name == "cutout" else 0
    assert found.equal(expected)


def test_color_scales_and_shifts_each_channel():
    frames = noise(5, 6, 6, 3)
    found = seeded(augment, frames, ["color"])
    gain, level = seeded(torch.rand, 2, 5, 1, 1, 3)
    expected = (frames * (0.6 + 0.8 * gain) + 50 * level - 25).clip(0, 255)
    assert (found + 0.5 - expected).abs().max() < 0.501


def test_color_jitter_agrees_with_colorsys():
    frames = noise(8, 3, 3, 3)
    frames[0], frames[1, 0, 0] = 0, 255
    found, draws = seeded(augment, frames, ["color_jitter"]), seeded(torch.rand, 4, 8)
    for frame, after, (*factors, turn) in zip(frames / 255, found, draws.T.tolist(), strict=True):
        contrast, brightness, saturation = (0.6 + 0.8 * each for each in factors)
        pixels, expected = frame.view(-1, 3), []
        for pixel in (pixels.mean(0) + contrast * (pixels - pixels.mean(0))).clip(0, 1).tolist():
            h, s, v = colorsys.rgb_to_hsv(*pixel)
            hsv = (h + turn) % 1, min(1, s * saturation), min(1, v * brightness)
            expected.append(colorsys.hsv_to_rgb(*hsv))
        assert (after.view(-1, 3) - 255 * torch.tensor(expected)).abs().max() < 0.51


def test_grayscale_is_the_luma():
    frames = noise(2, 4, 5, 3)
    assert grayscale(frames).equal(gray(frames))


def test_random_conv_gives_each_sample_a_kernel():
    frames = noise(3, 4, 5, 3)
    found, kernels = seeded(augment, frames, ["random_conv"]), seeded(torch.randn, 3, 3, 3, 3, 3)
    for frame, kernel, after in zip(frames, kernels, found, strict=True):
        mixed = functional.conv2d(frame.permute(2, 0, 1).float(), kernel, padding="same")
        expected = 255 * (mixed - mixed.min()) / (mixed.max() - mixed.min())
        assert (after.permute(2, 0, 1) - expected).abs().max() < 0.51
    assert not augment(frames * 0, ["random_conv"]).any()


@pytest.mark.parametrize("name", ["flip", "rotate"])
def test_each_flip_and_rotation_is_equally_likely(name):
    frame = noise(3, 3, 3)
    array = frame.numpy()
    views = [array, array[::-1]] if name == "flip" else [np.rot90(array, k) for k in range(4)]
    found = augment(frame.expand(2000, -1, -1, -1), [name]).numpy()
    shares = [(found == view).all((1, 2, 3)).mean() for view in views]
    assert shares == pytest.approx([1 / len(views)] * len(views), abs=0.03)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("channels", [1, 3])
def test_the_frames_of_a_stack_and_the_steps_of_a_sequence_share_a_draw(name, channels):
    frames = noise(1, 8, 8, channels).tile(6, 1, 1, 1)
    sequences = frames[:, None].tile(1, 2, 1, 1, 3)
    found = seeded(augment, sequences, [name], FrameStackSpace((8, 8, 3 * channels), 3))
    alone = seeded(augment, frames, [name])
    assert (found.int() - alone[:, None].tile(1, 2, 1, 1, 3)).abs().max() <= 1
    assert len(alone.unique(dim=0)) > 1 or name == "grayscale"


def test_steps_and_frames_keep_their_order_and_other_arrays_their_values():
    observations = {"image": noise(2, 3, 4, 5, 6), "grid": noise(2, 3, 4, 5)}
    boxes = {
        key: spaces.Box(0, 255, each.shape[2:], np.uint8) for key, each in observations.items()
    }
    found = augment(observations, ["grayscale"], spaces.Dict(boxes))
    assert found["image"].equal(gray(observations["image"].view(2, 3, 4, 5, 2, 3)).flatten(-2))
    assert found["grid"].equal(observations["grid"])
    others = noise(2, 4, 3), noise(2, 4, 4, 3).float()
    torch.testing.assert_close(augment(others, ["color"]), others)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("channels", [1, 3])
def test_frame_differences_are_those_of_the_augmented_frames(name, channels):
    game = Counting([1])
    game.observation_space = spaces.Box(0, 255, (8, 8, channels), np.uint8)
    stack = FrameStack(game, 3)
    env, space = FrameDifference(game, 3), stack.observation_space
    frames = noise(STEPS + 1, ENVS, *space.shape)
    frames[..., :-channels] &= 254  # A difference does not hold the older frames' lowest bits.
    frames[..., :-channels] |= frames[..., -channels:].tile(2) & 1

    config = PPO | {"augmentations": [name]}
    (plain, _), (algorithm, _) = (build("PPO", s, **config) for s in (space, env.observation_space))
    batch = replace(make_batch(plain), observations=frames)
    differences = torch.from_numpy(env.stack(np.split(frames.numpy(), 3, -1)))
    augmented = inputs_of_the_network(plain, batch)["observations"]
    found = inputs_of_the_network(algorithm, replace(batch, observations=differences))
    assert np.array_equal(found["observations"], env.stack(np.split(augmented.numpy(), 3, -1)))


@pytest.mark.parametrize("run", ["DrAC", "PPG"])
def test_with_an_lstm_each_sequence_gets_one_crop(run):
    model = MODEL | {"use_lstm": True, "lstm_cell_size": 2, "max_seq_len": 3}
    config = {"aux_augmentations": ["crop"], "aux_interval": 1} if run == "PPG" else {}
    config |= {"model": model, "minibatch_size": 18, "num_envs_per_env_runner": ENVS}
    algorithm, _ = build(run, IMAGES, augmentation_pad=1, **PPO | config)
    batch = make_batch(algorithm)
    batch.observations[:] = noise(4, 4, 3)
    batch.extras.update(dict.fromkeys(("state", "next_state"), torch.zeros(STEPS, ENVS, 2, 2, 2)))
    optimizer = algorithm.aux_optimizer if run == "PPG" else algorithm.optimizer
    seen, step = [], optimizer.step
    optimizer.step = lambda loss, data, rows=None: seen.append(data) or step(loss, data, rows)
    update(algorithm, batch)
    frames = seen[0]["observations" if run == "PPG" else "augmented"]["observations"]
    assert frames.shape == (6, 3, 4, 4, 3)
    assert (frames == frames[:, :1]).all()
    assert len(frames.unique(dim=0)) > 1


def test_rotate_refuses_images_that_are_not_square():
    with pytest.raises(InputError, match="rotate needs square images"):
        build("UCB-DrAC", spaces.Box(0, 255, (4, 6, 3), np.uint8), **PPO)
