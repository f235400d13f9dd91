"""`TFModelV2` models from 2020, unchanged, on TensorFlow. These need the tensorflow extra."""

import copy
import importlib.util
import json
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    SMALL_PPO,
    Loop,
    experiment,
    kit,
    make_trial,
    run,
    save,
    write,
    write_experiments,
)

import procgen_kit as pk
from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.cli.export import export
from procgen_kit.errors import InputError
from procgen_kit.plugins import registry
from procgen_kit.plugins.old_tensorflow import import_tensorflow

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("tf_keras"), reason="needs tf-keras")

HEADER = """
    from ray.rllib.models import ModelCatalog
    from ray.rllib.models.tf.misc import get_activation_fn, normc_initializer
    from ray.rllib.models.tf.tf_modelv2 import TFModelV2
    from ray.rllib.utils.framework import try_import_tf

    tf = try_import_tf()
"""
CONVOLUTIONAL = """
    class Convolutional(TFModelV2):
        def __init__(self, obs_space, action_space, num_outputs, model_config, name):
            super().__init__(obs_space, action_space, num_outputs, model_config, name)
            width, layers = model_config["custom_options"]["width"], tf.keras.layers
            frames = layers.Input(shape=obs_space.shape, name="frames")
            x = tf.cast(frames, tf.float32) / 255.0
            x = layers.Conv2D(width, 8, 8, activation=get_activation_fn("tanh"))(x)
            assert x.get_shape()[-1].value == width
            x = x + layers.Conv2D(width, 3, padding="same")(tf.nn.relu(x))
            x = tf.reshape(x, [-1, 64 * width])
            logits = layers.Dense(num_outputs, kernel_initializer=normc_initializer(0.1))(x)
            self.network = tf.keras.Model(frames, [logits, layers.Dense(1)(x)])
            self.register_variables(self.network.variables)

        def forward(self, input_dict, state, seq_lens):
            logits, self._value = self.network(input_dict["obs"])
            return logits, state

        def value_function(self):
            return tf.reshape(self._value, [-1])

    ModelCatalog.register_custom_model("convolutional", Convolutional)
"""
DENSE = """
    class Dense(TFModelV2):
        def __init__(self, obs_space, action_space, num_outputs, model_config, name):
            super().__init__(obs_space, action_space, num_outputs, model_config, name)
            self.last = tf.keras.layers.Dense(num_outputs + 1)

        def features(self, input_dict):
            return input_dict["obs_flat"]

        def forward(self, input_dict, state, seq_lens):
            self.outputs = self.last(self.features(input_dict))
            return self.outputs[:, 1:], state

        def value_function(self):
            return self.outputs[:, 0]

    class Mine(Dense):
        {}

    ModelCatalog.register_custom_model("mine", Mine)
"""
COINRUN = SMALL_PPO | {
    "env_config": {"env_name": "coinrun", "num_levels": 1},
    "train_batch_size": 64,
    "minibatch_size": 64,
    "lr": 0.01,
    "model": {"custom_model": "convolutional", "custom_options": {"width": 2}},
}


@pytest.fixture
def fork(workspace):
    write(workspace / "models/convolutional.py", HEADER + CONVOLUTIONAL)
    return workspace


def dense_trial(workspace, body, env="CartPole-v1", header=HEADER, **config):
    """A trial of a subclass of `Dense`. `body` is indented as a method in this file's tests is."""
    write(workspace / "models/mine.py", header + DENSE.format(body.strip()))
    return make_trial(env, **SMALL_PPO | {"model": {"custom_model": "mine"}} | config)


def weights(policy):
    return torch.cat([each.flatten() for each in policy.state_dict().values()])


