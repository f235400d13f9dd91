"""KubeRay: a RayJob for each task of a file, on a cluster that just holds one of its trials."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from procgen_kit.errors import InputError
from procgen_kit.experiment.trial import Trial
from procgen_kit.runtime.slurm import tasks_of

IMAGE_HOME = "/home/aicrowd"
_DEFAULT_CPUS = 4
_GIB_PER_CPU = 4


class _Request(NamedTuple):
    """What one process reserves, or all those of one pod."""

    cpus: float
    gpus: float


def ray_jobs(
    trials: Sequence[Trial], arguments: Sequence[str], image: str, cpus: int | None = None
) -> list[dict[str, Any]]:
    """Return the RayJobs that run `train` with `arguments`, on pods of `cpus` CPUs each.

    A trial's own process has to run on the head, where its run directory is. So independent trials
    get a cluster each, and only those of a scheduler or a search share one.
    """
    tasks, jobs = tasks_of(trials), []
    for index, (task, own) in enumerate(tasks.items()):
        name = re.sub(r"[^a-z0-9]+", "-", own[0].name.lower())[:32].strip("-")
        command = ["python", f"{IMAGE_HOME}/train.py", *arguments, "--ray-address", "auto"]
        command += ["--resume", f"--task={task}"]
        parts = ["procgen", name, str(index) if len(tasks) > 1 else ""]
        jobs.append(
            {
                "apiVersion": "ray.io/v1",
                "kind": "RayJob",
                "metadata": {"name": "-".join(filter(None, parts))},
                "spec": {
                    "entrypoint": shlex.join(command),
                    "backoffLimit": 5,  # A new cluster each time, which resumes from the storage.
                    "shutdownAfterJobFinishes": True,
                    "rayClusterSpec": _cluster(_processes(own), image, cpus),
                },
            }
        )
    return jobs


def _processes(trials: Sequence[Trial]) -> list[_Request]:
    """Return the requests of the largest trial's processes, with the trial's own first."""

    def most(key: str) -> float:
        return max(float(getattr(trial.config, key, 0)) for trial in trials)

    learners, runners = int(most("num_learners")), int(most("num_env_runners"))
    learner = _Request(most("num_cpus_per_learner"), most("num_gpus_per_learner"))
    runner = _Request(most("num_cpus_per_env_runner"), most("num_gpus_per_env_runner"))
    main = _Request(most("num_cpus_for_main_process"), 0 if learners else learner.gpus)
    return [main, *[learner] * learners, *[runner] * runners]


def _pack(processes: Sequence[_Request], cpus: float) -> list[_Request]:
    """Put each process in the first pod with room, and return the pods' totals.

    Kubernetes hands out whole GPUs, so processes can share one only within a pod.
    """
    main, *others = processes
    pods = [main]
    for process in sorted(others, key=lambda each: -each.gpus):
        for index, pod in enumerate(pods):
            both = _Request(round(pod.cpus + process.cpus, 6), round(pod.gpus + process.gpus, 6))
            if both.cpus <= cpus and both.gpus <= max(1, math.ceil(pod.gpus)):
                pods[index] = both
                break
        else:
            pods.append(process)
    return pods


def _cluster(processes: Sequence[_Request], image: str, cpus: int | None) -> dict[str, Any]:
    """All pods get the same CPUs, since a trial takes as many threads as the smallest node has."""
    largest = max(process.cpus for process in processes)
    if cpus is None:  # Enough that no GPU stays half used for want of a CPU beside it.
        sharing = _pack([processes[0], *(each for each in processes[1:] if each.gpus)], math.inf)
        cpus = math.ceil(max(_DEFAULT_CPUS, largest, *(pod.cpus for pod in sharing)))
    elif cpus < largest:
        raise InputError(f"--pod-cpus: is {cpus}, but one of the processes asks for {largest:g}.")
    head, *workers = (math.ceil(pod.gpus) for pod in _pack(processes, cpus))
    return {
        "rayVersion": "2.61.0",
        "authOptions": {"mode": "token"},  # Ray's head does not start without a token.
        "headGroupSpec": {"rayStartParams": {}, "template": _pod("head", image, cpus, head)},
        "workerGroupSpecs": [
            {
                "groupName": f"gpu-{gpus}" if gpus else "cpu",
                **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), count),
                "rayStartParams": {},
                "template": _pod("worker", image, cpus, gpus),
            }
            for gpus, count in Counter(workers).items()
        ],
    }


def _pod(name: str, image: str, cpus: int, gpus: int) -> dict[str, Any]:
    limits: dict[str, Any] = {"cpu": cpus, "memory": f"{_GIB_PER_CPU * cpus}Gi"}
    if gpus:
        limits["nvidia.com/gpu"] = gpus
    resources = {"requests": dict(limits), "limits": dict(limits)}
    return {"spec": {"containers": [{"name": name, "image": image, "resources": resources}]}}
