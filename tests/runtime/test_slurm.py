"""The batch script, run with Slurm's variables and signals, and a stand-in for `scontrol`."""

import os
import re
import signal
import subprocess
from unittest import mock

import pytest
from fork_server import shared_server
from helpers import SMALL_PPO, experiment, write, write_experiments
from processes import wait_for

from procgen_kit.api import Callbacks
from procgen_kit.cli import slurm_tasks
from procgen_kit.runs.result_files import read_results

JOB = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "1", "SLURM_ARRAY_TASK_ID": "1"}


@pytest.fixture(autouse=True)
def _in_a_job(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    for name, value in JOB.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def slurm(folder, top=None, iterations=1, name="a", **config):
    values = experiment(stop={"training_iteration": iterations}, top=top, **SMALL_PPO | config)
    file = write_experiments(folder, **{name: values})
    return "slurm", "-f", file, "--local-dir", folder / "my results", "-s", 1, "-s", 2


def test_a_task_saves_on_the_warning_requeues_and_resumes(cli, tmp_path):
    name = "it's $(touch run) `touch run`"
    command = slurm(tmp_path, iterations=10**6, name=name)
    script = write(tmp_path / "job.sh", cli(*command).stdout)
    assert "#SBATCH --array=0-1\n" in script.read_text()
    assert "#SBATCH --signal=B:USR1@" in script.read_text()
    write(tmp_path / "bin/scontrol", '#!/bin/sh\necho "$@" > requeued\n').chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    environment |= shared_server().environment

    def rows(seed):
        return [
            r for run in tmp_path.glob(f"my results/*/*seed={seed}*") for r in read_results(run)
        ]

    job = subprocess.Popen(["bash", script], env=environment, start_new_session=True)
    try:
        wait_for(lambda: rows(2) or job.poll() is not None)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(120) == 143
    finally:
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGKILL)
    assert (tmp_path / "requeued").read_text() == "requeue 7_1\n"
    assert not (tmp_path / "run").exists()
    saved = rows(2)
    assert saved[-1]["stop_reason"] == "interrupted"

    class StopAtOnce(Callbacks):
        def on_train_result(self, *, result, **_):
            result["done"] = True

    with mock.patch("procgen_kit.training.trainer.load_callbacks", StopAtOnce):
        assert "Resuming" not in cli(*command, "--task", f"{name} seed=1").stdout
        assert "Resuming" in cli(*command, "--task", f"{name} seed=2").stdout
    assert (len(rows(1)), rows(2)[:-1]) == (1, saved)


@pytest.mark.parametrize(
    ("uri", "is_tracked"), [("", False), ("sqlite:///a.db", False), ("http://127.0.0.1:9", True)]
)
def test_a_task_keeps_to_its_allocation_and_off_sqlite(cli, tmp_path, monkeypatch, uri, is_tracked):
    given = {"SLURM_CPUS_PER_TASK": "3", "SLURM_GPUS_ON_NODE": "2", "SLURM_MEM_PER_CPU": "100"}
    for name, value in (given | {"MLFLOW_TRACKING_URI": uri, "PROCGEN_KIT_NO_MLFLOW": "0"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(slurm_tasks, "train", train := mock.Mock(return_value=0))
    cli(*slurm(tmp_path, num_env_runners=2), "--task", "a seed=2")

    (trial,), _, destination, ray = train.call_args.args
    assert (trial.config.seed, destination.mlflow) == (2, is_tracked)
    assert (ray.cpus, ray.gpus, ray.in_process) == (3, 2, False)
    assert ray.object_store_memory == int(0.3 * 300 * 2**20)


def test_finished_runs_are_copied_into_mlflow_afterwards(cli, tmp_path, monkeypatch):
    cli(*slurm(tmp_path), "--task", "a seed=2")
    monkeypatch.setattr(slurm_tasks, "Tracker", tracker := mock.Mock())
    cli(*slurm(tmp_path), "--fill-mlflow")
    (run,) = tracker.call_args.args[0]
    assert (run.is_finished, run.trial.config.seed) == (True, 2)


def test_the_script_asks_for_what_the_trials_need(cli, tmp_path):
    def directives(*arguments, **config):
        return dict(re.findall(r"#SBATCH --(.+?)=(.+)", cli(*slurm(*arguments, **config)).stdout))

    grid = directives(tmp_path, lr={"grid_search": [0.1, 0.2, 0.3]}, num_gpus_per_learner=0.5)
    assert (grid["array"], grid["gres"]) == ("0-5", "gpu:1")
    asha = {"scheduler": {"type": "asha", "time_attr": "training_iteration"}}
    joint = directives(tmp_path, asha, num_env_runners=2)
    assert (joint["array"], joint["cpus-per-task"], joint.get("gres")) == ("0-0", "3", None)


def test_bad_input_is_refused(cli, tmp_path):
    command = slurm(tmp_path)
    assert "credentials" in cli(*command, "--upload-dir", "s3://me:secret@b/x", status=2).stderr
    assert "has no 'a seed=3'" in cli(*command, "--task", "a seed=3", status=2).stderr
    cli(*command, "--task", "a seed=1")
    assert "has changed" in cli(*slurm(tmp_path, lr=0.1), status=2).stderr
