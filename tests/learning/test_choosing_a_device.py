"""Which device a trial gets, on machines that are described to torch's own queries."""

import json
import warnings
from types import SimpleNamespace

import pytest
import torch
from helpers import SMALL_PPO, STARTER, Loop, experiment, make_trial, save, write, write_experiments

from procgen_kit.errors import InputError
from procgen_kit.evaluation.rollout import best_device
from procgen_kit.experiment.machine import Machine, fit, gpus_needed, this_machine
from procgen_kit.experiment.trial import resolve_trial
from procgen_kit.grading.rules import Entry, Rules
from procgen_kit.learning import gpus
from procgen_kit.loading.stored import stored_trial
from procgen_kit.loading.trials import load_trials

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
V100, T4, RTX_4090, B200 = ("V100", 7, 0), ("T4", 7, 5), ("RTX 4090", 8, 9), ("B200", 10, 0)
STOP = {"timesteps_total": 4000}
OLD_DRIVER = "CUDA initialization: The NVIDIA driver on your system is too old (found version 1)."


@pytest.fixture
def machine_with(monkeypatch, tmp_path):
    def install(*cards, cuda="13.0", has_driver=True, warning=None):
        def is_available():
            if warning:
                warnings.warn(warning, stacklevel=1)
            return bool(cards and cuda and has_driver and not warning)

        for at in range(len(cards)):
            write(tmp_path / f"pci/{at}/vendor", "0x10de\n")
            write(tmp_path / f"pci/{at}/class", "0x030200\n")
        properties = [SimpleNamespace(name=n, major=a, minor=b) for n, a, b in cards]
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(gpus, "_PCI_DEVICES", tmp_path / "pci")
        monkeypatch.setattr(gpus, "_DRIVER_FILES", [tmp_path] * bool(cards and has_driver))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        for name, function in {
            "is_available": is_available,
            "device_count": lambda: len(cards),
            "get_device_properties": properties.__getitem__,
            "get_arch_list": lambda: CUDA_13 if cuda == "13.0" else CUDA_12,
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)
        gpus.find_gpus.cache_clear()
        return this_machine()

    yield install
    gpus.find_gpus.cache_clear()


@pytest.mark.parametrize(
    ("card", "system", "words"),
    [
        (V100, {}, "no kernels for the V100.*TORCH_BUILD=cu126"),
        (B200, {"cuda": "12.6"}, "no kernels for the B200.*TORCH_BUILD=cu130"),
        (("K80", 3, 7), {"cuda": "12.6"}, "K80.*No build"),
        (T4, {"cuda": None}, "without CUDA.*TORCH_BUILD=cu126"),
        (T4, {"warning": OLD_DRIVER}, "too old.*580.*TORCH_BUILD=cu126"),
        (T4, {"warning": "Error 804: forward compatibility"}, "Error 804.*nvidia-smi"),
        (T4, {"has_driver": False}, "no driver.*--gpus all"),
    ],
)
def test_an_unusable_gpu_is_named_with_its_fix(machine_with, card, system, words):
    machine = machine_with(card, **system)
    assert (machine.gpus, best_device().type) == (0, "cpu")
    with pytest.raises(InputError, match=words):
        fit(make_trial(device="cuda"), machine)
    for keys in ({}, {"num_gpus_per_learner": 1}):
        fitted = fit(make_trial(stop=STOP, **keys), machine)
        (notice,) = fitted.notices
        assert notice.startswith(machine.local_gpus.problem)
        assert not gpus_needed(fitted.config)
    assert not fit(make_trial(stop=STOP, device="cpu"), machine).notices


@pytest.mark.parametrize(
    ("card", "cuda"),
    [(V100, "12.6"), (T4, "13.0"), (RTX_4090, "13.0"), (("Later", 14, 0), "13.0")],
)
def test_the_starter_takes_a_usable_gpu_and_says_so(machine_with, card, cuda):
    (starter,) = load_trials(STARTER, ["config.mixed_precision=true"])
    fitted = fit(starter, machine_with(card, cuda=cuda))
    assert (fitted.config.num_gpus_per_learner, best_device().type) == (1, "cuda")
    assert f"Training on the GPU ({card[0]})" in fitted.notices[0]
    assert fitted.config.mixed_precision == (card[1] >= 8)


