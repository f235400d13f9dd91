"""A workspace over the shipped library: `init`, `eject`, hidden files and the program's modules."""

import hashlib
import importlib
import json
import pickle
import runpy
import sys
import types

import pytest
from helpers import ROOT, SMALL_PPO, STARTER, experiment, make_trial, write

import procgen_kit as pk
from procgen_kit.api import InputError, ResidualBlock, register_model
from procgen_kit.checkpoints import safe_pickle
from procgen_kit.plugins import copies, registration, registry
from procgen_kit.plugins import workspace as layers
from procgen_kit.plugins.user_callbacks import load_callbacks
from procgen_kit.runs.source_digests import source_digests

KINDS = ("algorithms", "models", "envs")
MODEL = """
    from torch import nn
    from procgen_kit.api import register_model

    @register_model({name})
    def make(space, options):
        return nn.Linear(4, 3)
"""


@pytest.fixture(autouse=True)
def _forget_the_programs_names():
    yield
    for key in [key for key in registration.entries if key[0] is registration.Origin.PROGRAM]:
        del registration.entries[key]


@pytest.fixture
def switch_to(tmp_path):
    """Writes these files into a new workspace before it is used, as a user has them."""

    def switch(files):
        (folder := tmp_path / "mine").mkdir()
        for name, text in files.items():
            write(folder / name, text)
        pk.use_workspace(folder)
        return folder

    return switch


def one_step(env="CartPole-v1", run="PPO", **config):
    small = SMALL_PPO | {"num_envs_per_env_runner": 2, "train_batch_size": 8, "minibatch_size": 8}
    with pk.Trainer(experiment(env, run, **small | config), seed=0) as trainer:
        return trainer.step()["learners"]["default_policy"]


def names():
    return {kind: set(registry.load_all(kind)) for kind in KINDS}


def test_init_writes_a_few_examples_that_work_and_overwrites_nothing(tmp_path, cli):
    cli("init", folder := tmp_path / "new one")
    assert sum(len(file.read_text().splitlines()) for file in folder.rglob("*.py")) < 1000
    assert all(any((folder / package).glob("*.py")) for package in layers.PACKAGES)
    assert "already has" in cli("init", folder, status=2).stderr
    assert layers.around(folder / "experiments") == folder
    pk.use_workspace(folder)
    assert copies.describe_copies() == []
    assert registry.require("models", "my_vision_network").file.is_relative_to(folder)
    model = {"custom_model": "my_vision_network"}
    metrics = one_step("survival_bonus", "ZLossPPO", model=model, preprocessor="MyPreprocessor")
    assert metrics["z_loss"] > 0


def test_every_shipped_name_loads_when_every_shipped_file_is_hidden(switch_to):
    before = names()
    files = [file.relative_to(ROOT) for kind in KINDS for file in (ROOT / kind).rglob("*.py")]
    switch_to(dict.fromkeys(files, "raise RuntimeError('mine')"))
    assert names() == before
    assert one_step("stacked_procgen_env", "DrAC", model={"custom_model": "impala_cnn_tf"})
    with pytest.raises(RuntimeError, match="mine"):
        importlib.import_module("envs.frame_stack")


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("algorithms/__init__.py", "raise RuntimeError"),
        ("algorithms/policy_gradient/__init__.py", "raise RuntimeError"),
        ("algorithms/generalization.py", ""),
        ("algorithms/registry.py", "CUSTOM_ALGORITHMS = None"),
        ("models/mlp/__init__.py", ""),
        ("callbacks.py", "import some_other_library"),
    ],
)
def test_no_other_file_breaks_a_shipped_algorithm(switch_to, file, text):
    switch_to({file: text})
    assert one_step()["total_loss"]
    assert registry.require("algorithms", "custom/CustomRandomAgent")


@pytest.mark.parametrize("name", ['"mlp"', '"ml" + "p"'])
def test_a_hiding_files_names_replace_the_shipped_ones_but_not_their_imports(switch_to, name):
    folder = switch_to({"models/mlp.py": MODEL.format(name=name)})
    assert registry.require("models", "mlp").file == folder / "models/mlp.py"
    assert importlib.import_module("models.mlp").make
    with pk.Trainer(experiment(**SMALL_PPO)) as trainer:
        assert type(trainer.algorithm.policy.encoder).__name__ == "MLP"


def test_check_lists_hiding_files_and_the_copies_that_can_go(switch_to, cli, monkeypatch):
    old = {"models/layers.py": "OLD = 1\n", "models/resnet.py": "OLD = 2\n"}
    old |= {"envs/frame_stack.py": "OLD = 3\n", "models/gone.py": "OLD = 4\n"}
    edited = {"models/mlp.py": "from .layers import OLD\nfrom models.resnet import OLD"}
    same = {"models/default.py": (ROOT / "models/default.py").read_text()}
    folder = switch_to(old | edited | same | {"models/new.py": "from envs.frame_stack import Step"})
    digests = {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in old.items()}
    monkeypatch.setattr(copies, "_RELEASE_1_DIGESTS", write(folder / "a.json", json.dumps(digests)))
    notes = cli("check", "-f", STARTER).stderr.split("Note: ")
    deletable, hiding = ([w for w in note.split() if w.endswith(".py")] for note in notes[1:3])
    assert "unedited" in notes[1]
    assert deletable == ["envs/frame_stack.py", "models/default.py", "models/gone.py"]
    assert hiding == ["models/mlp.py", "models/resnet.py"]


