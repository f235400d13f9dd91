import shlex

import pytest
import yaml
from helpers import SMALL_PPO, experiment, make_trial, results, write_experiments

from procgen_kit.experiment.machine import Machine, fit, threads_for
from procgen_kit.loading.trials import load_trials
from procgen_kit.runtime.kuberay import ray_jobs

FILE = "experiments/impala-baseline.yaml"
COMMAND = ("kuberay", "-f", FILE, "--image", "mine:1")


def pods(job):
    """Return each pod's CPUs and GPUs, the head's first."""
    cluster = job["spec"]["rayClusterSpec"]
    found = []
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        (container,) = group["template"]["spec"]["containers"]
        assert container["image"] == "mine:1"
        limits = container["resources"]["limits"]
        found += [(limits["cpu"], limits.get("nvidia.com/gpu", 0))] * group.get("replicas", 1)
    return found


def test_each_trial_of_a_sweep_gets_a_job_that_resumes(cli):
    arguments = ["--set", "config.num_env_runners=4", "--set", "config.lr=[[0, 1], [9, 0]]"]
    arguments += ["-s", "1", "-s", "2", "--upload-dir", "s3://bucket/my runs"]
    jobs = list(yaml.safe_load_all(cli(*COMMAND, *arguments, "--pod-cpus", 3).stdout))
    assert len({job["metadata"]["name"] for job in jobs}) == 2
    assert len({job["spec"]["entrypoint"] for job in jobs}) == 2
    for job in jobs:
        assert (job["apiVersion"], job["kind"]) == ("ray.io/v1", "RayJob")
        command = shlex.split(job["spec"]["entrypoint"])
        assert {*arguments, f"/home/aicrowd/{FILE}", "--resume", "--ray-address"} <= set(command)
        assert job["spec"]["backoffLimit"] > 0
        assert job["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}
        assert pods(job) == [(3, 1), (3, 0)]


def test_a_schedulers_trials_share_one_job(cli):
    arguments = ["--set", "scheduler={type: asha}", "-s", "1", "-s", "2", "--upload-dir", "s3://a"]
    assert len(list(yaml.safe_load_all(cli(*COMMAND, *arguments).stdout))) == 1


@pytest.mark.parametrize(
    ("runners", "runner_gpus", "learners", "learner_gpus", "cpus", "expected"),
    [
        (0, 0, 0, 0, None, [(4, 0)]),
        (4, 0.1, 0, 0.5, None, [(5, 1)]),
        (6, 0.1, 0, 0.4, None, [(7, 1)]),
        (4, 0.1, 0, 0.5, 3, [(3, 1), (3, 1)]),
        (3, 0.6, 0, 0, None, [(4, 1)] * 3),  # A share cannot straddle two GPUs.
        (8, 0, 0, 1, None, [(4, 1), (4, 0), (4, 0)]),
        (2, 0, 4, 0.5, None, [(4, 1), (4, 1)]),
    ],
)
def test_the_pods_just_hold_a_trial(runners, runner_gpus, learners, learner_gpus, cpus, expected):
    trial = make_trial(
        num_env_runners=runners,
        num_gpus_per_env_runner=runner_gpus,
        num_learners=learners,
        num_gpus_per_learner=learner_gpus,
    )
    (job,) = ray_jobs([trial], [], "mine:1", cpus)
    assert pods(job) == expected
    sizes, gpus = zip(*pods(job), strict=True)
    cluster = Machine(sum(sizes), sum(gpus), cpus_per_node=min(sizes))
    assert fit(trial, cluster).config == trial.config
    assert threads_for(trial, cluster, 1) == sizes[0]


def test_each_job_trains_and_resumes_only_its_own_trial(cli, tmp_path):
    file = write_experiments(tmp_path, a=experiment(stop={"training_iteration": 1}, **SMALL_PPO))
    shared = ["-f", file, "-s", 1, "-s", 2, "--upload-dir", (tmp_path / "bucket").as_uri()]
    jobs = ray_jobs(load_trials(file, [], [1, 2]), [], "mine:1")
    tasks = [shlex.split(job["spec"]["entrypoint"])[-2:] for job in jobs]
    # Each pod has an empty disk. The third is the first job's second attempt.
    for pod, (task, iterations) in enumerate([(tasks[0], 1), (tasks[1], 1), (tasks[0], 2)]):
        local = ["--local-dir", tmp_path / f"pod{pod}", "--in-process"]
        cli("train", *shared, *task, *local, "--set", f"stop.training_iteration={iterations}")
        assert len(results(tmp_path / f"pod{pod}")) == iterations
    assert results(tmp_path / "pod2")[0] == results(tmp_path / "pod0")[0]
    assert len(list((tmp_path / "bucket").rglob("result.json"))) == 2


def test_refuses_credentials_and_pods_that_are_too_small(cli):
    refusal = cli(*COMMAND, "--upload-dir", "s3://key:hush@bucket", status=2).stderr
    assert "credentials" in refusal
    assert "hush" not in refusal
    small = ["--pod-cpus", 2, "--set", "config.num_cpus_for_main_process=3"]
    assert "asks for 3" in cli(*COMMAND, "--upload-dir", "s3://a", *small, status=2).stderr
