import os
import signal

import pytest
import ray
import safetensors.torch
import torch
from fork_server import shared_server
from helpers import SMALL_PPO, experiment, kit, newest_checkpoint, results, write, write_experiments
from processes import Training
from ray.cluster_utils import Cluster

from procgen_kit.runtime.ray_internals import contained_start_up

MODEL = """
    import ray
    from torch import nn
    from procgen_kit.api import register_model

    @register_model("only_here")
    def make(space, options):
        if ray.is_initialized():
            print(ray.get_runtime_context().get_node_id(), __file__, file=open({log!r}, "a"))
        return nn.Linear(4, 8)
"""


@pytest.mark.ray
def test_two_learners_take_the_same_steps_as_one(tmp_path):
    """One iteration of several steps, in minibatches that do not halve evenly."""
    config = SMALL_PPO | {"seed": 0, "minibatch_size": 86, "num_epochs": 2, "lr": 0.01}
    file = write_experiments(
        tmp_path,
        one=experiment(stop={"training_iteration": 1}, num_env_runners=1, **config),
        two=experiment(stop={"training_iteration": 1}, num_env_runners=1, num_learners=2, **config),
    )
    kit("train", "-f", file, "--local-dir", tmp_path, "--ray-num-cpus", 2)
    load = safetensors.torch.load_file
    one, two = (
        load(newest_checkpoint(tmp_path / n) / "policy.safetensors") for n in ("one", "two")
    )
    torch.testing.assert_close(two, one, atol=1e-4, rtol=0)
    one, two = (
        results(tmp_path / name)[0]["learners"]["default_policy"] for name in ("one", "two")
    )
    assert two == pytest.approx(one, rel=1e-3, abs=1e-5)


@pytest.fixture
def cluster(monkeypatch):
    """Two nodes on loopback, started with the kit's own precautions, far from the workspace."""
    for name, value in shared_server().environment.items():
        monkeypatch.setenv(name, value)
    node = {"num_cpus": 2, "resources": {"TPU": 0}, "include_dashboard": False}
    quick = {"health_check_period_ms": 1000, "health_check_initial_delay_ms": 1000}
    with contained_start_up(on_start=id):
        nodes = Cluster(initialize_head=True, head_node_args=node | {"_system_config": quick})
        try:
            yield nodes, nodes.add_node(**node)
        finally:
            nodes.shutdown()
            ray.shutdown()


@pytest.mark.ray
def test_a_cluster_gets_the_workspace_and_survives_the_loss_of_a_node(cluster, tmp_path):
    nodes, second = cluster
    log = tmp_path / "loaded.log"
    write(tmp_path / "models/only_here.py", MODEL.format(log=str(log)))
    config = SMALL_PPO | {"model": {"custom_model": "only_here"}, "num_env_runners": 2}
    file = write_experiments(tmp_path, a=experiment(**config))
    bucket = (tmp_path / "bucket").as_uri()

    with Training(file, "--ray-address", nodes.address, "--upload-dir", bucket) as training:
        training.until(training.rows)
        loads = [line.split() for line in log.read_text().splitlines()]
        assert any(node == second.node_id and str(tmp_path) not in path for node, path in loads)
        before = len(training.rows())
        nodes.remove_node(second, allow_graceful=False)

        def has_recovered():
            rows = training.rows()[before:]
            health = [row["fault_tolerance"]["num_healthy_workers"] for row in rows]
            return len(rows) > 5 and min(health[:-3]) < 2

        training.until(has_recovered)
        os.kill(training.process.pid, signal.SIGTERM)
        training.finish(128 + signal.SIGTERM)
    assert results(tmp_path / "bucket") == training.rows()
    assert "Episode #4" in kit("rollout", f"{bucket}/a", cwd=tmp_path).stdout


@pytest.mark.ray
@pytest.mark.slow
def test_replay_whole_episodes_and_agents_work_across_processes(tmp_path):
    small = {"model": {"fcnet_hiddens": [8]}, "num_envs_per_env_runner": 4}
    replay = small | {"num_steps_sampled_before_learning_starts": 100, "hiddens": []}
    stop, episodic = {"timesteps_total": 1200}, {"batch_mode": "complete_episodes"}
    runs = {
        "apex": experiment(run="APEX", stop=stop, num_env_runners=2, **replay),
        "qmix": experiment("errands", "QMIX", stop, num_learners=2, sequence_length=4, **replay),
        "mappo": experiment("errands", "MAPPO", stop, num_env_runners=2, **SMALL_PPO | episodic),
    }
    file, out = write_experiments(tmp_path, **runs), tmp_path / "out"
    kit("train", "-f", file, "--local-dir", out, "--ray-num-cpus", 3)
    for name in runs:
        rows = results(out / name)
        assert rows[-1]["timesteps_total"] == 1200
        assert rows[0]["learners"]["default_policy"]["grad_norm"] > 0
    kit("report", out, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "QMIX" in page
    assert page.count("<video") >= 1
