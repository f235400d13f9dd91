"""Keras models, ONNX and SavedModel. These need the tensorflow and onnx extras."""

import importlib.util
import json
import re
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    ROOT,
    SMALL_PPO,
    Loop,
    experiment,
    kit,
    make_trial,
    newest_checkpoint,
    results,
    run,
    save,
    write,
    write_experiments,
)

import procgen_kit as pk
from procgen_kit.api import register_env, register_model
from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.cli.export import export
from procgen_kit.errors import InputError, RunError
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
        ["logits"], {"observations": seen.numpy()}
    )
    torch.testing.assert_close(torch.tensor(found), loop.policy(seen), atol=1e-4, rtol=0)


def exported(trial, folder):
    runtime = pytest.importorskip("onnxruntime")
    checkpoint = save(Loop(trial), folder / "checkpoint_1")
    export(checkpoint, folder / "policy.onnx")
    session = runtime.InferenceSession(folder / "policy.onnx")
    facts = json.loads(session.get_modelmeta().custom_metadata_map["procgen_kit"])
    return session, facts, pk.load_agent(checkpoint.folder)


class Panel(gymnasium.Env):
    observation_space = spaces.Dict(
        arm=spaces.Dict(angle=spaces.Box(0, 1, (2,))), actions=spaces.Discrete(3)
    )

    def __init__(self, action_space, mask):
        self.action_space = action_space
        self.info = {} if mask is None else {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], self.info

    def step(self, action):
        seen = {"arm": {"angle": self.np_random.random(2, np.float32)}, "actions": 1}
        return seen, 0.0, False, False, self.info


TINY = {"model": {"fcnet_hiddens": [8]}}
LSTM = {"model": {"fcnet_hiddens": [8], "use_lstm": True, "lstm_cell_size": 4}}
RECURRENT_Q = TINY | {"memory_size": 8, "hiddens": [8]}


@pytest.mark.parametrize(
    ("run", "config", "action_space", "mask", "memories"),
    [
        ("PPO", TINY, spaces.Box(np.float32([2, -9]), np.float32([4, 0])), None, 0),
        ("PPO", TINY, spaces.Box(np.float32([-3e38, 2]), np.float32([3e38, 3e38])), None, 0),
        ("SAC", TINY, spaces.Box(2, 4, (1, 2)), None, 0),
        ("PPO", LSTM, spaces.Discrete(3, start=5), [1, 0, 1], 1),
        ("ACER", TINY, spaces.Discrete(3), [0, 0, 1], 0),
        ("PPO", TINY, spaces.MultiDiscrete([2, 3], start=[1, -1]), [0, 1, 1, 1, 0], 0),
        ("APEX", TINY, spaces.MultiDiscrete([2, 3]), [0, 1, 1, 1, 0], 0),
        ("NGU", RECURRENT_Q, spaces.Discrete(3), [1, 0, 1], 1),
        ("GTrXL", RECURRENT_Q | {"num_layers": 1}, spaces.Discrete(3), None, 2),
    ],
)
def test_an_export_acts_as_the_agent_does(run, config, action_space, mask, memories, tmp_path):
    register_env("panel")(lambda _: Panel(action_space, mask))
    session, facts, agent = exported(make_trial("panel", run, **config), tmp_path)
    names = {"arm.angle", "observations.actions", *(["action_mask"] if mask else [])}
    assert (set(facts["inputs"]), len(facts["memory"])) == (names, memories)
    memory = {
        name: np.full((5, *each["shape"]), each["initial"], each["dtype"])
        for name, each in facts["memory"].items()
    }
    env = agent.make_env(5, seed=0)
    seen, _ = env.reset()
    for _ in range(3):
        feed = {"arm.angle": seen["arm"]["angle"], "observations.actions": seen["actions"]}
        feed |= {"action_mask": seen["action_mask"]} if mask else {}
        logits, actions, *after = session.run(None, feed | memory)
        memory, inspected = dict(zip(memory, after, strict=True)), agent.inspect(seen)
        if memories:
            wanted = inspected.action_parameters if run == "PPO" else inspected.action_values
            np.testing.assert_allclose(logits, wanted, atol=1e-5)
        np.testing.assert_allclose(actions, agent.act(seen, deterministic=True), atol=1e-5)
        assert actions.dtype == action_space.dtype
        seen, *_ = env.step(actions)


