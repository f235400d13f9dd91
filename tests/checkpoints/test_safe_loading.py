"""Opening someone else's run executes none of their code, and release 1's state still opens."""

import collections
import contextlib
import importlib
import io
import pickle
import random
import shutil
import sys
from pathlib import Path

import lz4.frame
import numpy as np
import pytest
import torch
from helpers import DATA, SMALL_PPO, Loop, make_trial, save, saved_and_loaded, write
from untrusted import Touch, write_module

from procgen_kit.checkpoints import safe_pickle
from procgen_kit.checkpoints.checkpoint import Checkpoint, DamagedError, Snapshot, write_checkpoint
from procgen_kit.errors import InputError, RunError
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.loading.stored import stored_trial
from procgen_kit.plugins import registry
from procgen_kit.plugins.env_lookup import find_env
from procgen_kit.plugins.workspace import DEFAULT, around

STATES = DATA / "states_1"


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch, tmp_path):
    """Forget the workspaces and modules of other tests, and afterwards those of this one."""
    monkeypatch.setattr(sys, "path", [p for p in sys.path if not p.endswith("my workspace")])
    monkeypatch.setattr(safe_pickle, "_registered", {})
    yield
    for name in ("sent", "sent.run", "mine", "mine.zoo", "tallies"):
        sys.modules.pop(name, None)


def written(folder, state=None, buffers=None, experiment=None):
    folder.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(RunError):
        write_checkpoint(
            folder, "a", experiment or {}, {}, Snapshot({}, state or {}, buffers or {})
        )
    return Checkpoint.open(folder)


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, list | tuple | collections.deque):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert getattr(found, "dtype", None) == getattr(expected, "dtype", None)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("part", ["state", "buffers"])
def test_a_checkpoint_runs_no_code(part, tmp_path):
    checkpoint = written(tmp_path / "checkpoint_1", **{part: {"a": [Touch(tmp_path / "ran")]}})
    with pytest.raises(InputError, match=rf"{part}\.pt.*Path\.touch.*not plain data") as caught:
        checkpoint.snapshot()
    assert not isinstance(
        caught.value, DamagedError
    )  # Which would pass for a reason to start anew.
    assert not (tmp_path / "ran").exists()


def reference_to(module, name):
    return b"\x80\x04c" + f"{module}\n{name}\n".encode() + b"."


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("builtins", "getattr"),
        ("builtins", "eval"),
        ("functools", "partial"),
        ("numpy", "load"),
        ("numpy", "memmap"),
        ("torch", "load"),
        ("torch", "hub.load"),
        ("collections", "OrderedDict.__init__"),
        ("procgen_kit.datasets.dataset", "Dataset"),
        ("algorithms.policy_gradient.ppo", "torch.jit.ScriptModule"),
        ("algorithms.policy_gradient.ppo", "register_algorithm"),
        ("algorithms.policy_gradient.ppo", "PPO.learn"),
        ("sent.helper", "Thing"),
    ],
)
def test_a_pickle_reaches_only_data_types(module, name, workspace):
    write_module(workspace / "sent/helper.py", workspace / "ran")
    with pytest.raises(InputError, match="not plain data"):
        safe_pickle.loads(reference_to(module, name))
    assert not (workspace / "ran").exists()


def test_no_other_loader_is_reached_through_torch(tmp_path):
    def saved(value, **options):
        torch.save(value, stream := io.BytesIO(), **options)
        return stream.getvalue()

    old_format = saved(Touch(tmp_path / "ran"), _use_new_zipfile_serialization=False)

    class Nested:
        def __reduce__(self):
            return torch.storage._load_from_bytes, (old_format,)

    with pytest.raises(pickle.UnpicklingError):
        safe_pickle.loads(pickle.dumps(Nested()))
    assert not (tmp_path / "ran").exists()
    assert safe_pickle.loads(pickle.dumps(torch.arange(3))).tolist() == [0, 1, 2]
    program = torch.jit.trace(torch.nn.Identity(), torch.ones(1)).save_to_buffer()
    for data in (old_format, program):
        with pytest.raises(InputError, match="not a training state"):
            safe_pickle.load(io.BytesIO(data))


def test_ordinary_values_come_back(tmp_path):
    values = {
        "arrays": [np.arange(6).reshape(2, 3)[:, ::2], np.array([None, "a"]), np.float32(2)],
        "tensors": [torch.ones(2, dtype=torch.uint16), torch.float16, torch.Size([1])],
        "plain": [{1}, 2j, range(3), b"a", Path("a"), collections.Counter("aab"), np.int8],
        "groups": collections.defaultdict(list, a=[collections.deque([1], 5)]),
    }
    generators = [np.random.default_rng(1), np.random.RandomState(1), random.Random(1)]
    state = {"values": values, "generators": generators, "layer": torch.nn.Linear(1, 1)}
    write_checkpoint(tmp_path / "a", "a", {}, {}, Snapshot({}, state))
    found = Checkpoint.open(tmp_path / "a").snapshot().state
    assert_same(found["values"], values)
    assert [each.random() for each in found["generators"]] == [each.random() for each in generators]
    assert found["layer"].weight.equal(state["layer"].weight)


KEEPER = """
    import argparse, dataclasses, enum
    from tallies import Tally
    from algorithms.examples.random_policy import RandomPolicy
    from procgen_kit.api import register_algorithm, register_saved_types

    class Phase(enum.Enum):
        LATE = 1

    @register_algorithm("Keeper")
    class Keeper(RandomPolicy):
        saved_attributes = ("notes",)

        @dataclasses.dataclass
        class Note:
            steps: int

        def learn(self, batch):
            self.notes = [Phase.LATE, self.Note(batch.size), Tally(3), {more}]
            return {{}}
"""