@pytest.mark.parametrize("micro_batch_size", [64, 16])
def test_ppos_gradient_is_the_one_that_tensorflow_computes_alone(fork, micro_batch_size):
    config = {"clip_param": 0.2, "vf_clip_param": None, "vf_loss_coeff": 0.5, "kl_coeff": 0}
    config |= {"entropy_coeff": 0.1, "micro_batch_size": micro_batch_size}
    loop = Loop(make_trial("procgen_env_wrapper", **COINRUN | config))
    data = loop.algorithm.prepare(loop.sample().batch)
    data["advantages"], data["targets"] = torch.randn(2, 64)
    loop.algorithm.optimizer.lr = 0.002
    loop.algorithm.optimizer.step(loop.algorithm.loss, data)  # So that the ratios are not all 1.

    tf, encoder = import_tensorflow(), loop.policy.encoder
    network = copy.deepcopy(encoder.traced).model.network  # Built anew, and called as Keras alone.
    network.set_weights([each.detach().numpy() for each in encoder.parameters()])
    given = {name: each.numpy() for name, each in data.items()}
    with tf.GradientTape() as tape:
        logits, values = network(given["observations"].astype(np.float32))
        log_probs = tf.nn.log_softmax(logits)
        ratio = tf.exp(tf.gather(log_probs, given["actions"], batch_dims=1) - given["log_probs"])
        clipped = tf.clip_by_value(ratio, 0.8, 1.2)
        gain = tf.minimum(ratio * given["advantages"], clipped * given["advantages"])
        entropy = -tf.reduce_sum(tf.exp(log_probs) * log_probs, 1)
        loss = tf.reduce_mean(0.5 * (values[:, 0] - given["targets"]) ** 2 - gain - 0.1 * entropy)
    expected = tape.gradient(loss, network.trainable_variables)

    loop.algorithm.optimizer.step(loop.algorithm.loss, data)
    assert not any(each.obstacle for each in loop.algorithm.optimizer._planners.values())
    assert len(expected) == 8
    for parameter, gradient in zip(encoder.parameters(), expected, strict=True):
        assert np.abs(gradient).max() > 1e-3
        np.testing.assert_allclose(parameter.grad, gradient, rtol=1e-4, atol=1e-6)


def test_a_large_minibatch_is_cut_by_the_size_of_tensorflows_activations(fork):
    loop = Loop(make_trial("procgen_env_wrapper", **COINRUN))
    loop.train()
    (planner,) = loop.algorithm.optimizer._planners.values()
    assert planner.plan(4096).micro_batch_size == 512  # 40 MB, at about 50 kB for each sample.


def test_it_is_seeded_saved_resumed_played_and_exported(fork, tmp_path):
    document = experiment("procgen_env_wrapper", **COINRUN)
    with pk.Trainer(document, seed=1) as trainer, pk.Trainer(document, seed=1) as twin:
        start = weights(trainer.agent.policy)
        trainer.step(), twin.step()
        learned, path = weights(trainer.agent.policy), trainer.save(tmp_path / "saved")
        assert torch.equal(learned, weights(twin.agent.policy))
        assert (learned - start).abs().max() > 0.005
        frames = np.random.default_rng(0).integers(256, size=(3, 64, 64, 3), dtype=np.uint8)
        logits = trainer.agent.inspect(frames).action_parameters
    with pk.Trainer.restore(path) as resumed:
        assert torch.equal(weights(resumed.agent.policy), learned)
        assert resumed.step()["timesteps_total"] == 128
        assert 0 < (weights(resumed.agent.policy) - learned).abs().max() < 0.011

    agent = pk.load_agent(path)
    np.testing.assert_array_equal(agent.inspect(frames).action_parameters, logits)
    checkpoint = Checkpoint.open(path)
    export(checkpoint, tmp_path / "exported")
    served = import_tensorflow().saved_model.load(str(tmp_path / "exported"))
    np.testing.assert_allclose(served.serve(frames), logits, atol=1e-5)
    if importlib.util.find_spec("onnx"):
        with pytest.raises(InputError, match="SavedModel"):
            export(checkpoint, tmp_path / "policy.onnx")


def test_the_model_gives_the_deviations_of_continuous_actions_too(workspace):
    loop = Loop(dense_trial(workspace, "pass", "Pendulum-v1"))
    loop.train()
    _, bias = loop.policy.encoder.parameters()
    assert (len(bias), bool(bias.all())) == (3, True)  # The value, mean and log deviation moved.


