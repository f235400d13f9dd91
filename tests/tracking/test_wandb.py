"""The real W&B client, offline. Its service is a static binary that no preloaded guard can
restrain, so the process that uses it runs in a network namespace without any interface."""

import json
import os
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
from helpers import SMALL_PPO, experiment, results, write_experiments

import procgen_kit as pk
from procgen_kit.errors import InputError
from procgen_kit.tracking import tracker

NO_NETWORK = ["unshare", "--map-root-user", "--net"]


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(tmp_path))
    pytest.importorskip("wandb")
    if not shutil.which("unshare") or subprocess.run([*NO_NETWORK, "true"]).returncode:
        pytest.skip("needs a network namespace")
    command = tracker.module_command
    monkeypatch.setattr(tracker, "module_command", lambda module: NO_NETWORK + command(module))


class Logged:
    """What one launch left for `wandb sync`, read from its LevelDB-style log."""

    def __init__(self, file):
        from wandb.proto.wandb_internal_pb2 import Record

        data, at, whole, records = file.read_bytes(), 7, b"", []
        while at + 7 <= len(data):
            if -at % 32768 in range(1, 7):
                at += -at % 32768
                continue
            _, size, kind = struct.unpack_from("<IHB", data, at)
            whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):
                records.append(Record.FromString(whole))
                whole = b""

        def of(kind):
            return [getattr(each, kind) for each in records if each.HasField(kind)]

        def values(items):
            return {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}

        self.folder, self.run, self.exit_code = file.parent, of("run")[0], of("exit")[0].exit_code
        self.config = values(item for each in of("config") for item in each.update)
        self.rows = [values(each.item) for each in of("history")]
        self.axes = {each.glob_name: each.step_metric for each in of("metric")}


def logged(root):
    found = map(Logged, root.glob("wandb/offline-run-*/*.wandb"))
    return sorted(found, key=lambda each: each.run.start_time.ToNanoseconds())


def test_a_trainer_keeps_one_run_across_a_resume_and_ends_with_a_video(tmp_path):
    values = experiment(stop={"training_iteration": 4}, **SMALL_PPO)
    options = {"local_dir": tmp_path, "wandb": "lab/paper", "seed": 3}
    with pk.Trainer(values, **options) as trainer:
        trainer.step(), trainer.step()
    with pk.Trainer(values, resume=True, **options) as trainer:
        (trainer.run_dir / "clip.mp4").write_bytes(b"a clip")  # test_mlflow.py records real ones.
        trainer.train()

    first, second = logged(tmp_path)
    assert first.run.run_id == second.run.run_id
    assert (first.run.entity, first.run.project) == ("lab", "paper")
    assert (first.exit_code, second.exit_code) == (255, 0)
    assert first.axes["*"] == "timesteps_total"
    assert (first.config["config.seed"], first.config["config.train_batch_size"]) == (3, 256)
    for key in ("training_iteration", "timesteps_total", "episode_reward_mean"):
        sent = [row[key] for row in first.rows + second.rows]
        assert sent == [row[key] for row in results(tmp_path)]
    video = second.rows[-1].get("video.path") or second.rows[-1]["video"]["path"]
    assert Path(second.folder, "files", video).read_bytes() == b"a clip"


def test_the_command_groups_seeds(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PROCGEN_KIT_WANDB", "paper")
    top, lr = {"checkpoint_at_end": False}, {"grid_search": [0.1, 0.2]}
    values = experiment(stop={"training_iteration": 1}, top=top, lr=lr, **SMALL_PPO)
    file = write_experiments(tmp_path, a=values)
    cli("train", "-f", file, "--in-process", "--local-dir", tmp_path, "-s", 1, "-s", 2)

    groups = {}
    for each in logged(tmp_path):
        assert (len(each.rows), each.exit_code) == (1, 0)
        groups.setdefault(each.run.run_group[:8], []).append(each.run.run_group)
    assert {name: (len(all), len(set(all))) for name, all in groups.items()} == {
        "a lr=0.1": (2, 1),
        "a lr=0.2": (2, 1),
    }


def test_its_failure_does_not_stop_training(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("WANDB_MODE", "no such mode")
    values = experiment(stop={"training_iteration": 2}, **SMALL_PPO)
    with pk.Trainer(values, local_dir=tmp_path, wandb="paper") as trainer:
        assert trainer.train()["training_iteration"] == 2
    assert "W&B cannot be written to" in capfd.readouterr().err


def test_it_is_off_unless_asked_for_and_refuses_bad_input(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "another tool's")
    values = experiment(stop={"training_iteration": 1}, **SMALL_PPO)
    with pk.Trainer(values, local_dir=tmp_path) as trainer:
        trainer.train()
    assert not (tmp_path / "wandb").exists()
    with pytest.raises(InputError, match="needs a local_dir"):
        pk.Trainer(values, wandb="paper")
    with pytest.raises(InputError, match="ENTITY/PROJECT"):
        pk.Trainer(values, wandb="a/b/c", local_dir=tmp_path)
