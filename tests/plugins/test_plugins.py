import ast
import sys

import pytest
from helpers import ROOT, make_trial, run, write

from procgen_kit.errors import InputError
from procgen_kit.experiment.machine import Machine
from procgen_kit.plugins import registry
from procgen_kit.plugins.user_callbacks import load_callbacks
from procgen_kit.training.preflight import prepare

MODEL = """
    from torch import nn
    from procgen_kit.api import register_model

    @register_model({name})
    def make(space, options):
        return nn.Linear({inputs}, 3)
"""


def model_file(workspace, file, name, inputs=4):
    return write(workspace / "models" / file, MODEL.format(name=name, inputs=inputs))


def test_a_new_file_is_usable_by_name(workspace):
    spelled = model_file(workspace, "deep/down/a.py", '"spelled"')
    computed = model_file(workspace, "b.py", '"com" + "puted"')
    assert registry.require("models", "spelled").file == spelled
    assert "models.b" not in sys.modules
    assert registry.require("models", "computed").file == computed


@pytest.mark.parametrize(
    "source",
    [
        "from procgen_kit.api import register_model as add\nadd('odd')(print)",
        "from procgen_kit.api import register_model\nadd = register_model\nadd('odd')(print)",
        'import procgen_kit.api as api\napi.register_model("o{}".format("dd"))(print)',
    ],
)
def test_an_unspelled_name_loads_only_the_files_that_could_register_it(source, workspace):
    model_file(workspace, "a.py", '"other"')
    write(workspace / "models/b.py", source.replace("print", "lambda space, options: None"))
    assert registry.find("models", "odd")
    assert "models.a" not in sys.modules


def test_the_users_plug_in_replaces_a_default_one(workspace):
    file = model_file(workspace, "mine.py", '"mlp"')
    assert registry.require("models", "mlp").file == file
    assert registry.load_all("models")["mlp"].file == file


def test_a_copy_that_was_not_renamed_is_refused(workspace):
    model_file(workspace, "a.py", '"twin"')
    model_file(workspace, "b.py", '"twin"')
    with pytest.raises(InputError, match=r"also registered in .*a\.py"):
        registry.require("models", "twin")


def test_a_broken_file_stops_only_experiments_that_use_it(workspace):
    write(workspace / "models/broken.py", 'import no_such_package\nregister_model("broken")')
    write(workspace / "envs/broken.py", "register(")
    write(workspace / "algorithms/broken.py", "raise SystemExit  # register")
    assert prepare([make_trial()], Machine(2, 0))
    with pytest.raises(InputError, match=r"no_such_package.*broken\.py, line 1"):
        make_trial(model={"custom_model": "broken"})


def test_virtual_environments_in_a_folder_called_envs_are_left_alone(workspace):
    write(workspace / "envs/py311/pyvenv.cfg", "")
    write(workspace / "envs/py311/lib/thing.py", "raise RuntimeError  # register")
    registry.load_all("envs")
    assert registry.broken_files() == []


def test_a_model_that_fails_on_the_env_is_caught_before_training(workspace):
    model_file(workspace, "a.py", '"wrong"', inputs=5)
    with pytest.raises(InputError, match="the network fails on observations Box"):
        prepare([make_trial(model={"custom_model": "wrong"})], Machine(2, 0))


def test_a_misspelled_hook_is_refused(workspace):
    text = (ROOT / "callbacks.py").read_text().replace("def on_episode_end", "def on_epsiode_end")
    write(workspace / "callbacks.py", text)
    with pytest.raises(InputError, match="Did you mean 'on_episode_end'"):
        load_callbacks()


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("algorithms", {"PPO", "RandomPolicy", "custom/CustomRandomAgent"}),
        ("models", {"impala_cnn_torch", "my_vision_network", "mlp", "conv_net"}),
        ("envs", {"procgen_env_wrapper", "stacked_procgen_env"}),
    ],
)
def test_list_starts_each_line_with_a_name(kind, names, workspace, cli):
    process = cli("list", kind)
    assert names <= {line.split()[0] for line in process.stdout.splitlines()}
    assert "fails to load" not in process.stderr


def test_help_imports_nothing_heavy():
    log = run([sys.executable, "-X", "importtime", ROOT / "train.py", "--help"]).stderr
    imported = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "numpy", "envpool"}


def test_shipped_plug_ins_import_only_the_public_interface():
    for file in (
        file for name in ("algorithms", "models", "envs") for file in (ROOT / name).rglob("*.py")
    ):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for module in (getattr(node, "module", None) or alias.name for alias in node.names):
                    is_private = module.startswith(("procgen_kit", "ray"))
                    assert module == "procgen_kit.api" or not is_private, file