def test_a_keras_3_model_trains_in_the_same_process(fork):
    keras_3 = {"model": {"custom_model": "impala_cnn_keras", "channels": [1], "hidden_size": 4}}
    loops = [Loop(make_trial("procgen_env_wrapper", **COINRUN | each)) for each in ({}, keras_3)]
    assert all(loop.train()["grad_norm"] > 0 for loop in loops)


@pytest.mark.filterwarnings("ignore:`(tf.layers|layer.updates)")
def test_batch_normalization_is_updated_only_while_learning_and_is_saved(workspace, tmp_path):
    body = """
        def features(self, input_dict):
            with tf.variable_scope("mine", reuse=tf.AUTO_REUSE):
                hidden = tf.layers.dense(input_dict["obs"] + 5, 3, name="hidden")
                return tf.layers.batch_normalization(
                    hidden, training=input_dict["is_training"], momentum=0.5, name="normal"
                )
    """
    loop = Loop(dense_trial(workspace, body, minibatch_size=256, micro_batch_size=64))
    encoder = loop.policy.encoder
    kernel, bias, *_ = (each.detach().clone() for each in list(encoder.parameters())[2:])
    mean, _ = encoder.buffers()
    data = loop.algorithm.prepare(loop.sample().batch)
    assert (len(list(encoder.parameters())), mean.abs().max()) == (6, 0)
    loop.algorithm.optimizer.step(loop.algorithm.loss, data)
    torch.testing.assert_close(mean, ((data["observations"] + 5) @ kernel + bias).mean(0) / 2)

    loaded = pk.load_agent(save(loop, tmp_path / "checkpoint_1").folder).policy
    torch.testing.assert_close(loaded(data["observations"]), loop.policy(data["observations"]))


def test_noise_is_fresh_and_the_backward_pass_sees_the_forward_passs(workspace):
    body = """
        def features(self, input_dict):
            x = input_dict["obs"]
            noisy = lambda: x + tf.random_normal(tf.shape(x))
            return tf.cond(input_dict["is_training"], noisy, lambda: x)
    """
    encoder = Loop(dense_trial(workspace, body)).policy.encoder
    kernel, zeros = next(encoder.parameters()), torch.zeros(1, 4)
    assert encoder.needs_whole_minibatch
    assert not encoder.eval()(zeros).any()
    first, second = encoder.train()(zeros), encoder(zeros)
    assert not torch.equal(first, second)
    (gradient,) = torch.autograd.grad(first[0, -1], kernel)  # Its first column is the noise.
    torch.testing.assert_close(gradient[:, 0] @ kernel[:, 0], first[0, -1])


def test_a_copy_has_weights_of_its_own(workspace):
    encoder = Loop(dense_trial(workspace, "pass")).policy.encoder
    ones = torch.ones(1, 4)
    before, target = encoder(ones), copy.deepcopy(encoder)
    with torch.no_grad():
        next(encoder.parameters()).mul_(2)
    assert target.traced.model is not encoder.traced.model
    torch.testing.assert_close((target(ones), encoder(ones)), (before, 2 * before))


def test_dict_observations_and_rays_own_network_are_as_in_2020(workspace):
    header = HEADER.replace("tf = try", "tf1, tf, tfv = try")
    header += "    from ray.rllib.models.tf.fcnet_v2 import FullyConnectedNetwork\n"
    header += "    tf1.disable_v2_behavior()\n"
    body = """
        def __init__(self, obs_space, *rest):
            super().__init__(obs_space, *rest)
            assert set(obs_space.original_space) == {"place", "room"}
            self.inner = FullyConnectedNetwork(obs_space, rest[0], 2, rest[2], "inner")
            self.register_variables(self.inner.variables())

        def trainable_variables(self):
            return self.inner.variables()[1:]

        def forward(self, input_dict, state, seq_lens):
            self.room = input_dict["obs"]["room"]
            return self.inner.forward(input_dict, state, seq_lens)

        def value_function(self):
            return self.room[:, 1]
    """
    trial = dense_trial(workspace, body, header=header)
    space = spaces.Dict(place=spaces.Box(0, 1, (2, 2)), room=spaces.Discrete(3, start=1))
    policy = trial.make_policy(space, spaces.Discrete(2))
    _, values = policy({"room": torch.tensor([1, 2, 3]), "place": torch.ones(3, 2, 2)})
    assert values.tolist() == [0, 1, 0]
    assert [each.shape for each in policy.encoder.buffers()] == [(7, 256)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("get_initial_state = lambda self: [0]", "recurrent TFModelV2"),
        ("custom_loss = lambda self, loss, inputs: loss", "Mine.custom_loss would not be called"),
        ("features = lambda self, given: given['prev_actions']", r"prev_actions.*mine.py, line"),
        ("forward = lambda self, given, state, _: (given['obs'], state)", r"give \[batch, 2\]"),
    ],
)
def test_what_cannot_carry_over_is_named(workspace, body, message):
    with pytest.raises(InputError, match=message):
        Loop(dense_trial(workspace, body))


