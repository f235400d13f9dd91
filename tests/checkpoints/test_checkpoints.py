import errno
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from helpers import DATA, Loop, make_trial, results, saved_and_loaded, write

from procgen_kit.checkpoints import checkpoint as checkpoints
from procgen_kit.checkpoints.checkpoint import Checkpoint, DamagedError, Snapshot, write_checkpoint
from procgen_kit.checkpoints.search import numbered
from procgen_kit.errors import InputError, RunError
from procgen_kit.training.writer import RunWriter

HOARDER = """
    import numpy as np
    from algorithms.examples.random_policy import RandomPolicy
    from procgen_kit.api import register_algorithm

    @register_algorithm("Hoarder")
    class Hoarder(RandomPolicy):
        buffer_attributes = ("replay",)
        replay = np.zeros(0)

        @classmethod
        def observations_kept(cls, config):
            return 10**6

        def learn(self, batch):
            self.replay = np.ones(10**6)
            return {}
"""


def test_buffers_are_compressed_in_a_file_of_their_own(workspace):
    write(workspace / "algorithms/hoarder.py", HOARDER)
    loop = Loop(make_trial(run="Hoarder", train_batch_size=4))
    loop.train()
    snapshot = saved_and_loaded(loop, workspace / "checkpoint_1")
    assert snapshot.buffers["replay"].sum() == 10**6
    assert "replay" not in snapshot.state["algorithm"]
    assert (workspace / "checkpoint_1/buffers.pt.lz4").stat().st_size < 10**5


def test_what_memory_cannot_hold_is_refused_with_an_estimate(workspace):
    from procgen_kit.experiment.machine import Machine
    from procgen_kit.training.preflight import prepare

    write(workspace / "algorithms/hoarder.py", HOARDER)
    for run, batch, cause in (
        ("Hoarder", 4, "a buffer"),
        ("RandomPolicy", 10**6, "train_batch_size"),
    ):
        trial = make_trial("procgen_env_wrapper", run, train_batch_size=batch)
        with pytest.raises(InputError, match=rf"{cause}.*about 12\.4 GB.*has 8\.0 GB"):
            prepare([trial], Machine(2, 0, 8e9))


def snapshot():
    return Snapshot({"weight": torch.ones(2)}, {"count": 1})


def record(writer, iteration, seconds=0):
    result = {
        "training_iteration": iteration,
        "timesteps_total": 100 * iteration,
        "episodes_this_iter": 0,
        "time_total_s": seconds * iteration,
        "time_this_iter_s": seconds,
        "done": False,
        "stop_reason": None,
    }
    writer.write(result, SimpleNamespace(snapshot=lambda with_buffers: snapshot()))


def numbers(folder):
    return [int(path.name.split("_")[1]) for path in numbered(folder)]


def test_keeps_the_newest(tmp_path):
    top = {"checkpoint_freq": 1, "keep_checkpoints_num": 2}
    writer = RunWriter(make_trial(top=top), tmp_path, {}, None)
    for iteration in range(1, 6):
        record(writer, iteration)
    assert numbers(tmp_path) == [5, 4]


def test_checkpoints_before_five_minutes_would_pass(tmp_path):
    writer = RunWriter(make_trial(), tmp_path, {}, None)
    for iteration in range(1, 7):
        record(writer, iteration, seconds=90)
    assert numbers(tmp_path) == [6, 3]


def test_a_full_disk_harms_no_earlier_checkpoint(tmp_path, monkeypatch):
    def full(state, stream):
        stream.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    trial = make_trial(top={"checkpoint_freq": 1, "keep_checkpoints_num": 1})
    writer = RunWriter(trial, tmp_path, {}, None)
    record(writer, 1)
    monkeypatch.setattr(checkpoints, "_save_state", full)
    with pytest.raises(RunError, match="No space left"):
        record(writer, 2)
    assert [path.name for path in tmp_path.glob("*checkpoint*")] == ["checkpoint_000001"]
    assert Checkpoint.open(tmp_path / "checkpoint_000001").snapshot().state == {"count": 1}


@pytest.mark.parametrize("file", ["checkpoint.json", "policy.safetensors", "training_state.pt"])
def test_one_changed_byte_is_noticed(tmp_path, file):
    write_checkpoint(folder := tmp_path / "checkpoint_1", "test", {}, {}, snapshot())
    data = (folder / file).read_bytes()
    (folder / file).write_bytes(
        data.replace(b"test", b"best") if "json" in file else data[:-1] + b"!"
    )
    with pytest.raises(DamagedError, match=file):
        Checkpoint.open(folder).snapshot()


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    write(tmp_path / "checkpoint.json", json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="Upgrade procgen-kit"):
        Checkpoint.open(tmp_path)


def test_format_1_still_rolls_out_and_resumes(tmp_path, cli):
    shutil.copytree(DATA / "format_1", tmp_path, dirs_exist_ok=True)
    report = tmp_path / "rollout.json"
    cli("rollout", tmp_path, "--episodes", 20, "--seed", 0, "--json", report)
    assert json.loads(report.read_text())["mean_return"] > 60  # Random play scores 22.
    more = ["--set", "stop.timesteps_total=5376", "--resume", "--local-dir", tmp_path]
    cli("train", "-f", tmp_path / "experiment.yaml", *more, "--in-process")
    before, after = results(DATA / "format_1"), results(tmp_path)
    assert after[:-1] == before
    assert after[-1]["timesteps_total"] == 5376
    assert after[-1]["episodes_total"] >= before[-1]["episodes_total"]