def test_the_docs_play_procgen_from_the_metadata_alone(tmp_path, monkeypatch):
    onnx = pytest.importorskip("onnx")
    options = {"env_name": "maze", "reduced_actions": True, "num_frames": 2}
    model = {"custom_model": "impala_cnn_torch", "channels": [2]}
    trial = make_trial("stacked_procgen_env", env_config=options, model=model)
    _, facts, agent = exported(trial, tmp_path)
    assert facts["action_table"] == [1, 3, 4, 5, 7]
    assert [each.version for each in onnx.load(tmp_path / "policy.onnx").opset_import] == [17]

    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)
    exec(code, names := {})
    frames = np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype=np.uint8)
    assert names["act"](frames[0], is_first=True) in facts["action_table"]
    expected = agent.act(np.concatenate(frames, -1)[None], deterministic=True)[0]
    assert names["act"](frames[1], is_first=False) == facts["action_table"][expected]


def test_a_trace_that_fails_only_on_real_observations_is_refused(tmp_path):
    class Branching(torch.nn.Module):
        def forward(self, seen):
            return seen * (1000 if seen[0, 0].item() % 1e-4 > 5e-5 else 1)

    register_model("branching")(lambda *_: Branching())
    with pytest.raises(RunError, match="does not match the policy"):
        exported(make_trial(model={"custom_model": "branching"}), tmp_path)
    assert not (tmp_path / "policy.onnx").exists()


def test_a_missing_workspace_file_is_named(workspace, tmp_path):
    code = """
        from torch import nn
        from procgen_kit.api import register_model
        register_model("own")(lambda space, options: nn.Linear(4, 4))
    """
    file = write(workspace / "models/networks.py", code)
    checkpoint = save(Loop(make_trial(model={"custom_model": "own"})), tmp_path / "checkpoint_1")
    pk.use_workspace(ROOT)
    with pytest.raises(InputError, match="the file in models/ that registers the model 'own'"):
        export(checkpoint, tmp_path / "policy.onnx")
    write(tmp_path / "run.json", json.dumps({"launches": [{"workspace": str(workspace)}]}))
    with pytest.raises(InputError, match=re.escape(str(file))):
        export(checkpoint, tmp_path / "policy.onnx")


@pytest.mark.parametrize("env", ["Pendulum-v1", "gymnasium/Blackjack-v1"])
def test_rllibs_own_policy_takes_the_envs_observations(env, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    from procgen_kit.export.onnx_file import export_onnx
    from procgen_kit.rllib.stock_algorithm import STEPS
    from procgen_kit.rllib.stock_rollout import local_runner

    trial = make_trial(env, "rllib/PPO", **TINY)
    weights = local_runner(trial).module.state_dict() | {STEPS: torch.tensor(0)}
    rollout = Rollout(trial, weights, 1, 0, torch.device("cpu"))
    export_onnx(rollout, tmp_path / "policy.onnx")
    session, space = (
        runtime.InferenceSession(tmp_path / "policy.onnx"),
        rollout.env.observation_space,
    )
    space.seed(0)
    seen = space.sample()
    names = [each.name for each in session.get_inputs()]
    feed = {name: np.asarray(part)[None] for name, part in zip(names, leaves(seen), strict=True)}
    logits, actions = session.run(None, feed)
    flat = torch.tensor(spaces.flatten(space, seen)).float()[None]
    wanted = rollout.policy.forward_inference({"obs": flat})["action_dist_inputs"].detach().numpy()
    np.testing.assert_allclose(logits, wanted, atol=1e-5)
    expected = 2 * wanted[:, :1] if env == "Pendulum-v1" else wanted.argmax(-1)
    np.testing.assert_allclose(actions, expected, atol=1e-5)