@pytest.mark.parametrize("key", ["mixed_precision", "torch_compile", "cuda_graphs"])
def test_torchs_own_options_are_refused(workspace, key):
    with pytest.raises(InputError, match=f"config.{key}: is for models in torch"):
        dense_trial(workspace, "pass", **{key: True})


@pytest.mark.parametrize("given", [{}, {"vf_share_layers": True}])
def test_the_model_is_told_ppos_vf_share_layers(workspace, given):
    model = Loop(dense_trial(workspace, "pass", **given)).policy.encoder.traced.model
    assert model.model_config["vf_share_layers"] is bool(given)


def test_a_missing_extra_prints_its_install_command(fork, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf_keras", None)
    assert "convolutional" in registry.load_all("models")
    with pytest.raises(InputError, match=r"pip install .*tf-keras"):
        Loop(make_trial("procgen_env_wrapper", **COINRUN))


BESIDE_KERAS_3 = """
    import os, sys
    del os.environ["RLLIB_TEST_NO_TF_IMPORT"]  # As in a user's script.
    os.environ.pop("TF_USE_LEGACY_KERAS", None), os.environ.pop("KERAS_BACKEND", None)
    import gymnasium, torch
    from procgen_kit.loading.trials import resolve_document
    from procgen_kit.plugins import registry

    registry.use_workspace(".")
    registry.require("models", "convolutional")
    assert not {"tensorflow", "tf_keras", "keras"} & set(sys.modules)
    models = {"convolutional": {"width": 2}, "impala_cnn_keras": {"channels": [2]}}
    for name in sys.argv[1:]:
        config = {"model": {"custom_model": name, "custom_model_config": models[name]}}
        document = {"a": {"env": "procgen_env_wrapper", "run": "PPO", "config": config}}
        policy = resolve_document(document, [], [])[0].make_policy(
            gymnasium.spaces.Box(0, 255, (64, 64, 3), "uint8"), gymnasium.spaces.Discrete(3)
        )
        policy(torch.ones(2, 64, 64, 3, dtype=torch.uint8))[1].sum().backward()
        assert next(policy.encoder.parameters()).grad.any()
"""


@pytest.mark.parametrize(
    "order",
    [
        (),
        pytest.param(("convolutional", "impala_cnn_keras"), marks=pytest.mark.slow),
        pytest.param(("impala_cnn_keras", "convolutional"), marks=pytest.mark.slow),
    ],
)
def test_tensorflow_is_imported_only_for_use_and_works_beside_keras_3(fork, order):
    run([sys.executable, write(fork / "script.py", BESIDE_KERAS_3), *order], cwd=fork)


@pytest.mark.ray
@pytest.mark.slow
def test_it_is_graded_with_a_remote_runner(fork):
    document = experiment("procgen_env_wrapper", **COINRUN, num_env_runners=1)
    flags = ["--games", "bigfish", "--steps", 256, "--episodes", 2, "--json", "grade.json"]
    kit("grade", "-f", write_experiments(fork, a=document), *flags, "--local-dir", "out", cwd=fork)
    game = json.loads((fork / "grade.json").read_text())["games"]["bigfish"]
    assert (game["timesteps_total"], game["mean_return"] >= 0) == (256, True)
