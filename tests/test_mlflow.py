import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest
from helpers import SMALL_PPO, experiment, kit, results, write, write_experiments
from processes import Training, wait_for

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
ON = {"PROCGEN_KIT_NO_MLFLOW": "0"}


def client_of(uri):
    import mlflow

    return mlflow.MlflowClient(uri)


def runs_of(client, name):
    found = client.get_experiment_by_name(name)
    return client.search_runs([found.experiment_id]) if found else []


def steps_of(client, run, key="learners/default_policy/entropy"):
    return sorted(metric.step for metric in client.get_metric_history(run.info.run_id, key))


def test_a_trial_is_one_run_across_a_kill_and_a_resume(tmp_path):
    write(
        tmp_path / "callbacks.py",
        """
        import os, time
        from procgen_kit.api import Callbacks

        class CustomCallbacks(Callbacks):
            def on_train_result(self, *, result, **kwargs):
                result["odd $name/.."] = 1
                if result["training_iteration"] == 4 and os.environ.get("STALL"):
                    time.sleep(600)
        """,
    )
    stop, top = {"timesteps_total": 1536}, {"checkpoint_freq": 2}
    file = write_experiments(tmp_path, a=experiment(stop=stop, top=top, **SMALL_PPO, lr=0.001))
    database = tmp_path / "out/mlflow.db"
    with Training(file, env=ON | {"STALL": "1"}) as training:
        training.until(lambda: len(training.rows()) == 3 and database.exists())
        os.killpg(training.process.pid, signal.SIGKILL)
        training.finish(-signal.SIGKILL)
    client = client_of(f"sqlite:///{database}")
    assert [run.info.status for run in runs_of(client, "a")] == ["KILLED"]

    with Training(file, "--resume", "--set", "stop.timesteps_total=2048", env=ON) as training:
        training.finish(0)
    (run,) = runs_of(client, "a")
    assert run.info.status == "FINISHED"
    assert steps_of(client, run) == list(range(256, 2049, 256))
    assert run.data.params["config.lr"] == "0.001"
    assert run.data.tags["now.stop.timesteps_total"] == "2048"
    assert run.data.metrics["episode_reward_mean"] == results(tmp_path)[-1]["episode_reward_mean"]
    assert {each.path for each in client.list_artifacts(run.info.run_id)} == {"clip.mp4", "policy"}
    policy = client.download_artifacts(run.info.run_id, "policy", str(tmp_path))
    assert "Mean return" in kit("rollout", policy, "--episodes", 1).stdout


@contextlib.contextmanager
def server(folder, port):
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--workers", "1"]
    command += ["--port", str(port), "--backend-store-uri", "sqlite:///server.db"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True) as process:
        try:
            wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_server_that_is_down_stops_nothing_and_catches_up_later(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    uri = f"http://127.0.0.1:{port}"
    file = write_experiments(tmp_path, a=experiment(stop={"timesteps_total": 512}, **SMALL_PPO))
    command = ("train", "-f", file, "--local-dir", tmp_path / "out")
    environment = ON | {"MLFLOW_TRACKING_URI": uri}
    assert "MLflow cannot be written to" in kit(*command, env=environment).stderr
    assert results(tmp_path)[-1]["timesteps_total"] == 512

    with server(tmp_path, port):
        assert "MLflow" not in kit(*command, "--resume", env=environment).stderr
        client = client_of(uri)
        (run,) = runs_of(client, "a")
        assert (run.info.status, steps_of(client, run)) == ("FINISHED", [256, 512])
        assert len(client.list_artifacts(run.info.run_id, "policy")) == 2
    assert not (tmp_path / "out/mlflow.db").exists()
