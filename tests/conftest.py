import functools
import gc
import inspect
import os
import subprocess
import sys

# The test processes share the cores, so idle threads must not spin. Imports read these settings.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from helpers import ROOT

from procgen_kit import cpu, interruption
from procgen_kit.cli.app import run_command
from procgen_kit.plugins import registration, registry
from procgen_kit.plugins import workspace as layers
from procgen_kit.plugins.registry import use_workspace
from procgen_kit.plugins.workspace import PACKAGES, SHIPPED_ROOT
from procgen_kit.runtime.settings import apply_ray_settings

apply_ray_settings()
os.environ["PROCGEN_KIT_NO_MLFLOW"] = "1"  # It adds seconds to a launch. Its own tests turn it on.
os.environ.pop("MLFLOW_TRACKING_URI", None)
cpu.configure(1)  # Two threads in each would mostly wait for one another.
use_workspace(ROOT)
gc.set_threshold(50_000)  # As in the command: imports make a million lasting objects.


@pytest.fixture(scope="session", autouse=True)
def _quick_look_ups():
    """Spare the tests two kinds of search, which would take a third of their time."""
    search_modules = inspect.getmodule

    def getmodule(item, *file):
        if inspect.isframe(item):
            return sys.modules.get(item.f_globals.get("__name__"))
        return search_modules(item, *file)

    with pytest.MonkeyPatch.context() as patch:
        # RLlib asks for the modules of frames, and inspect goes through every module.
        patch.setattr(inspect, "getmodule", getmodule)
        # Each look-up of a name reads the plug-in folders, and no test changes the shipped ones.
        for module, name in (layers, "modules_in"), (registry, "_files"), (registry, "prepare_for"):
            patch.setattr(module, name, _cached_in_the_checkout(getattr(module, name)))
        yield


def _cached_in_the_checkout(function):
    cached = functools.cache(function)
    return lambda *arguments: (cached if layers.layers() == [ROOT] else function)(*arguments)


@pytest.fixture(autouse=True)
def _clean_process(monkeypatch):
    use_workspace(ROOT)
    monkeypatch.setattr(interruption, "_requested", False)
    monkeypatch.setattr(interruption, "_deadline", float("inf"))
    modules, entries = _plug_in_modules(), dict(registration.entries)
    yield
    use_workspace(ROOT)
    if not modules.items() <= _plug_in_modules().items():
        # A workspace that hid a shipped file has unloaded the classes that test files imported.
        for name in _plug_in_modules().keys() - modules.keys():
            parent, _, child = name.rpartition(".")
            vars(modules.get(parent, sys.modules[name])).pop(child, None)
            del sys.modules[name]
        for name, module in modules.items():
            parent, _, child = name.rpartition(".")
            sys.modules[name] = module
            if parent in modules:
                setattr(modules[parent], child, module)
        registration.entries.clear()
        registration.entries.update(entries)


def _plug_in_modules():
    return {name: sys.modules[name] for name in filter(_is_plug_in, list(sys.modules))}


@functools.cache
def _is_plug_in(name):
    return f"{name}.".startswith(tuple(f"{root}." for root in (*PACKAGES, SHIPPED_ROOT)))


@pytest.fixture
def workspace(tmp_path):
    """An empty workspace over the default one, active in this process."""
    folder = tmp_path / "my workspace"
    folder.mkdir()
    use_workspace(folder)
    return folder


def pytest_collection_finish():
    gc.freeze()


def pytest_unconfigure():
    gc.freeze()  # Otherwise Python spends seconds at exit on collecting what the tests imported.


def pytest_collection_modifyitems(items):
    """Files that start Ray take minutes, so they go first, and the quick ones even out the end."""
    starts_ray = {item.path for item in items if item.get_closest_marker("ray")}
    items.sort(key=lambda item: item.path not in starts_ray)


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
