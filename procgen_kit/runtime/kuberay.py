"""A KubeRay RayJob that trains an experiment."""

import math
import re
import shlex
from collections.abc import Sequence
from typing import Any

from procgen_kit.experiment.trial import Trial

IMAGE_HOME = "/home/aicrowd"
_GIB_PER_PROCESS = 4


def ray_job(trials: Sequence[Trial], arguments: Sequence[str], image: str) -> dict[str, Any]:
    """`arguments` follow `train`. The head holds a trial's own process; workers hold the rest."""
    configs = [trial.config for trial in trials]
    learners = max(getattr(config, "num_learners", 0) for config in configs)
    runners = max(config.num_env_runners for config in configs)

    def most(key: str) -> int:
        return math.ceil(max(float(getattr(config, key)) for config in configs))

    def group(name: str, count: int, cpus: int, gpus: int) -> dict[str, Any]:
        return {
            "groupName": name,
            "replicas": count,
            "minReplicas": count,
            "maxReplicas": count * len(trials),
            "rayStartParams": {},
            "template": _pod(name, image, cpus, gpus),
        }

    groups = [
        group("runners", runners, most("num_cpus_per_env_runner"), most("num_gpus_per_env_runner")),
        group("learners", learners, 1, most("num_gpus_per_learner")),
    ]
    head_gpus = 0 if learners else most("num_gpus_per_learner")
    command = ["python", f"{IMAGE_HOME}/train.py", *arguments, "--ray-address", "auto", "--resume"]
    name = re.sub(r"[^a-z0-9]+", "-", trials[0].name.lower())[:32].strip("-")
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": {"name": f"procgen-{name}".rstrip("-")},
        "spec": {
            "entrypoint": shlex.join(command),
            "backoffLimit": 5,  # A new cluster each time, which resumes from the storage.
            "shutdownAfterJobFinishes": True,
            "rayClusterSpec": {
                "rayVersion": "2.61.0",
                "enableInTreeAutoscaling": True,
                "headGroupSpec": {
                    "rayStartParams": {},
                    "template": _pod(
                        "head", image, most("num_cpus_for_main_process") + 1, head_gpus
                    ),
                },
                "workerGroupSpecs": [group for group in groups if group["replicas"]],
            },
        },
    }


def _pod(name: str, image: str, cpus: int, gpus: int) -> dict[str, Any]:
    cpus = max(1, cpus)
    limits: dict[str, Any] = {"cpu": cpus, "memory": f"{_GIB_PER_PROCESS * cpus}Gi"}
    if gpus:
        limits["nvidia.com/gpu"] = gpus
    resources = {"requests": dict(limits), "limits": dict(limits)}
    return {"spec": {"containers": [{"name": name, "image": image, "resources": resources}]}}
