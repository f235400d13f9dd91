"""Runs at a storage URI: at file://, and at an S3 API on loopback."""

import json
import random
import secrets
import shutil
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

import pytest
import torch
from commands import Command, files_in, numbers, plan, train
from helpers import experiment, write
from pyarrow import fs

from procgen_kit.checkpoints.checkpoint import Snapshot, write_checkpoint
from procgen_kit.checkpoints.search import find_checkpoint
from procgen_kit.errors import InputError, RunError
from procgen_kit.loading.trials import resolve_document
from procgen_kit.runs import claims
from procgen_kit.runs.remote import RemoteFolder
from procgen_kit.runs.repair import valid
from procgen_kit.runs.result_files import read_results, readable_results
from procgen_kit.runs.storage import Storage

KEY, SECRET = "DUMMYKEY", "dummysecret"
KEEP_ONE = {"keep_checkpoints_num": 1}


@pytest.fixture(scope="module")
def s3_port():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        moto = pytest.importorskip("moto.server")
        server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        yield server.get_host_and_port()[1]
        server.stop()


@pytest.fixture
def s3(s3_port):
    query = f"scheme=http&endpoint_override=127.0.0.1:{s3_port}&region=us-east-1"
    uri = f"s3://{KEY}:{SECRET}@bucket-{secrets.token_hex(4)}/runs?{query}"
    files, path = fs.FileSystem.from_uri(f"{uri}&allow_bucket_creation=true")
    files.create_dir(path)
    return uri


@pytest.fixture
def file(tmp_path):
    return (tmp_path / "a bucket").as_uri()


@pytest.fixture(params=["file", "s3"])
def uri(request):
    return request.getfixturevalue(request.param)


def remote_checkpoints(uri, command):
    names = Storage(uri, "test", command.folder.name).sizes()
    return sorted(name.split("/")[0] for name in names if name.endswith("checkpoint.json"))


def fail(*_):
    raise OSError("the network is down")


def test_another_machine_resumes_from_the_storage_uri(tmp_path, uri):
    first = train(tmp_path / "a", uri, top=KEEP_ONE, iterations=2)
    second = train(tmp_path / "b", uri, top=KEEP_ONE)
    assert second.folder == tmp_path / "b/test" / first.folder.name
    assert second.run.resumes.folder.name == "checkpoint_000002"
    assert remote_checkpoints(uri, first) == ["checkpoint_000003"]
    assert plan(tmp_path / "a", uri, top=KEEP_ONE).run.is_finished
    assert read_results(first.folder) == read_results(second.folder)
    Storage(uri).download(tmp_path / "c")
    assert find_checkpoint(tmp_path / "c", print).description.result == second.last


def test_a_damaged_local_checkpoint_is_fetched_again(tmp_path, uri):
    first = train(tmp_path, uri, top=KEEP_ONE, iterations=2)
    (first.folder / "checkpoint_000002/policy.safetensors").write_bytes(b"")
    second = train(tmp_path, uri, top=KEEP_ONE)
    assert second.run.resumes.description.result == first.last
    assert [row["training_iteration"] for row in read_results(first.folder)] == [1, 2, 3]


def test_an_upload_never_replaces_remote_work_with_less(tmp_path, file):
    folder = train(tmp_path / "a", file, top=KEEP_ONE).folder
    before = files_in(tmp_path / "a bucket")
    for name in ("result.json", "run.json", "experiment.yaml", "progress.csv"):
        (folder / name).write_bytes(b"")
    (folder / "checkpoint_000003/policy.safetensors").write_bytes(b"")
    for _ in range(2):
        Storage(file, "test", folder.name).upload(folder)
        assert files_in(tmp_path / "a bucket") == before
        shutil.rmtree(folder / "checkpoint_000003", ignore_errors=True)


def test_only_pruning_deletes_a_remote_checkpoint(tmp_path, file):
    shutil.rmtree(train(tmp_path, file, iterations=2).folder / "checkpoint_000001")
    assert len(remote_checkpoints(file, train(tmp_path, file))) == 3


def test_a_failed_last_upload_is_sent_by_the_next_resume(tmp_path, file, monkeypatch):
    with Command(tmp_path / "a", file) as first, monkeypatch.context() as patch:
        patch.setattr(RemoteFolder, "send", fail)
        with pytest.raises(RunError, match="cannot upload") as error:
            first.train()
    write(first.folder / "error.txt", str(error.value))
    assert plan(tmp_path / "a", file).run.is_finished
    assert not (first.folder / "error.txt").exists()
    assert plan(tmp_path / "b", file).run.is_finished


def test_a_second_machine_is_refused_while_the_first_trains(tmp_path, uri, monkeypatch):
    monkeypatch.setattr(claims, "HEARTBEAT_S", 0.1)
    monkeypatch.setattr(claims, "POLL_S", 0.02)
    with Command(tmp_path / "a", uri) as first:
        first.train(1)
        with pytest.raises(InputError, match="still going"):
            plan(tmp_path / "b", uri)
        first.train()
    assert plan(tmp_path / "b", uri).run.is_finished