def test_an_ejected_algorithm_trains_beside_the_shipped_one(workspace, cli):
    assert "`run: MyPPO`" in cli("eject", "PPO").stdout
    assert one_step(run="MyPPO") == one_step(run="PPO")
    assert make_trial(run="MyPPO").algorithm.__module__ == "algorithms.my_ppo"
    write(file := workspace / "algorithms/my_ppo.py", "my work")
    assert "exists already" in cli("eject", "PPO", status=2).stderr
    assert file.read_text() == "my work"


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("algorithms", "TD3"),
        ("algorithms", "custom/CustomRandomAgent"),
        ("models", "default"),
        ("envs", "stacked_procgen_env"),
    ],
)
def test_an_ejected_file_registers_only_its_new_name(workspace, cli, kind, name):
    cli("eject", name, "--as", "mine")
    found = registry.load_all(kind)
    assert [each for each in found if found[each].file.is_relative_to(workspace)] == ["mine"]
    assert found["mine"].summary == found[name].summary


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnett"], "Did you mean 'resnet'"),
        (["PPO", "--as", '../"x'], "should be letters"),
        (["PPO", "--as", "DQN"], "is registered in"),
        (["resnet", "--as", "mlp"], "exists already"),
    ],
)
def test_eject_refuses(workspace, cli, arguments, message):
    assert message in cli("eject", *arguments, status=2).stderr
    assert not list(workspace.iterdir())


def test_the_programs_own_modules_keep_their_names(switch_to, monkeypatch):
    own = {name: types.ModuleType(name) for name in ("models", "envs", "callbacks", "models.mlp")}
    with monkeypatch.context() as patch:
        for name, module in own.items():
            patch.setitem(sys.modules, name, module)
        hooks = (ROOT / "callbacks.py").read_text() + "    is_mine = True\n"
        switch_to({"models/a.py": MODEL.format(name='"a"'), "callbacks.py": hooks})
        assert one_step(model={"custom_model": "a"})
        assert one_step("stacked_procgen_env", model={})
        assert load_callbacks().is_mine
        assert {name: sys.modules[name] for name in own} == own
        assert not hasattr(own["models"], "a")


def test_a_module_that_the_program_imports_later_keeps_its_name(switch_to, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path / "scripts/models.py", "MINE = 1").parent)
    monkeypatch.delitem(sys.modules, "models", raising=False)
    switch_to({})
    assert one_step()
    assert importlib.import_module("models").MINE == 1
    del sys.modules["models"]


def test_a_package_called_models_keeps_what_its_init_defines(switch_to):
    switch_to({"models/__init__.py": "from .net import Net", "models/net.py": "class Net: pass"})
    from models import Net

    assert Net is importlib.import_module("models.net").Net


def test_the_programs_newest_registration_wins_and_outlasts_a_change_of_workspace(switch_to):
    for number in range(2):
        cell = compile(
            f"make = register_model('mlp')(lambda *_: {number})", f"cell{number}", "exec"
        )
        exec(cell, {"__name__": "__main__", "register_model": register_model})
    switch_to({"models/a.py": MODEL.format(name='"mlp"'), "models/b.py": MODEL.format(name='"b"')})
    assert registry.load_all("models")["mlp"].factory() == 1
    pk.use_workspace(ROOT)
    assert registry.require("models", "mlp").factory() == 1
    with pytest.raises(InputError, match="no model called 'b'"):
        registry.require("models", "b")


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["look_inside.py", "saved"])
    printed = {"train_from_python": "Evaluation(10 episodes", "look_inside": "probabilities [0."}
    printed |= {"new_loss": "'z_loss'", "new_model": "PatchNet", "new_env": "128 steps"}
    for name, text in printed.items():
        runpy.run_path(str(file := ROOT / f"examples/{name}.py"), run_name="__main__")
        assert text in capsys.readouterr().out
        assert len(file.read_text().splitlines()) < 40


def test_a_shipped_preprocessor_loads_beside_the_users_table(switch_to):
    switch_to({"preprocessors/__init__.py": "CUSTOM_PREPROCESSORS = {}"})
    assert one_step(preprocessor="MyPreprocessor")


def test_a_hiding_file_is_no_part_of_a_shipped_algorithms_digest(switch_to):
    before = source_digests(make_trial(run="DrAC"))
    switch_to({"algorithms/policy_gradient/ppo.py": "MINE = 1"})
    assert source_digests(make_trial(run="DrAC")) == before


def test_a_residual_block_loads_from_its_place_in_release_1():
    block = safe_pickle.loads(pickle.dumps(ResidualBlock(2)))
    assert type(block) is safe_pickle.loads(b"cmodels.impala_cnn_torch\nResidualBlock\n.")
