"""`--resume` in a local folder: it finds the right run, keeps its settings and loses nothing."""

import errno
import json
import shutil
from pathlib import Path

import pytest
from commands import Command, files_in, numbers, plan, train
from helpers import DATA, make_trial, write
from tensorboardX.record_writer import RecordWriter

from procgen_kit.checkpoints.search import find_checkpoint
from procgen_kit.errors import InputError, RunError
from procgen_kit.loading.trials import load_trials
from procgen_kit.plugins.registry import use_workspace
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.result_files import read_results


def iterations(folder):
    return [row["training_iteration"] for row in read_results(folder)]


def test_resume_skips_a_damaged_checkpoint_and_keeps_what_it_held(tmp_path):
    first = train(tmp_path, resume=False)
    before = read_results(first.folder)
    (first.folder / "checkpoint_000003/training_state.pt").write_bytes(b"")
    with (first.folder / "result.json").open("a") as stream:
        stream.write('{"cut off')
    with Command(tmp_path, steps=400) as second:
        assert second.folder == first.folder
        assert second.run.trial.config.seed == first.run.trial.config.seed
        assert second.run.resumes.folder.name == "checkpoint_000002"
        assert "checkpoint_000003" in second.warnings[0]
        assert find_checkpoint(tmp_path, print).description.result == before[2]
        second.train()
    assert iterations(first.folder) == [1, 2, 3, 4]
    assert len((first.folder / "progress.csv").read_text().splitlines()) == 5
    (superseded,) = first.folder.glob("superseded/*.jsonl")
    assert json.loads(superseded.read_text()) == before[2]
    assert find_checkpoint(tmp_path, print).folder == first.folder / "checkpoint_000004"


@pytest.mark.parametrize("lost", ["checkpoint_*/training_state.pt", "checkpoint_*"])
def test_a_run_without_a_valid_checkpoint_is_left_as_it_is(tmp_path, lost):
    first = train(tmp_path, resume=False)
    for path in first.folder.glob(lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = files_in(first.folder)
    second = train(tmp_path, steps=900, iterations=0)
    assert files_in(first.folder) == before
    assert "no valid checkpoint" in second.warnings[-1]
    assert second.run.trial.config.seed == first.run.trial.config.seed
    assert plan(tmp_path, steps=900).folder == second.folder != first.folder


def test_a_finished_run_that_was_to_have_no_checkpoint_keeps_its_results(tmp_path):
    top = {"checkpoint_freq": 0, "checkpoint_at_end": False}
    before = files_in((first := train(tmp_path, top=top)).folder)
    assert plan(tmp_path, top=top).run.is_finished
    assert train(tmp_path, top=top, steps=400).folder != first.folder
    assert files_in(first.folder) == before


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again_in_its_folder(tmp_path):
    first = train(tmp_path, top={"checkpoint_freq": 0}, iterations=2)
    assert train(tmp_path, top={"checkpoint_freq": 0}).folder == first.folder
    assert iterations(first.folder) == [1, 2, 3]


def test_a_finished_run_needs_only_its_policy(tmp_path):
    first = train(tmp_path)
    (first.folder / "checkpoint_000003/training_state.pt").unlink()
    assert plan(tmp_path).run.is_finished
    assert numbers(first.folder) == [3, 2, 1]


@pytest.mark.parametrize("steps", [300, 400])
def test_a_lost_last_result_is_recovered_from_its_checkpoint(tmp_path, steps):
    folder = train(tmp_path).folder
    before = (folder / "result.json").read_bytes()
    (folder / "result.json").write_bytes(before[:-20])
    assert train(tmp_path, steps=steps).run.is_finished == (steps == 300)
    assert (folder / "result.json").read_bytes().startswith(before)
    assert read_results(folder)[-1]["stop_reason"] == "timesteps_total"


def test_a_damaged_line_does_not_cost_the_lines_after_it(tmp_path):
    folder = train(tmp_path, top={"checkpoint_freq": 0}).folder
    (folder / "result.json").write_bytes(b"\0" + (folder / "result.json").read_bytes())
    train(tmp_path, top={"checkpoint_freq": 0}, steps=400)
    assert iterations(folder) == [2, 3, 4]


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 1}', '{"format_version": 9}'])
def test_an_unreadable_sibling_does_not_block_a_run(tmp_path, text):
    first = train(tmp_path, iterations=1)
    write(tmp_path / "test/other/run.json", text)
    second = plan(tmp_path)
    assert second.folder == first.folder
    assert "other" in second.warnings[0]


def test_a_finished_run_trains_on_only_with_a_raised_stop(tmp_path):
    first = train(tmp_path)
    assert plan(tmp_path).run.is_finished
    assert not plan(tmp_path, steps=400).run.is_finished
    with pytest.raises(InputError, match=r"stop\.timesteps_total: was 400, is now 200 .*raised"):
        plan(tmp_path, steps=200)
    with pytest.raises(InputError, match=r"config\.gamma: was 0\.99, is now 0\.5"):
        plan(tmp_path, steps=400, gamma=0.5)
    assert plan(tmp_path, resume=False).folder != first.folder
    assert numbers(first.folder) == [3, 2, 1]


def test_a_run_is_locked_until_its_command_ends(tmp_path):
    with Command(tmp_path) as first:
        assert RunFolder.open(first.folder).is_in_use()
        with pytest.raises(InputError, match="still going"):
            plan(tmp_path)
    assert plan(tmp_path).folder == first.folder


def test_an_empty_newer_run_does_not_hide_one_with_checkpoints(tmp_path):
    first = train(tmp_path, iterations=1)
    plan(tmp_path, resume=False)
    assert plan(tmp_path).folder == first.folder