def keeper(workspace, more="None"):
    write(workspace / "tallies.py", "import typing\nclass Tally(typing.NamedTuple): count: int")
    write(workspace / "algorithms/keeper.py", KEEPER.format(more=more))
    loop = Loop(make_trial(run="Keeper", train_batch_size=4, num_envs_per_env_runner=1))
    loop.train()
    return loop


def test_a_workspaces_own_classes_need_no_registering(workspace):
    loop = keeper(workspace)
    assert (
        saved_and_loaded(loop, workspace / "a").state["algorithm"]["notes"] == loop.algorithm.notes
    )


def test_another_packages_class_stops_the_first_save_and_nothing_is_lost(workspace):
    loop = keeper(workspace, "argparse.Namespace(best=7)")
    with pytest.raises(RunError, match=r"holds argparse\.Namespace.*register_saved_types"):
        saved_and_loaded(loop, workspace / "a")
    with pytest.raises(InputError, match=r"argparse\.Namespace"):
        Checkpoint.open(workspace / "a").snapshot()
    plugin = sys.modules["algorithms.keeper"]
    plugin.register_saved_types(plugin.argparse.Namespace)
    assert Checkpoint.open(workspace / "a").snapshot().state["algorithm"]["notes"][-1].best == 7
    saved_and_loaded(loop, workspace / "b")


@pytest.mark.parametrize("folder", sorted(STATES.iterdir()), ids=lambda folder: folder.name)
def test_release_1_state_opens_whole(folder):
    snapshot = Checkpoint.open(folder).snapshot()
    assert_same(snapshot.state, torch.load(folder / "training_state.pt", weights_only=False))
    for file in folder.glob("buffers.*"):
        stream = io.BytesIO(lz4.frame.decompress(file.read_bytes()))
        assert_same(snapshot.buffers, torch.load(stream, weights_only=False))
    if data := snapshot.state.get("rllib"):
        assert_same(safe_pickle.loads(data), pickle.loads(data))


@pytest.mark.parametrize("name", ["dqn_prioritized", "league", "ppg", "ppo_rnd", "ucb_drac"])
def test_release_1_state_trains_on(name):
    checkpoint = Checkpoint.open(STATES / name)
    snapshot = checkpoint.snapshot()
    loop = Loop(stored_trial(name, checkpoint.description.experiment))
    stored = snapshot.state["algorithm"] | snapshot.buffers
    loop.policy.load_state_dict(snapshot.weights)
    loop.algorithm._restore(stored)
    assert stored.keys() <= (loop.algorithm._state() | loop.algorithm._buffers()).keys()
    loop.timesteps = checkpoint.description.result["timesteps_total"]
    losses = [value for key, value in loop.train().items() if key.endswith("loss")]
    assert losses
    assert np.isfinite(losses).all()


@pytest.mark.parametrize("is_package", [False, True])
@pytest.mark.parametrize("env", ["sent.run.helper:CartPole-v1", "pettingzoo/sent.run.helper"])
def test_a_file_that_came_with_a_run_is_not_imported(env, is_package, workspace):
    for file in ("run/helper.py", *["__init__.py", "run/__init__.py"] * is_package):
        write_module(workspace / "sent" / file, workspace / "ran")
    experiment = make_trial(**SMALL_PPO).to_dict() | {"env": env}
    checkpoint = written(workspace / "sent/run/checkpoint_1", experiment=experiment)
    importlib.invalidate_caches()
    with pytest.raises(InputError, match="code that comes with a run is never imported"):
        Rollout.of(checkpoint, {}, 1, 0)
    assert not (workspace / "ran").exists()


@pytest.mark.parametrize("module", ["this", "this.more", "venv.__main__", "sent.helper", "tidy"])
def test_nor_is_a_module_that_is_no_env(module, workspace):
    write_module(workspace / "sent/helper.py", workspace / "ran")
    write(workspace / "tidy.py", "raise SystemExit")
    with pytest.raises(InputError, match="was not imported"):
        find_env(f"{module}:CartPole-v1")
    assert module not in sys.modules


@pytest.mark.parametrize("module", ["mine.zoo", "envs.more.zoo"])
def test_the_users_own_modules_are(module, workspace):
    write(workspace / "mine/__init__.py", "")
    write_module(workspace / f"{module.replace('.', '/')}.py", workspace / "ran")
    importlib.invalidate_caches()
    assert find_env(f"{module}:CartPole-v1").name == "CartPole-v1"
    assert (workspace / "ran").exists()


def test_a_run_folder_is_no_workspace_and_holds_no_plug_ins(workspace):
    run = shutil.copytree(next(DATA.glob("format_1/*/PPO*")), workspace / "models/run")
    write_module(run / "envs/helper.py", workspace / "ran")
    registry.load_all("models")
    with pytest.raises(InputError, match="never imported"):
        find_env("models.run.envs.helper:CartPole-v1")
    assert not (workspace / "ran").exists()
    assert around(run) == around(run / "envs") == DEFAULT
    for name in ("run.sh", "train.py", "rollout.py"):
        write(run / name, "")
        write(workspace / name, "")
    assert around(run) == workspace


@pytest.mark.parametrize("key", ["policy_from", "encoder_from"])
def test_weights_are_not_started_from_under_another_activation(key, tmp_path):
    source = {key: str(save(Loop(make_trial(**SMALL_PPO)), tmp_path / "checkpoint_1").folder)}

    def start(activation):
        model = SMALL_PPO["model"] | {"fcnet_activation": activation}
        Loop(make_trial(**SMALL_PPO | source | {"model": model}))

    start("tanh")
    with pytest.raises(InputError, match="trained with `fcnet_activation: tanh`"):
        start("relu")
