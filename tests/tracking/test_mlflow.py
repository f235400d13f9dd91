import contextlib
import json
import os
import shutil
import signal
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
from helpers import DATA, SMALL_PPO, experiment, results, write, write_experiments
from processes import Training

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.errors import InputError
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.tracking import mlflow_mirror
from procgen_kit.tracking.tracker import Tracker

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
ON = {"PROCGEN_KIT_NO_MLFLOW": "0"}
(CHECKPOINT,) = DATA.glob("format_1/*/*/checkpoint_*")
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


def client_of(uri):
    import mlflow

    return mlflow.MlflowClient(uri)


def runs_of(client, name):
    found = client.get_experiment_by_name(name)
    return client.search_runs([found.experiment_id]) if found else []


def history(client, run, key="episode_reward_mean"):
    return sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, key))


def artifacts(client, run):
    return {each.path for each in client.list_artifacts(run.info.run_id)}


class Folder:
    """A run folder whose results a test writes, with the tracker's message about it."""

    def __init__(self, root, experiment, name="run"):
        self.path, self.experiment, self._clock = root / experiment / name, experiment, 0
        self.rows, self.parameters = [], {"config.lr": 0.1}
        write(self.path / "clip.mp4", "So that none is recorded.")

    def train(self, *returns, after=None, **metrics):
        self.rows = self.rows[:after]
        for value in returns:
            iteration, self._clock = len(self.rows) + 1, self._clock + 1 / 3
            row = {"training_iteration": iteration, "timesteps_total": 100 * iteration}
            row |= {"time_total_s": self._clock, "episode_reward_mean": value}
            self.rows.append(row | metrics)
        write(self.path / "result.json", "".join(json.dumps(row) + "\n" for row in self.rows))
        return self

    @property
    def returns(self):
        return [(row["timesteps_total"], row["episode_reward_mean"]) for row in self.rows]

    def message(self, status):
        return {
            "folder": str(self.path),
            "identity": f"{self.experiment} {self.path.name}",
            "experiment": self.experiment,
            "name": self.path.name,
            "parameters": self.parameters,
            "tags": {"mlflow.source.name": "train --upload-dir s3://key:hunter2@bucket"},
            "workspace": "",
            "status": status,
            "checkpoint": str(CHECKPOINT),
        }

    def launch(self, status="FINISHED"):
        """Run the mirror's main loop, as for a command that ends at once."""
        mlflow_mirror.main(self.path.parents[1], [json.dumps(self.message(status)) + "\n"])

    def live(self):
        """Return a function that does one round of a mirror, and the run that it mirrors."""
        from procgen_kit.tracking.mlflow_runs import Mirror, MirroredRun

        mirror, run = Mirror(self.path.parents[1]), MirroredRun(**self.message("RUNNING"))
        return lambda: mirror.sync(run), run


@pytest.fixture(autouse=True)
def _restore_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    from procgen_kit.tracking.mlflow_database import open_database

    root = tmp_path_factory.mktemp("empty")
    with contextlib.chdir(root):
        open_database(root)
    return root / "mlflow.db"


@pytest.fixture(scope="module")
def server(empty_database, tmp_path_factory):
    """MLflow's own server, in a thread. It drops every request while `is_down`."""
    from mlflow import set_tracking_uri
    from mlflow.server import app
    from werkzeug.serving import make_server

    root = tmp_path_factory.mktemp("server")
    settings = {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{shutil.copy(empty_database, root)}",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
        "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(root),
        "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
    }
    served = make_server("127.0.0.1", 0, app)
    state = SimpleNamespace(address=f"127.0.0.1:{served.port}", is_down=False)
    served.verify_request = lambda *_: not state.is_down
    threading.Thread(target=served.serve_forever, daemon=True).start()
    with mock.patch.dict(os.environ, settings):
        # On its first request the server points this process's tracking URI at its database.
        client_of(f"http://{state.address}").search_experiments()
        set_tracking_uri(None)
        yield state
    served.shutdown()
    served.server_close()


@pytest.fixture
def client(server):
    server.is_down = False
    os.environ["MLFLOW_TRACKING_URI"] = f"http://me:dummypassword@{server.address}"
    return client_of(f"http://{server.address}")


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path, tmp_path.name)


