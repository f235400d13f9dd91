import re
import sys
import sysconfig
import tomllib
import zipfile

import pytest
from helpers import ROOT, run, write
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from procgen_kit.checkpoints import pretrained
from procgen_kit.plugins.workspace import CONTENTS


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder])
    return next(folder.glob("*.whl"))


def test_the_wheel_has_one_package_that_carries_the_workspace(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"procgen_kit"}
    assert {name.split("/")[2] for name in names if "/default_workspace/" in name} == set(CONTENTS)


def test_the_wheel_carries_the_pretrained_agents(wheel):
    files = {str(file.relative_to(ROOT)) for file in pretrained.FOLDER.glob("*/*")}
    assert files
    assert files <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.ray
def test_the_wheel_trains_and_rolls_out_in_an_empty_folder(wheel, tmp_path):
    venv, empty = tmp_path / "a path with spaces", tmp_path / "empty"
    empty.mkdir()
    run([sys.executable, "-m", "venv", "--without-pip", venv])
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    run([*pip, "install", "--no-deps", "--no-index", wheel])
    # Borrow the dependencies. A plain path does not bring in the checkout's own .pth file.
    write(next(venv.glob("lib/*/site-packages")) / "deps.pth", sysconfig.get_path("purelib"))

    command, starter = venv / "bin/procgen-kit", "experiments/procgen-starter-example.yaml"
    shorten = ["--set", "stop.timesteps_total=512", "--set", "config.num_env_runners=1"]
    shorten += ["--set", "config.num_envs_per_env_runner=4", "--set", "config.num_epochs=1"]
    printed = run([command, "train", "-f", starter, *shorten, "--local-dir", "out"], cwd=empty)
    # Here every process does its own imports, so whatever they print would show.
    assert all(line.startswith("Note: ") for line in printed.stderr.splitlines()), printed.stderr
    assert "pid=" not in printed.stdout
    assert "Episode #0" in run([command, "rollout", "out", "--episodes", 1], cwd=empty).stdout
    run([command, "init", "mine"], cwd=empty)
    assert wheel.name in (empty / "mine/requirements.txt").read_text()
    variant = run([venv / "bin/python", empty / "mine/algorithms/new_loss.py"], cwd=empty)
    assert "z_loss" in variant.stdout


def test_requirements_pin_every_dependency():
    lines = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if line]
    pins = [re.fullmatch(r"([\w.-]+)==([\w.]+)(;.*)?", line) for line in lines if line[0] != "#"]
    versions = {canonicalize_name(pin[1]): pin[2] for pin in pins}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for need in map(
        Requirement, project["dependencies"] + project["optional-dependencies"]["test"]
    ):
        assert versions[canonicalize_name(need.name)] in need.specifier


def test_ci_pins_no_package_twice():
    """.ci/run installs the two files at the same time."""
    base, more = (
        set(map(canonicalize_name, re.findall(r"^([\w.-]+)==", (ROOT / file).read_text(), re.M)))
        for file in ("requirements.txt", ".ci/requirements.txt")
    )
    assert "torch" in base
    assert base & more == set()
