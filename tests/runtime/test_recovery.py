"""Real processes and real signals."""

import os
import signal

import psutil
import pytest
from helpers import SMALL_PPO, experiment, kit, newest_checkpoint, results, write, write_experiments
from processes import Training

import procgen_kit as pk
from procgen_kit.checkpoints.checkpoint import Checkpoint

PLUG_INS = """
    import os, pathlib, time
    from gymnasium.envs.classic_control import CartPoleEnv
    from procgen_kit.api import Options, register_env

    class Trouble(Options):
        kind: str = "none"

    @register_env("troubled", Trouble)
    class Troubled(CartPoleEnv):
        steps = 0

        def __init__(self, options):
            super().__init__()
            self.kind = options.kind

        def step(self, action):
            self.steps += 1
            if self.kind == "bug":
                return {}["the user's bug"]
            if self.kind == "exit" and self.steps == 70 and not os.path.exists("died"):
                pathlib.Path("died").touch()
                os._exit(1)
            if os.path.exists("be slow"):
                pathlib.Path("is slow").touch()
                time.sleep(0.5)
            observation, reward, *rest = super().step(action)
            is_nan = self.kind == "nan" and self.steps > 70
            return observation, float("nan") if is_nan else reward, *rest
"""
EVERY_ITERATION = {"checkpoint_freq": 1, "keep_checkpoints_num": 2}


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "envs/troubled.py", PLUG_INS)
    return tmp_path


def troubled(kind="none", stop=None, top=None, **config):
    return experiment(
        "troubled", stop=stop, top=top, env_config={"kind": kind}, **SMALL_PPO | config
    )


@pytest.mark.ray
def test_a_run_survives_sigterm_sigkill_and_sigint(folder):
    file = write_experiments(folder, a=troubled(stop={"timesteps_total": 10**9}))

    with Training(file, forked=False) as training:  # During sampling that would take minutes.
        training.until(lambda: len(training.rows()) >= 2)
        (folder / "be slow").touch()
        training.until((folder / "is slow").exists)
        os.killpg(training.process.pid, signal.SIGTERM)
        training.finish(128 + signal.SIGTERM)
    (folder / "be slow").unlink()
    last = training.rows()[-1]
    assert last["stop_reason"] == "interrupted"
    assert last["timesteps_this_iter"] <= 256
    assert Checkpoint.open(newest_checkpoint(folder)).description.result == last

    with Training(file, "--resume", forked=False) as training:
        training.until(lambda: len(training.rows()) > last["training_iteration"] + 2)
        training.process.kill()
        training.finish(-signal.SIGKILL)

    with Training(file, "--resume", "--in-process") as training:
        training.until(lambda: "steps/s" in training.output)
        training.process.send_signal(signal.SIGINT)
        training.finish(128 + signal.SIGINT)
    assert f"at {last['timesteps_total']:,} steps" in training.output
    assert "Traceback" not in training.output
    rows = training.rows()
    assert [row["training_iteration"] for row in rows] == list(range(1, len(rows) + 1))
    for key in ("timesteps_total", "time_total_s", "episodes_total"):
        assert [row[key] for row in rows] == sorted(row[key] for row in rows)


@pytest.mark.ray
def test_a_killed_runner_is_replaced(folder):
    file = write_experiments(folder, a=troubled(num_env_runners=2))
    with Training(file) as training:
        training.until(training.rows)
        runners = [p for p in training.descendants() if "DenseEnvRunner" in " ".join(p.cmdline())]
        runners[0].kill()
        psutil.wait_procs(runners[:1], 10)

        def is_back():
            health = training.rows()[-1]["fault_tolerance"]
            return health["num_remote_worker_restarts"] and health["num_healthy_workers"] == 2

        training.until(is_back)
        training.process.terminate()
        training.finish(128 + signal.SIGTERM)
    assert any(row["fault_tolerance"]["num_healthy_workers"] == 1 for row in training.rows())


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    write(folder / "envs/troubled.py", PLUG_INS)
    file = write_experiments(
        folder,
        bug=troubled("bug", num_env_runners=1),
        exit=troubled("exit", {"timesteps_total": 1000}, EVERY_ITERATION),
    )
    return folder / "out", kit("train", "-f", file, "--local-dir", "out", cwd=folder, status=1)


@pytest.mark.ray
def test_a_bug_fails_its_own_trial_with_the_users_traceback(sweep):
    folder, process = sweep
    assert "1 of 2 trials failed" in process.stderr
    for text in process.stderr, next(folder.glob("bug/*/error.txt")).read_text():
        assert 'troubled.py", line' in text
        assert 'KeyError: "the user\'s bug"' in text


def test_a_non_finite_loss_leaves_the_last_good_checkpoint(folder, cli):
    pk.use_workspace(folder)
    file = write_experiments(folder, nan=troubled("nan", top=EVERY_ITERATION))
    process = cli("train", "-f", file, "--local-dir", folder, "--in-process", status=1)
    assert "stopped being finite" in process.stderr
    checkpoint = Checkpoint.open(newest_checkpoint(folder / "nan"))
    assert checkpoint.description.result["training_iteration"] == 2
    assert all(weight.isfinite().all() for weight in checkpoint.weights().values())


@pytest.mark.ray
def test_a_trial_whose_process_dies_resumes_by_itself(sweep):
    rows = results(sweep[0] / "exit")
    assert [row["timesteps_total"] for row in rows] == [256, 512, 768, 1000]
    assert rows[1]["pid"] != rows[2]["pid"]


def test_the_time_limit_ends_the_run_inside_a_long_iteration(tmp_path):
    given = experiment(stop={"time_total_s": 5}, **SMALL_PPO | {"num_epochs": 10**6})
    with pk.Trainer(given, local_dir=tmp_path) as trainer:
        trainer.train()
    (row,) = results(tmp_path)
    assert row["stop_reason"] == "time_total_s"
    assert row["time_total_s"] < 5
    assert Checkpoint.open(newest_checkpoint(tmp_path)).description.result == row