def test_a_server_that_is_down_catches_up_later_and_no_secret_shows(client, server, folder, capsys):
    folder.parameters["upload_dir"] = "s3://key:hunter2@bucket"
    write(folder.path / "error.txt", "cannot upload to s3://key:hunter2@bucket")
    server.is_down = True
    folder.train(1, 2).launch("FAILED")
    printed = capsys.readouterr().err
    assert "MLflow cannot be written to" in printed
    assert "dummypassword" not in printed

    server.is_down = False
    folder.launch("FAILED")
    assert "MLflow" not in capsys.readouterr().err
    (run,) = runs_of(client, folder.experiment)
    assert (run.info.status, history(client, run)) == ("FAILED", folder.returns)
    assert len(client.list_artifacts(run.info.run_id, "policy")) == 2
    with open(client.download_artifacts(run.info.run_id, "error.txt", ".")) as error:
        assert "hunter2" not in error.read() + str(run)
    assert not os.path.exists("mlflow.db")

    (folder.path / "error.txt").unlink()
    folder.train(3).launch()
    (resumed,) = runs_of(client, folder.experiment)
    assert (resumed.info.run_id, history(client, resumed)) == (run.info.run_id, folder.returns)
    assert artifacts(client, resumed) == {"clip.mp4", "policy"}


@pytest.mark.parametrize("password", ["dummy pass", "dummy/pass", "dummy#pass", "dummy@pass"])
def test_a_password_that_is_not_escaped_is_not_printed(folder, capsys, password):
    os.environ["MLFLOW_TRACKING_URI"] = f"unknown://me:{password}@127.0.0.1"
    folder.train(1).launch()
    printed = capsys.readouterr().err
    assert "MLFLOW_TRACKING_URI" in printed
    assert "dummy" not in printed


@pytest.mark.parametrize("uri", ["file:///data/mlruns", "mlruns"])
def test_a_folder_as_the_tracking_uri_is_refused_before_training(uri):
    os.environ["MLFLOW_TRACKING_URI"] = uri
    with pytest.raises(InputError, match="sqlite:///") as error:
        Tracker([mock.Mock(is_finished=False)], print)
    assert "--resume" not in str(error.value)
    Tracker([], print).close(is_in_a_hurry=False)


def test_a_resume_replaces_the_discarded_results_and_keeps_the_users_tags(client, folder):
    folder.train(1, 2, 30, 40, 50).launch("KILLED")
    (killed,) = runs_of(client, folder.experiment)
    client.set_tag(killed.info.run_id, "mine", "promising")
    folder.parameters["config.lr"] = 0.2
    folder.train(3, 4, after=2).launch()
    (run,) = runs_of(client, folder.experiment)
    assert (history(client, run), run.data.metrics["episode_reward_mean"]) == (folder.returns, 4)
    assert (run.info.run_name, run.data.tags["mine"]) == ("run", "promising")
    assert (run.data.params["config.lr"], run.data.tags["now.config.lr"]) == ("0.1", "0.2")

    folder.parameters["config.lr"] = 0.1
    folder.launch()
    (same,) = runs_of(client, folder.experiment)
    assert (same.info.run_id, same.data.tags["now.config.lr"]) == (run.info.run_id, "0.1")


def test_a_trial_that_restarts_within_one_command_is_followed(client, folder):
    sync, _ = folder.live()
    sync()
    for returns, after in (((1, 2), None), ((30,), None), ((3, 4), 2), ((), 1), ((5,), None)):
        folder.train(*returns, after=after)
        sync()
        (run,) = runs_of(client, folder.experiment)
        assert history(client, run) == folder.returns


def test_a_batch_that_arrives_in_part_is_completed(client, folder):
    sync, _ = folder.live()
    sync()
    folder.train(1, 2)
    log_batch = type(client).log_batch

    def cut_short(self, run_id, metrics):
        log_batch(self, run_id, metrics[:-2])
        raise ConnectionError

    with mock.patch.object(type(client), "log_batch", cut_short), pytest.raises(ConnectionError):
        sync()
    sync()
    (run,) = runs_of(client, folder.experiment)
    assert history(client, run) == folder.returns


def test_metrics_whose_names_mlflow_refuses_stay_apart(client, folder):
    odd = {"hit%": 1, "hit#": 2, "hit_": 3, "a/..": 4, "x" * 300: 5, "x" * 301: 6}
    folder.train(0, custom_metrics=odd).launch()
    (run,) = runs_of(client, folder.experiment)
    found = {key: value for key, value in run.data.metrics.items() if key.startswith("custom")}
    assert sorted(found.values()) == sorted(odd.values())
    assert found["custom_metrics/hit_"] == 3