def test_nothing_is_said_without_a_gpu_or_with_a_hidden_one(machine_with, monkeypatch):
    assert not fit(make_trial(stop=STOP), machine_with()).notices
    machine_with(V100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    gpus.find_gpus.cache_clear()
    assert not fit(make_trial(stop=STOP), this_machine()).notices


@pytest.mark.parametrize(
    ("keys", "needed"),
    [
        ({"num_gpus_per_learner": 0}, 0),
        ({"num_gpus": 0}, 0),
        ({"num_gpus_per_learner": 0.25}, 0.25),
        ({"device": "cpu", "num_gpus_per_learner": 1}, 0),
        ({"device": "cuda"}, 1),
        ({"run": "RandomPolicy"}, 0),
        ({"num_env_runners": 1, "num_gpus_per_env_runner": 0.2}, 1),
    ],
)
def test_a_files_own_choice_holds_and_one_gpu_is_enough(machine_with, keys, needed):
    trial, machine = make_trial(**keys), machine_with(T4)
    for each in (trial, resolve_trial("again", trial.to_dict())):
        config = fit(each, machine).config
        assert gpus_needed(config) == needed
        assert bool(config.num_gpus_per_learner) == bool(needed)


@pytest.mark.parametrize(
    ("keys", "words"),
    [({}, "needs a Mac"), ({"num_learners": 2}, "num_learners"), ({"run": "rllib/PPO"}, "RLlib")],
)
def test_mps_is_refused_where_it_cannot_work(monkeypatch, keys, words):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(InputError, match=words):
        fit(make_trial(device="mps", **keys), Machine(2, 0))


def test_a_joined_cluster_gives_a_gpu_only_when_asked():
    """The trial's own process is bound to a node that may have none, and would wait for ever."""
    assert not gpus_needed(fit(make_trial(), Machine(8, 4)).config)
    assert gpus_needed(fit(make_trial(device="cuda"), Machine(8, 4)).config) == 1


@pytest.mark.parametrize("share", [0, 1])
def test_a_run_of_release_1_keeps_its_device(machine_with, share):
    stored = make_trial(num_gpus_per_learner=share).to_dict()
    del stored["config"]["device"]
    assert gpus_needed(fit(stored_trial("old", stored), machine_with(T4)).config) == share


def test_a_resumed_run_keeps_its_device_unless_told(machine_with, cli, tmp_path):
    def train(iterations, **keys):
        stop = {"training_iteration": iterations}
        file = write_experiments(tmp_path, a=experiment(stop=stop, **SMALL_PPO, **keys))
        return cli("train", "-f", file, "--in-process", "--resume", "--local-dir", tmp_path).stdout

    machine_with()
    assert "Device: cpu" in train(1)
    (record,) = tmp_path.rglob("run.json")
    values = json.loads(record.read_text())
    del values["requested"]["config"]["device"]  # As release 1 wrote it.
    record.write_text(json.dumps(values))
    machine_with(T4)
    assert "Device: cpu" in train(2)
    assert "Resuming from" in train(3, device="cpu")


def test_the_starters_grade_keeps_its_name(tmp_path):
    def name(line):
        file = write(tmp_path / "a.yaml", STARTER.read_text() + f"\n    {line}\n")
        return Entry.of(file, Rules.from_flags(), "a commit").name

    assert name("num_gpus_per_learner: 0") == name("") == name("device: cpu")


def test_rollout_names_an_unusable_gpu(machine_with, tmp_path, cli):
    save(Loop(make_trial(**SMALL_PPO)), tmp_path / "checkpoint_1")
    machine_with(T4, has_driver=False)
    command = "rollout", tmp_path / "checkpoint_1", "--episodes", 1
    assert "no driver" in cli(*command).stderr


def test_grade_hands_its_device_to_training_and_scoring(cli, monkeypatch, tmp_path):
    seen = []
    monkeypatch.setattr(
        "procgen_kit.cli.grade.train",
        lambda trials, *_, **__: seen.append(trials[0].config.device) or 0,
    )
    monkeypatch.setattr("procgen_kit.grading.results.score_all", lambda *a: seen.append(a[-1]))
    where = "--games", "coinrun", "--local-dir", tmp_path, "--device", "cpu"
    cli("grade", "-f", STARTER, *where, status=1)
    assert seen == ["cpu", "cpu"]
    assert "is for -f" in cli("grade", "--tag", "a", *where, status=2).stderr
