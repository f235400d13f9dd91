"""Slurm: the batch script for a file's trials, and what a running task has been allocated."""

import math
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from procgen_kit.errors import InputError
from procgen_kit.experiment.machine import cpus_needed, gpus_needed
from procgen_kit.experiment.trial import Trial

_SECONDS_OF_WARNING = 180
"""Trials get a minute to save, and trackers and uploads a little more."""
_SCRIPT = """\
#!/bin/bash
{directives}
# Submit this with sbatch, whose flags override the lines above.

tasks=(
{tasks}
)
run=({command})
cd {folder} || exit

if [[ $1 == mlflow ]]; then  # `bash THIS_FILE mlflow` copies the finished runs into MLflow.
  exec "${{run[@]}}" --fill-mlflow
fi

"${{run[@]}}" --task="${{tasks[${{SLURM_ARRAY_TASK_ID:?submit this with sbatch}}]}}" &
pid=$!
trap 'out_of_time=1; kill -TERM $pid' USR1
trap : TERM  # Slurm sends it to the trainer too, which needs this shell to outlive it.
while kill -0 $pid 2>/dev/null; do wait $pid; done  # A signal ends `wait` early.
wait $pid
status=$?

if [[ $out_of_time && $status == 143 ]]; then
  scontrol requeue "${{SLURM_ARRAY_JOB_ID}}_${{SLURM_ARRAY_TASK_ID}}"
fi
exit $status
"""


def tasks_of(trials: Sequence[Trial]) -> dict[str, list[Trial]]:
    """Return the trials of each array task, by its name. A scheduler's or a search's share one."""
    tasks: dict[str, list[Trial]] = {}
    for trial in trials:
        is_joint = trial.experiment.scheduler or trial.experiment.search
        name = trial.name if is_joint else f"{trial.name} {trial.label}".strip()
        tasks.setdefault(name, []).append(trial)
    return tasks


def batch_script(trials: Sequence[Trial], command: Sequence[str], folder: Path) -> str:
    """Return a script whose array tasks each run `command --task=NAME` in `folder`."""
    tasks = tasks_of(trials)
    options = {
        "job-name": re.sub(r"[^\w.-]+", "-", trials[0].name, flags=re.ASCII),
        "array": f"0-{len(tasks) - 1}",
        "time": "04:00:00",
        "nodes": 1,
        "ntasks": 1,
        "cpus-per-task": max(math.ceil(cpus_needed(trial.config)) for trial in trials),
        "signal": f"B:USR1@{_SECONDS_OF_WARNING}",
        "open-mode": "append",
    }
    if gpus := max(math.ceil(gpus_needed(trial.config)) for trial in trials):
        options["gres"] = f"gpu:{gpus}"
    directives = [f"#SBATCH --{key}={value}" for key, value in options.items()]
    return _SCRIPT.format(
        directives="\n".join([*directives, "#SBATCH --requeue"]),
        tasks="\n".join(f"  {shlex.quote(name)}" for name in tasks),
        command=shlex.join(command),
        folder=shlex.quote(str(folder)),
    )


@dataclass(frozen=True)
class Allocation:
    """What Slurm has given this task on its node."""

    cpus: int
    gpus: int
    memory: float
    """In bytes."""


def allocation() -> Allocation:
    """Read Slurm's variables, since not every cluster confines a job to its share of the node."""
    cpus = _number("SLURM_CPUS_PER_TASK") or _number("SLURM_CPUS_ON_NODE")
    if not cpus:
        raise InputError("--task: is for a Slurm job, but SLURM_CPUS_ON_NODE is not set.")
    megabytes = _number("SLURM_MEM_PER_NODE") or _number("SLURM_MEM_PER_CPU") * cpus
    return Allocation(cpus, _number("SLURM_GPUS_ON_NODE"), megabytes * 2**20 or math.inf)


def _number(variable: str) -> int:
    return int(os.environ.get(variable) or 0)
