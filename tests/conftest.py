import os
import re
import subprocess

import pytest
from helpers import ROOT

from procgen_kit import cpu, interruption
from procgen_kit.cli.app import run_command
from procgen_kit.plugins.registry import use_workspace
from procgen_kit.runtime.settings import apply_ray_settings

apply_ray_settings()
os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # The test processes share the cores.
os.environ["PROCGEN_KIT_NO_MLFLOW"] = "1"  # It adds seconds to a launch. Its own tests turn it on.
os.environ.pop("MLFLOW_TRACKING_URI", None)
cpu.configure(1)  # Two threads in each would mostly wait for one another.
use_workspace(ROOT)


@pytest.fixture(autouse=True)
def _clean_process(monkeypatch):
    use_workspace(ROOT)
    monkeypatch.setattr(interruption, "_requested", False)
    monkeypatch.setattr(interruption, "_deadline", float("inf"))


@pytest.fixture
def workspace(tmp_path):
    """An empty workspace over the default one, active in this process."""
    folder = tmp_path / "my workspace"
    folder.mkdir()
    use_workspace(folder)
    return folder


def pytest_collection_modifyitems(items):
    """Files that start Ray take minutes, so they go first, and the quick ones even out the end."""
    starts_ray = {
        path: bool(re.search(r'"train"|Training\(', path.read_text()))
        for path in {i.path for i in items}
    }
    items.sort(key=lambda item: not starts_ray[item.path])


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, which saves the seconds that a new one takes to start."""

    def call(*arguments, status=0):
        threads = cpu.thread_counts()
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            run_command(list(map(str, arguments)))
        cpu.set_thread_counts(threads)
        out, err = capsys.readouterr()
        assert (ended.value.code or 0) == status, out + err
        return subprocess.CompletedProcess(arguments, status, out, err)

    return call
