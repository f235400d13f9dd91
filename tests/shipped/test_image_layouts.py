import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from helpers import DATA, make_trial
from torch import nn

import procgen_kit as pk
from procgen_kit.api import InputError
from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.environments.spaces import examples
from procgen_kit.loading.stored import stored_trial
from procgen_kit.trees import to_tensors

STATE = spaces.Box(-1, 1, (2,))


def pixels(*shape, high=255, dtype=np.uint8):
    return spaces.Box(0, high, shape, dtype)


def policy(space, model=None, **config):
    return make_trial(model=model, **config).make_policy(space, spaces.Discrete(2))


def convolutions(module):
    return [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]


def convolved(encoder, observation):
    """Return what the first convolution reads, `[channel, height, width]`, without padding."""
    first = next(m for m in encoder.modules() if isinstance(m, nn.Conv2d | nn.ZeroPad2d))
    seen = []
    first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    encoder(torch.as_tensor(observation)[None])
    return seen[0][0].numpy()


class Camera(gymnasium.Env):
    observation_space, action_space = pixels(10, 12, 3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.integers(256, size=(10, 12, 3), dtype=np.uint8), 0, False, False, {}


def channels_first(env):
    return wrappers.TransformObservation(env, lambda o: o.transpose(2, 0, 1), pixels(3, 10, 12))


def floats(env):
    return wrappers.DtypeObservation(env, np.float32)


def stacked(env):
    return wrappers.FrameStackObservation(env, 4)


grey = wrappers.GrayscaleObservation


@pytest.mark.parametrize("model", [{}, {"custom_model": "impala_cnn_torch", "channels": [2]}])
@pytest.mark.parametrize(
    ("wrap", "planes"),
    [
        (grey, lambda o: o[None]),
        (channels_first, lambda o: o),
        (floats, lambda o: o.transpose(2, 0, 1)),
        (stacked, lambda o: np.concatenate(o.transpose(0, 3, 1, 2))),
        (lambda env: stacked(grey(env)), lambda o: o),
        (lambda env: stacked(grey(env, keep_dim=True)), lambda o: o[..., 0]),
        (lambda env: stacked(channels_first(env)), np.concatenate),
    ],
)
def test_each_layout_is_convolved_as_scaled_planes(wrap, planes, model):
    env = wrap(Camera())
    env.reset(seed=0)
    observation, network = env.step(0)[0], policy(env.observation_space, model)
    assert np.allclose(convolved(network.encoder, observation), planes(observation) / 255)
    assert network.value_encoder is None


def test_filtered_pixels_are_not_scaled_twice():
    space = pixels(8, 8, 1, dtype=np.float32)
    encoder = policy(space, observation_filter="MeanStdFilter").encoder
    assert np.allclose(convolved(encoder, np.ones(space.shape, np.float32)), 1)


@pytest.mark.parametrize(
    ("space", "channels"),
    [
        (pixels(4, 64, 64, 3), 12),
        (pixels(4, 84, 84, high=1, dtype=np.float32), 4),
        (pixels(36, 36, 48), 48),
        (pixels(4, 128), None),
        (pixels(3, 3, 3), None),
        (pixels(19, 19, high=2), None),
        (spaces.Box(-np.inf, np.inf, (40, 40)), None),
    ],
)
def test_what_counts_as_an_image(space, channels):
    layers = convolutions(policy(space, {"head_fcnet_hiddens": []}).encoder)
    assert (layers[0].in_channels if layers else None) == channels


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"custom_model": "conv_net", "conv_filters": [[2, 3, 1]]},
        {"custom_model": "impala_cnn_torch", "channels": [2]},
        {"custom_model": "impala_cnn_compact", "channels": [2]},
        {"custom_model": "my_vision_network", "channels": 2},
        {"custom_model": "resnet", "channels": [2], "blocks": [1]},
    ],
)
def test_each_image_of_a_dict_gets_an_encoder_and_every_part_counts(model):
    torch.manual_seed(0)
    space = spaces.Dict(a=pixels(16, 16, 3), b=spaces.Tuple([STATE, pixels(5, 16, 16)]))
    encoder = policy(space, model).encoder
    assert [convolutions(image)[0].in_channels for image in encoder.images] == [3, 5]
    seen = to_tensors(examples(space, 4))
    seen["a"][1], seen["b"][0][2], seen["b"][1][3] = 200, 1, 200
    blank, *changed = encoder(dict(reversed(seen.items())))
    assert not any(torch.allclose(blank, each) for each in changed)


class CameraAndState(gymnasium.Env):
    """Pays for the exclusive or of a cue in the camera and a cue in the state."""

    observation_space = spaces.Dict(camera=pixels(2, 8, 8), state=STATE)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        lit, side = self.np_random.integers(2, size=2)
        camera, state = np.zeros((2, 8, 8), np.uint8), np.float32([side, 1 - side])
        camera[lit], self.answer = 255, lit ^ side
        self.seen = {"camera": camera, "state": state}
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.answer), True, False, {}


def test_ppo_learns_what_needs_both_the_camera_and_the_state():
    config = {"num_envs_per_env_runner": 32, "train_batch_size": 128, "minibatch_size": 64}
    config |= {"num_epochs": 4, "lr": 1e-3, "model": {"fcnet_hiddens": [16]}}
    experiment = {"env": CameraAndState, "run": "PPO", "stop": {"training_iteration": 8}}
    with pk.Trainer(experiment | {"config": config}, seed=0) as trainer:
        trainer.train()
        assert pk.evaluate(trainer.agent, 32, 0, deterministic=True).mean_return == 1


def test_a_checkpoint_of_release_1_keeps_its_mlp_over_raw_pixels():
    checkpoint = Checkpoint.open(DATA / "flattened_images_1")
    space = spaces.Dict(camera=pixels(8, 8, 1), stack=pixels(2, 8, 8), state=STATE)
    trial = stored_trial("test", checkpoint.description.experiment)
    network = trial.make_policy(space, spaces.Discrete(2))
    network.load_state_dict(checkpoint.weights())
    ones = {key: np.ones((1, *part.shape), part.dtype) for key, part in space.items()}
    assert network(to_tensors(ones))[1].item() == pytest.approx(-0.0784, abs=1e-4)


def test_augmentations_refuse_a_layout_that_they_would_misread():
    from algorithms.generalization.augmentations import require_images

    with pytest.raises(InputError, match="height, width, channel"):
        require_images(pixels(3, 64, 64), "augmentations")
