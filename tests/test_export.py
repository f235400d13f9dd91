"""Keras models, ONNX and SavedModel. These need the tensorflow and onnx extras."""

import importlib.util
import sys

import numpy as np
import pytest
import torch
from helpers import (
    SMALL_PPO,
    Loop,
    experiment,
    kit,
    make_trial,
    newest_checkpoint,
    results,
    run,
    save,
    write_experiments,
)

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.cli.export import export
from procgen_kit.errors import InputError
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.trees import leaves, take


def needs(*modules):
    is_missing = not all(map(importlib.util.find_spec, modules))
    return pytest.mark.skipif(is_missing, reason=f"needs {' and '.join(modules)}")


def onnx_logits(file, observations):
    import onnxruntime

    session = onnxruntime.InferenceSession(file)
    names = [each.name for each in session.get_inputs()]
    return session.run(
        None, {n: a.numpy() for n, a in zip(names, leaves(observations), strict=True)}
    )[0]


@needs("onnx", "onnxruntime")
@pytest.mark.parametrize(
    ("env", "config"),
    [
        (
            "procgen_env_wrapper",
            {"model": {"custom_model": "impala_cnn_torch", "channels": [4, 4]}},
        ),
        ("Pendulum-v1", {"observation_filter": "MeanStdFilter"}),
        ("MiniGrid-Empty-5x5-v0", {}),
    ],
)
def test_onnx_gives_the_policys_logits(env, config, tmp_path):
    loop = Loop(make_trial(env, **SMALL_PPO | config, lr=0.01))
    loop.train()
    export(save(loop, tmp_path / "checkpoint_1"), tmp_path / "policy.onnx")
    seen = take(loop.sample(2).batch.observations, -1)
    expected = loop.policy(seen)[0].detach().numpy()
    np.testing.assert_allclose(onnx_logits(tmp_path / "policy.onnx", seen), expected, atol=1e-5)
    with pytest.raises(InputError, match="needs a Keras model"):
        export(Checkpoint.open(tmp_path / "checkpoint_1"), tmp_path / "saved")


@needs("keras", "tensorflow", "onnx", "onnxruntime")
@pytest.mark.slow
def test_a_keras_model_trains_resumes_rolls_out_and_exports(tmp_path):
    model = {"custom_model": "impala_cnn_keras", "channels": [4, 4], "hidden_size": 8}
    config = SMALL_PPO | {"model": model, "lr": 0.01, "env_config": {"env_name": "bossfight"}}
    file = write_experiments(tmp_path, a=experiment("procgen_env_wrapper", **config))
    weights = []
    for steps in (256, 512):
        kit(
            "train",
            "-f",
            file,
            "--local-dir",
            tmp_path,
            "--resume",
            "--set",
            f"stop.timesteps_total={steps}",
        )
        checkpoint = Checkpoint.open(newest_checkpoint(tmp_path))
        weights.append(checkpoint.weights()["encoder.weights.0"])
    assert len(results(tmp_path)) == 2
    assert 0 < (weights[1] - weights[0]).abs().max() < 0.03  # Two steps on, not a new start.

    Rollout.of(checkpoint, {}, 1, 0)  # So that the next one's layers get other names.
    rollout = Rollout.of(checkpoint, {}, 1, 0)
    assert np.array_equal(vars(rollout.policy.encoder)["model"].get_weights()[0], weights[1])
    frames = torch.randint(256, (3, 64, 64, 3), dtype=torch.uint8)
    expected = rollout.policy(frames)[0].detach().numpy()
    assert len(list(rollout.play())) == 1

    export(checkpoint, tmp_path / "policy.onnx")
    np.testing.assert_allclose(onnx_logits(tmp_path / "policy.onnx", frames), expected, atol=1e-5)
    kit("export", checkpoint.folder, "--out", tmp_path / "saved")
    np.save(tmp_path / "frames.npy", frames)
    code = "import numpy as n, tensorflow as t; m = t.saved_model.load('saved')"
    run(
        [sys.executable, "-c", f"{code}; n.save('logits', m.serve(n.load('frames.npy')))"],
        cwd=tmp_path,
    )
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), expected, atol=1e-5)


def test_a_missing_extra_prints_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", None)
    with pytest.raises(InputError, match=r"pip install .*keras"):
        Loop(make_trial("procgen_env_wrapper", model={"custom_model": "impala_cnn_keras"}))


@pytest.mark.parametrize(("run", "env"), [("Rainbow", "CartPole-v1"), ("TD3", "Pendulum-v1")])
def test_off_policy_networks_export_too(run, env, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    loop, seen = Loop(make_trial(env, run)), torch.randn(5, 4 if run == "Rainbow" else 3)
    export(save(loop, tmp_path / "saved"), tmp_path / "a.onnx")
    (found,) = runtime.InferenceSession(tmp_path / "a.onnx").run(
        None, {"observations": seen.numpy()}
    )
    torch.testing.assert_close(torch.tensor(found), loop.policy(seen), atol=1e-4, rtol=0)