def test_an_unusable_folder_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="results cannot be written"):
        plan(write(tmp_path / "file", ""), resume=False)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    "file", ["experiment.yaml", "run.json", "result.json", "progress.csv", "events"]
)
def test_a_full_disk_is_a_message_and_loses_nothing(tmp_path, monkeypatch, file, resume):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    first, write_text = train(tmp_path, iterations=2), Path.write_text
    with monkeypatch.context() as patch:
        if file == "events":
            patch.setattr(RecordWriter, "write", full)
        patch.setattr(
            Path,
            "write_text",
            lambda path, *a, **k: full() if file in path.name else write_text(path, *a, **k),
        )
        with pytest.raises(RunError, match="No space left"):
            train(tmp_path, resume=resume)
    assert train(tmp_path).folder == first.folder
    assert iterations(first.folder) == [1, 2, 3]


TUNED = """
    from typing import Annotated
    from algorithms.policy_gradient.ppo import PPO
    from procgen_kit.api import register_algorithm
    from procgen_kit.options import Added

    class Config(PPO.config_class):
        {}

    @register_algorithm("Tuned")
    class Tuned(PPO):
        config_class = Config
"""


def test_a_run_keeps_its_settings_when_defaults_change(tmp_path):
    def release(name, *fields):
        write(tmp_path / name / "algorithms/tuned.py", TUNED.format("; ".join(fields)))
        use_workspace(tmp_path / name)

    def trial(**config):
        return make_trial(run="Tuned", stop={"timesteps_total": 900}, top=top, **config)

    top, out = {"checkpoint_freq": 1}, tmp_path / "out"
    release("old", "gamma: float = 0.9")
    plain = train(out, trial=trial(), iterations=1)
    special = train(out, trial=trial(gamma=0.5), resume=False, iterations=1)
    release("new", "gamma: float = 0.7", "pad: Annotated[int, Added(before=4)] = 12")
    for _ in range(2):
        resumed = train(out, trial=trial(), iterations=1)
        assert resumed.folder == plain.folder
        assert (resumed.run.trial.config.gamma, resumed.run.trial.config.pad) == (0.9, 4)
        assert "config.gamma=0.9, config.pad=4" in resumed.warnings[0]
    assert plan(out, trial=trial(gamma=0.5)).folder == special.folder
    with pytest.raises(InputError, match=r"config\.pad: was 4, is now 12"):
        plan(out, trial=trial(gamma=0.5, pad=12))


def test_a_run_does_not_gain_the_keys_that_a_changed_default_brings(tmp_path):
    with_memory = """memory: Annotated[bool, Added(before=False)] = True
        def model_post_init(self, _):
            self.model = {"use_lstm": self.memory} | self.model"""
    runs = []
    for name, fields in (("old", "pass"), ("new", with_memory)):
        write(tmp_path / name / "algorithms/tuned.py", TUNED.format(fields))
        use_workspace(tmp_path / name)
        runs.append(plan(tmp_path / "out", run="Tuned").run)
    assert make_trial(run="Tuned").config.model["use_lstm"]
    assert runs[1].folder == runs[0].folder
    assert runs[1].trial.config.model == runs[0].trial.config.model


def test_each_launch_records_the_digests_of_its_source(tmp_path):
    (launch,) = RunFolder.open(plan(tmp_path).folder).record["launches"]
    assert {"algorithm", "model"} <= launch["source_digests"].keys()


def test_a_key_that_was_taken_out_of_the_file_is_a_change(tmp_path):
    train(tmp_path, iterations=1, model={"fcnet_activation": "relu"})
    with pytest.raises(InputError, match="fcnet_activation: was 'relu', is now None"):
        plan(tmp_path)


def test_a_run_of_release_1_keeps_its_settings_when_defaults_change(tmp_path, workspace):
    fields = "clip_param: float = 0.1; pad: Annotated[int, Added(before=4)] = 12"
    write(workspace / "algorithms/tuned.py", TUNED.format(fields).replace('"Tuned"', '"PPO"'))
    shutil.copytree(DATA / "format_1", out := tmp_path / "out")
    use_workspace(workspace)

    def resume(*overrides):
        more = ["stop.timesteps_total=6000", *overrides]
        return plan(out, trial=load_trials(out / "experiment.yaml", more)[0]).run

    with pytest.raises(InputError, match=r"config\.clip_param: was 0\.3, is now 0\.1"):
        resume("config.clip_param=0.1")
    run = resume()
    assert run.resumes.folder.name == "checkpoint_000010"
    assert (run.trial.config.clip_param, run.trial.config.pad) == (0.3, 4)
    assert resume().trial.config == run.trial.config


def test_credentials_that_release_1_stored_are_masked(tmp_path):
    file = train(tmp_path).folder / "run.json"
    record = json.loads(file.read_text())
    record["launches"][0]["command"] = record["requested"]["upload_dir"] = "s3://a:SECRET@bucket"
    file.write_text(json.dumps(record))
    assert plan(tmp_path).run.is_finished
    assert "SECRET" not in file.read_text()


def test_a_run_of_release_1_that_had_an_override_is_not_taken_for_the_plain_one(tmp_path):
    folder = train(tmp_path, iterations=1, gamma=0.5).folder
    record = json.loads((folder / "run.json").read_text())
    del record["given"]
    record["launches"][0]["command"] = "train.py -f a.yaml --set config.gamma=0.5"
    (folder / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=r"config\.gamma: was 0\.5"):
        plan(tmp_path)