def test_a_read_that_is_cut_short_does_not_free_a_running_run(tmp_path, file, monkeypatch):
    monkeypatch.setattr(claims, "HEARTBEAT_S", 0.1)
    monkeypatch.setattr(claims, "POLL_S", 0.02)
    read, reads = RemoteFolder._read_once, Counter()

    def cut_at_first(remote, name):
        reads[key := (threading.get_ident(), name)] += 1
        data = read(remote, name)
        return data[: len(data) // 2] if reads[key] == 1 else data

    with Command(tmp_path / "a", file) as first:
        first.train(1)
        monkeypatch.setattr(RemoteFolder, "_read_once", cut_at_first)
        with pytest.raises(InputError, match="still going"):
            plan(tmp_path / "b", file)


def test_a_silent_machine_loses_its_claim_and_uploads_nothing_more(tmp_path, file, monkeypatch):
    monkeypatch.setattr(claims, "HEARTBEAT_S", 10**6)
    monkeypatch.setattr(claims, "LEASE_S", 0.2)
    monkeypatch.setattr(claims, "POLL_S", 0.02)
    with Command(tmp_path / "a", file, top=KEEP_ONE) as first:
        first.train(1)
        second = train(tmp_path / "b", file, top=KEEP_ONE)
        with pytest.raises(RunError, match="taken over"):
            first.train(1)
    assert remote_checkpoints(file, first) == ["checkpoint_000003"]
    own = read_results(first.folder)[1]
    assert plan(tmp_path / "a", file, top=KEEP_ONE).run.is_finished
    assert read_results(first.folder) == read_results(second.folder)
    (superseded,) = first.folder.glob("superseded/*/checkpoint_000002")
    assert valid(superseded).description.result == own


def test_a_killed_command_resumes_on_its_own_machine_without_waiting(tmp_path, file, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(claims.Claims, "_renew", lambda *_: None)
        train(tmp_path, file, iterations=1)
    claim = json.loads(next(tmp_path.rglob("claim.json")).read_text())
    assert claim["expires"] > time.time()
    monkeypatch.setattr(claims.Claims, "_wait_out", fail)
    assert numbers(train(tmp_path, file).folder) == [3, 2, 1]


def test_the_best_checkpoint_travels_and_only_a_better_one_replaces_it(tmp_path, file):
    def save_best(command, iteration, score):
        for old in command.folder.glob("best_*"):
            shutil.rmtree(old)
        folder = command.folder / f"best_checkpoint_{iteration:06d}"
        write_checkpoint(folder, "test", {}, {"best": {"value": score}}, snapshot)
        Storage(file, "test", command.folder.name).upload(command.folder)
        return [name for name in remote_checkpoints(file, command) if name.startswith("best")]

    snapshot = Snapshot({"weight": torch.ones(1)}, {})
    first = train(tmp_path / "a", file, top=KEEP_ONE | {"keep_best_checkpoint": False})
    assert save_best(first, 1, 5) == ["best_checkpoint_000001"]
    assert save_best(first, 2, 7) == ["best_checkpoint_000002"]
    assert "best_checkpoint_000002" in save_best(first, 3, 6)
    for machine in "ab":
        (best,) = plan(tmp_path / machine, file, top=KEEP_ONE).folder.glob("best_*")
        assert valid(best).description.result["best"]["value"] == 7


@pytest.mark.parametrize("name", ["run#2", "run?2"])
def test_a_file_uri_keeps_its_whole_path(tmp_path, name):
    train(tmp_path / "run", f"file://{tmp_path}/{name}", iterations=1)
    assert len(list((tmp_path / name).glob("test/*/checkpoint_000001"))) == 1


def test_results_are_never_uploaded_onto_themselves(tmp_path):
    command = train(tmp_path, str(tmp_path))
    assert command.run.storage is None
    assert len(read_results(command.folder)) == 3


@pytest.mark.parametrize("way", ["flag", "--set", "local_dir"])
def test_credentials_reach_no_file_and_no_message(tmp_path, s3, monkeypatch, way):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["train.py", f"--upload-dir={s3}"])
    top = {"checkpoint_freq": 1} | ({way: s3} if way.endswith("_dir") else {})
    document = {"test": experiment(stop={"timesteps_total": 200}, top=top)}
    (trial,) = resolve_document(document, [f"upload_dir={s3}"] * (way == "--set"), [])
    with Command(None, s3 if way == "flag" else None, trial=trial) as command:
        command.train(1)
        assert remote_checkpoints(s3, command) == ["checkpoint_000001"]
        monkeypatch.setattr(RemoteFolder, "send", fail)
        with pytest.raises(RunError, match=r"s3://\*\*\*@bucket-\w+/runs/test/PPO") as error:
            command.train()
    shown = repr([error.value, command.run, command.warnings, command.run.trial.to_dict()])
    for data in [shown.encode(), *files_in(tmp_path).values()]:
        assert SECRET.encode() not in data
        assert KEY.encode() not in data


def test_bad_input_with_credentials_does_not_show_them():
    uri = f"s3://{KEY}:{SECRET * 8}@bucket"
    for overrides in ([uri], [f"upload_dir=[{uri}]"], [f"restore={uri}"], [f"upload_dir={uri}: ["]):
        with pytest.raises(InputError) as error:
            resolve_document({"test": experiment()}, overrides, [])
        assert SECRET not in str(error.value)
    for bad in (f"nothing://{KEY}:a/{SECRET}@bucket", f"nothing://bucket?secret_key={SECRET}"):
        with pytest.raises(InputError, match="not a storage URI") as error:
            Storage(bad)
        assert SECRET not in str(error.value)
    with pytest.raises(InputError, match="without its credentials"):
        Storage("nothing://***@bucket")


class Killed(BaseException):
    pass


def stored_work(root):
    """Return the furthest valid checkpoint, the furthest valid policy, and all results."""
    folders = [f for f in root.rglob("checkpoint_0*") if "/." not in str(f.relative_to(root))]
    in_place = (f for f in folders if "superseded" not in f.parts)
    files = [*root.rglob("result.json"), *root.rglob("results_*.jsonl")]
    rows = (row for file in files for row in readable_results(file.read_bytes()))
    return (
        max((int(f.name[-6:]) for f in in_place if valid(f)), default=0),
        max((int(f.name[-6:]) for f in folders if valid(f, "policy.safetensors")), default=0),
        {row["episode_reward_mean"] for row in rows},
    )


def damage(place, generator):
    patterns = ["checkpoint_0*/*", "checkpoint_0*/*", "checkpoint_0*", "result.json"]
    paths = sorted(place.glob(f"test/*/{generator.choice(patterns)}"))
    for path in generator.sample(paths, min(len(paths), generator.randint(1, 3))):
        if path.is_dir():
            shutil.rmtree(path)
        elif generator.random() < 0.5:
            path.unlink()
        else:
            path.write_bytes(path.read_bytes()[: generator.randrange(path.stat().st_size // 2 + 1)])


@pytest.mark.parametrize("seed", range(8))
def test_no_sequence_of_faults_makes_a_command_lose_work(tmp_path, monkeypatch, seed):
    """Two machines share a run. Files get damaged, and commands die or lose the network."""
    generator, writes_left, fault = random.Random(seed), 0, None
    places = a, b, bucket = [tmp_path / name for name in ("a", "b", "bucket")]
    top = {"keep_checkpoints_num": generator.choice([None, 1, 2]), "keep_best_checkpoint": False}
    top["checkpoint_freq"] = generator.choice([1, 2])

    def unreliable(method):
        def call(remote, name, *arguments):
            nonlocal writes_left
            writes_left -= name != claims.CLAIM
            if fault and writes_left < 0 and name != claims.CLAIM:
                raise fault
            method(remote, name, *arguments)

        return call

    for name in ("send", "write", "copy", "fetch", "delete_folder"):
        monkeypatch.setattr(RemoteFolder, name, unreliable(getattr(RemoteFolder, name)))
    monkeypatch.setattr("os.fsync", lambda _: None)
    monkeypatch.setattr("procgen_kit.runs.planning.this_launch", dict)
    monkeypatch.setattr("procgen_kit.runs.planning.source_digests", lambda _: {})
    steps = 300
    for _ in range(12):
        if generator.random() < 0.6:
            damage(generator.choice(places), generator)
        steps += generator.choice([0, 100, 200])
        fault, writes_left = generator.choice([None, Killed, OSError]), generator.randrange(20)
        before, machine = {place: stored_work(place) for place in places}, generator.choice([a, b])
        command = None
        with suppress(Killed, *[InputError, RunError] * (fault is OSError)):
            command = train(
                machine, bucket.as_uri(), steps=steps, top=top, iterations=generator.randrange(4)
            )
        for place in places:
            for was, now in zip(before[place], stored_work(place), strict=True):
                assert was <= now
        if command and not command.run.is_finished and len(list(tmp_path.glob("bucket/*/*"))) == 1:
            start = command.run.resumes.description.result if command.run.resumes else {}
            assert start.get("training_iteration", 0) == max(before[machine][0], before[bucket][0])

    fault = None
    folder = train(a, bucket.as_uri(), steps=steps + 100, top=top).folder
    elsewhere = plan(tmp_path / "c", bucket.as_uri(), steps=steps + 100, top=top)
    assert elsewhere.run.is_finished
    assert read_results(elsewhere.folder) == read_results(folder)
    order = [row["timesteps_total"] for row in read_results(folder)]
    assert order == sorted(set(order))
    assert order[-1] == steps + 100
