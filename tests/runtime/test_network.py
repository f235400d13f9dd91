"""The kit asks nothing of the network, in Python or in Ray's C++ daemons."""

import shutil
import sys

import pytest
from fork_server import ForkServer
from helpers import ROOT, SMALL_PPO, experiment, kit, run, write_experiments

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="the guard needs a C compiler")


@pytest.fixture
def guard(tmp_path):
    """The environment that loads the guard, and a function that reads its log."""
    library, log = tmp_path / "guard.so", tmp_path / "network.log"
    source = ROOT / "tests/network_guard.c"
    run(["cc", "-shared", "-fPIC", f'-DLOG="{log}"', "-o", library, source, "-ldl"])
    return {"LD_PRELOAD": library}, lambda: set(log.read_text().splitlines())


def test_the_guard_refuses_and_records(guard):
    """127.0.0.2 is loopback too, so nothing leaves the machine even if the guard is broken."""
    environment, attempts = guard
    code = "import socket; socket.socket().connect(('127.0.0.2', 9))"
    assert "PermissionError" in run([sys.executable, "-c", code], env=environment, status=1).stderr
    assert any(line.startswith("refused connect 127.0.0.2") for line in attempts())


@pytest.mark.ray
def test_training_and_rollout_stay_on_loopback(guard, tmp_path):
    environment, attempts = guard
    (home := tmp_path / "home").mkdir()
    environment |= {"PROCGEN_KIT_NO_MLFLOW": 0, "HOME": home, "RAY_ADDRESS": "127.0.0.2:6379"}
    config = SMALL_PPO | {
        "num_env_runners": 1,
        "num_learners": 2,
        "model": {},
        "env_config": {"env_name": "bossfight"},
    }
    file = write_experiments(
        tmp_path, a=experiment("procgen_env_wrapper", stop={"training_iteration": 2}, **config)
    )
    environment = {name: str(value) for name, value in environment.items()}
    with ForkServer(environment) as server:  # It imports under the guard, and its forks keep it.
        # train.py is a real process, which applies the kit's settings before it imports Ray.
        environment |= server.environment
        run([sys.executable, ROOT / "train.py", "-f", file], env=environment)
        kit("rollout", "-f", file, "--video-dir", tmp_path / "videos", env=environment)

    assert [line for line in attempts() if line.startswith("refused")] == []
    listeners = {line.split()[-1] for line in attempts() if line.startswith("allowed listen")}
    assert {"gcs_server", "raylet"} < listeners  # The workers are guarded too.
    assert "ray_results" in (names := {path.name for path in home.iterdir()})
    assert "ray_bootstrap_config.yaml" not in names