def test_a_deleted_run_stays_deleted(client, folder, capsys):
    sync, live = folder.train(1).live()
    sync()
    client.delete_run(live.run_id)
    folder.train(2)
    sync()
    folder.train(3, 4, after=0).launch()
    assert runs_of(client, folder.experiment) == []
    assert "cannot be written" not in capsys.readouterr().err


def test_a_deleted_experiment_stays_deleted_and_a_new_run_is_still_tracked(
    client, folder, tmp_path
):
    name = folder.experiment
    folder.train(1).launch()
    client.delete_experiment(client.get_experiment_by_name(name).experiment_id)
    folder.launch()
    Folder(tmp_path, name, "later").train(2).launch()
    assert client.get_experiment_by_name(name).lifecycle_stage == "deleted"
    assert [run.info.run_name for run in runs_of(client, f"{name} (2)")] == ["later"]


@pytest.mark.parametrize("moved", [("mlflow.db", ".mlflow-artifacts"), ("mlflow.db",)])
def test_artifacts_follow_a_results_folder_that_has_moved(empty_database, tmp_path, moved):
    from procgen_kit.tracking.mlflow_database import relocate_artifacts

    old, new = tmp_path / "old", tmp_path / "new"
    for root in (old, new):
        root.mkdir()
    before = client_of(f"sqlite:///{shutil.copy(empty_database, old)}")
    number = before.create_experiment("a", (old / ".mlflow-artifacts").as_uri())
    earlier = before.create_run(number).info.run_id
    before.log_text(earlier, "text", "kept.txt")
    for name in moved:
        (old / name).rename(new / name)
    relocate_artifacts(new)
    after = client_of(f"sqlite:///{new}/mlflow.db")
    place = (new / ".mlflow-artifacts").as_uri()
    assert after.create_run(number).info.artifact_uri.startswith(place)
    assert after.get_run(earlier).info.artifact_uri == f"{place}/{earlier}/artifacts"
    assert (new / f".mlflow-artifacts/{earlier}/artifacts/kept.txt").read_text() == "text"


@pytest.mark.ray
def test_mlflow_equals_result_json_after_a_kill_a_move_and_a_resume(tmp_path, empty_database):
    old, new = tmp_path / "old", tmp_path / "new"
    write(
        old / "callbacks.py",
        """
        import os, time
        from procgen_kit.api import Callbacks

        class CustomCallbacks(Callbacks):
            def on_train_result(self, *, result, **kwargs):
                result["attempt"] = 1 if os.environ.get("STALL") else 2
                if result["training_iteration"] == 4 and os.environ.get("STALL"):
                    time.sleep(600)
        """,
    )
    stop, top = {"timesteps_total": 1024}, {"checkpoint_freq": 2}
    file = write_experiments(old, a=experiment(stop=stop, top=top, **SMALL_PPO, lr=0.001))
    (old / "out").mkdir()
    shutil.copy(empty_database, old / "out")
    with Training(file, env=ON | {"STALL": "1"}) as training:
        training.until(lambda: len(training.rows()) == 3)
        os.killpg(training.process.pid, signal.SIGKILL)
        training.finish(-signal.SIGKILL)
    client = client_of(f"sqlite:///{old}/out/mlflow.db")
    (run,) = runs_of(client, "a")
    assert (run.info.status, history(client, run, "attempt")[-1]) == ("KILLED", (768, 1))

    file = old.rename(new) / file.name
    with Training(
        file, "--resume", "--set", "stop.timesteps_total=1280", "--in-process", env=ON
    ) as training:
        training.finish(0)
    client = client_of(f"sqlite:///{new}/out/mlflow.db")
    (run,) = runs_of(client, "a")
    assert run.info.status == "FINISHED"
    assert [row["attempt"] for row in results(new)] == [1, 1, 2, 2, 2]
    for key in ("attempt", "episode_reward_mean"):
        assert history(client, run, key) == [(r["timesteps_total"], r[key]) for r in results(new)]
    assert len(history(client, run, "learners/default_policy/entropy")) == 5
    assert run.data.params["config.lr"] == "0.001"
    assert run.data.tags["now.stop.timesteps_total"] == "1280"
    assert artifacts(client, run) == {"clip.mp4", "policy"}
    assert not old.exists()
    client.download_artifacts(run.info.run_id, "policy", str(tmp_path))
    rollout = Rollout.of(Checkpoint.open(tmp_path / "policy"), {}, episodes=1, seed=0)
    assert len(list(rollout.play())) == 1
