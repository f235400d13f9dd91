import errno
import json
import shutil
from contextlib import ExitStack

import pytest
import torch
from helpers import DATA, ROOT, Loop, kit, make_trial, results, saved_and_loaded, write

from procgen_kit.checkpoints import checkpoint as checkpoints
from procgen_kit.checkpoints.checkpoint import Checkpoint, DamagedError, Snapshot, write_checkpoint
from procgen_kit.checkpoints.search import numbered
from procgen_kit.errors import InputError, RunError
from procgen_kit.runs.folder import Destination, RunFolder
from procgen_kit.runs.keeper import RunKeeper
from procgen_kit.runs.planning import plan_runs
from procgen_kit.runs.restore import checkpoint_to_restore
from procgen_kit.runs.result_files import read_results
from procgen_kit.runs.storage import Storage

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
    from procgen_kit.runs.preflight import prepare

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


def record(keeper, iteration, score=0.0, seconds=0.0):
    result = {
        "training_iteration": iteration,
        "timesteps_total": 100 * iteration,
        "episode_reward_mean": score,
        "time_total_s": keeper.seconds,
        "time_this_iter_s": seconds,
        "done": False,
    }
    return keeper.record(result, snapshot)


def numbers(folder):
    return [int(path.name.split("_")[1]) for path in numbered(folder)]


def test_keeps_the_newest_and_the_best(tmp_path):
    top = {"checkpoint_freq": 1, "keep_checkpoints_num": 2, "keep_best_checkpoint": True}
    keeper = RunKeeper(make_trial(top=top), tmp_path, {}, None)
    for iteration, score in enumerate([None, 9, 3, 4, 5], 1):
        record(keeper, iteration, score)
    assert numbers(tmp_path) == [5, 4, 2]


def test_checkpoints_before_five_minutes_would_pass(tmp_path):
    keeper = RunKeeper(make_trial(), tmp_path, {}, None)
    for iteration in range(1, 7):
        keeper._origin -= 90
        record(keeper, iteration, seconds=90)
    assert numbers(tmp_path) == [6, 3]


def test_a_full_disk_harms_no_earlier_checkpoint(tmp_path, monkeypatch):
    def full(state, stream):
        stream.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    trial = make_trial(top={"checkpoint_freq": 1, "keep_checkpoints_num": 1})
    keeper = RunKeeper(trial, tmp_path, {}, None)
    record(keeper, 1)
    monkeypatch.setattr(checkpoints, "_save_state", full)
    with pytest.raises(RunError, match="No space left"):
        record(keeper, 2)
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


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.setattr(RunFolder, "lock", lambda self: None)
    warnings = []

    def call(resume, steps=300, local="a", upload=None, **config):
        trial = make_trial(stop={"timesteps_total": steps}, top={"checkpoint_freq": 1}, **config)
        destination = Destination(str(tmp_path / local), upload, resume)
        return plan_runs([trial], [trial], destination, warnings.append, ExitStack())[0]

    call.warnings = warnings
    return call


def train(run, iterations):
    last = run.resumes.description.result if run.resumes else {}
    keeper = RunKeeper(run.trial, run.folder, last, run.storage)
    for iteration in iterations:
        record(keeper, iteration)


def test_resume_skips_a_damaged_checkpoint_and_keeps_results_monotonic(plan):
    train(first := plan(False), [1, 2, 3])
    (first.folder / "checkpoint_000003/training_state.pt").write_bytes(b"")
    with (first.folder / "result.json").open("a") as stream:
        stream.write('{"cut off')
    second = plan(True)
    assert (second.folder, second.trial.config.seed) == (first.folder, first.trial.config.seed)
    assert second.resumes.folder.name == "checkpoint_000002"
    assert "checkpoint_000003" in plan.warnings[0]
    train(second, [3])
    assert [row["training_iteration"] for row in read_results(first.folder)] == [1, 2, 3]
    assert len((first.folder / "progress.csv").read_text().splitlines()) == 4


def test_a_finished_run_trains_on_only_with_a_raised_stop(plan):
    train(first := plan(False), [1, 2, 3])
    assert plan(True).is_finished
    assert not plan(True, steps=400).is_finished
    with pytest.raises(InputError, match=r"stop\.timesteps_total: was 400, is now 200"):
        plan(True, steps=200)
    with pytest.raises(InputError, match=r"config\.gamma: was 0\.99, is now 0\.5"):
        plan(True, steps=400, gamma=0.5)
    assert plan(False).folder != first.folder
    assert numbers(first.folder) == [3, 2, 1]


def test_a_run_that_is_going_cannot_be_resumed_beside_itself(tmp_path):
    trials = [make_trial()]
    plan_runs(trials, trials, Destination(str(tmp_path)), print, ExitStack())
    with pytest.raises(InputError, match="still going"):
        plan_runs(trials, trials, Destination(str(tmp_path), resume=True), print, ExitStack())


def test_an_unusable_folder_is_bad_input(tmp_path):
    trials, file = [make_trial()], write(tmp_path / "file", "")
    with pytest.raises(InputError, match="results cannot be written"):
        plan_runs(trials, trials, Destination(str(file)), print, ExitStack())


def test_another_machine_resumes_from_the_storage_uri(plan, tmp_path):
    uri = (tmp_path / "a bucket").as_uri()
    first = plan(False, upload=uri)
    train(first, [1, 2])
    shutil.rmtree(first.folder / "checkpoint_000001")
    Storage(uri, "test", first.folder.name).upload(first.folder)
    second = plan(True, local="b", upload=uri)
    assert second.folder == tmp_path / "b/test" / first.folder.name
    assert numbers(second.folder) == [2]
    train(second, [3])
    assert plan(True, upload=uri).is_finished


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    write(tmp_path / "checkpoint.json", json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="Upgrade procgen-kit"):
        Checkpoint.open(tmp_path)


def test_format_1_still_rolls_out_and_resumes(tmp_path):
    shutil.copytree(DATA / "format_1", tmp_path, dirs_exist_ok=True)
    report = tmp_path / "rollout.json"
    kit("rollout", tmp_path, "--episodes", 20, "--seed", 0, "--json", report)
    assert json.loads(report.read_text())["mean_return"] > 60  # Random play scores 22.
    more = ["--set", "stop.timesteps_total=5376", "--resume", "--local-dir", tmp_path]
    kit("train", "-f", tmp_path / "experiment.yaml", *more, cwd=ROOT)
    before, after = results(DATA / "format_1"), results(tmp_path)
    assert after[:-1] == before
    assert after[-1]["timesteps_total"] == 5376
    assert after[-1]["episodes_total"] >= before[-1]["episodes_total"]


def test_an_empty_newer_run_does_not_hide_one_with_checkpoints(plan):
    train(first := plan(False), [1])
    plan(False)
    assert plan(True).folder == first.folder


def test_results_are_never_uploaded_onto_themselves(plan, tmp_path):
    train(run := plan(False, upload=str(tmp_path / "a")), [1, 2, 3])
    assert len(read_results(run.folder)) == 3


def test_restore_refuses_weights_that_do_not_fit():
    trial = make_trial(top={"restore": str(DATA / "format_1")}, model={"fcnet_hiddens": [8]})
    with pytest.raises(InputError, match="weights do not fit"):
        checkpoint_to_restore(trial, print)
