"""Fitting a trial to the CPUs and GPUs that exist, so that it never waits for more."""

import math
from dataclasses import dataclass
from pathlib import Path

import joblib
import psutil
import torch

from procgen_kit.cpu import has_bfloat16
from procgen_kit.errors import InputError
from procgen_kit.experiment.trial import Trial
from procgen_kit.learning.config import SamplingConfig
from procgen_kit.learning.gpus import Gpus, find_gpus

_MEMORY_LIMITS = [
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
]


@dataclass(frozen=True)
class Machine:
    cpus: int
    gpus: int
    memory: float = math.inf
    """In bytes, where a trial's own process runs."""
    cpus_per_node: int | None = None
    """In a cluster, those of the smallest node."""
    has_bfloat16: bool = False
    """Whether its CPUs are known to multiply `bfloat16` themselves."""
    local_gpus: Gpus | None = None
    """What is known of the GPUs beside a trial's own process. Nothing is, in a joined cluster."""


def this_machine() -> Machine:
    """Return what this process may use, within its affinity and any container's limits."""
    limits = [file.read_text().strip() for file in _MEMORY_LIMITS if file.exists()]
    memory = min([psutil.virtual_memory().total, *map(int, filter(str.isdigit, limits))])
    gpus = find_gpus()
    return Machine(
        joblib.cpu_count(), len(gpus.names), memory, has_bfloat16=has_bfloat16(), local_gpus=gpus
    )


def _learners(config: SamplingConfig) -> int:
    return getattr(config, "num_learners", 0)


def _cpu_requests(config: SamplingConfig) -> dict[str, int]:
    """Each key that reserves CPUs, with the number of processes that it is for."""
    counts = {
        "num_cpus_for_main_process": 1,
        "num_cpus_per_env_runner": config.num_env_runners,
        "num_cpus_per_learner": _learners(config),
    }
    return {key: count for key, count in counts.items() if count}


def cpus_needed(config: SamplingConfig) -> float:
    return math.fsum(getattr(config, key) * count for key, count in _cpu_requests(config).items())


def gpus_needed(config: SamplingConfig) -> float:
    learner, runner = _gpu_shares(config)
    return max(1, _learners(config)) * learner + config.num_env_runners * runner


def local_device(config: SamplingConfig) -> torch.device:
    """Return the device on which a fitted trial's own process computes."""
    if getattr(config, "device", None) == "mps":
        return torch.device("mps")
    return torch.device("cuda" if config.num_gpus_per_learner and not _learners(config) else "cpu")


def _gpu_shares(config: SamplingConfig) -> tuple[float, float]:
    """Return the share of a GPU for each learner and each runner, given a named `device`."""
    device = getattr(config, "device", None)
    if device not in (None, "auto", "cuda"):
        return 0, 0
    return config.num_gpus_per_learner or float(device == "cuda"), config.num_gpus_per_env_runner


def fit(trial: Trial, machine: Machine) -> Trial:
    """Change where the work is done, but never the number of envs or the batch."""
    for step in (_choose_device, _fit_runners, _fit_learners, _fit_cpus, _fit_gpus, _fit_speed_ups):
        trial = step(trial, machine)
    return trial


def threads_for(trial: Trial, machine: Machine, trials: int) -> int:
    """Return the cores that one trial gets when as many run side by side as can."""
    needs = ((machine.cpus, cpus_needed(trial.config)), (machine.gpus, gpus_needed(trial.config)))
    side_by_side = min([trials, *(int(have / need) for have, need in needs if need)])
    return max(1, min(machine.cpus // max(1, side_by_side), machine.cpus_per_node or machine.cpus))


def _choose_device(trial: Trial, machine: Machine) -> Trial:
    """Turn `device` into shares of a GPU, and say which GPU is used or why none can be."""
    config, local = trial.config, machine.local_gpus or Gpus()
    device, (learner, runner) = getattr(config, "device", None), _gpu_shares(config)
    if device == "cuda" and not machine.gpus:
        cause = local.problem or "Remove the key to train on the CPU."
        raise InputError(f"config.device: is cuda, but no GPU is usable. {cause}")
    if device == "mps" and not torch.backends.mps.is_available():
        raise InputError("config.device: is mps, which needs a Mac with Apple silicon.")
    if device == "auto" and machine.gpus and local.names:
        learner = learner or 1
    notices = []
    if local.problem and (device == "auto" or gpus_needed(config)):
        notices.append(f"{local.problem} Until then, training runs on the CPU.")
    elif learner and machine.gpus and local.names:
        names = ", ".join(dict.fromkeys(local.names))
        notices.append(f"Training on the GPU ({names}). For the CPU, set config.device to cpu.")
    return trial.with_config(*notices, num_gpus_per_learner=learner, num_gpus_per_env_runner=runner)


def _fit_runners(trial: Trial, machine: Machine) -> Trial:
    config = trial.config
    if config.num_env_runners <= machine.cpus:
        return trial
    # A single remote runner would only take turns with the learner, at the price of a process.
    runners = max((n for n in range(2, machine.cpus) if config.num_envs % n == 0), default=0)
    envs_each = config.num_envs // max(runners, 1)
    where = f"{runners} runners step {envs_each} each" if runners else "the learner steps them all"
    notice = (
        f"Fitted to this machine's {machine.cpus} CPUs: instead of {config.num_env_runners} runners"
        f" with {config.num_envs_per_env_runner} envs each, {where}. The {config.num_envs} envs and"
        " the batch are unchanged."
    )
    return trial.with_config(notice, num_env_runners=runners, num_envs_per_env_runner=envs_each)


def _fit_learners(trial: Trial, machine: Machine) -> Trial:
    config, room = trial.config, machine.cpus
    if config.num_gpus_per_learner:
        room = min(room, machine.gpus * int(1 / config.num_gpus_per_learner + 1e-9))
    if _learners(config) <= room:
        return trial
    learners = room if room > 1 else 0
    notice = f"Fitted to this machine: num_learners is {learners}. The gradient is unchanged."
    return trial.with_config(notice, num_learners=learners)


def _fit_cpus(trial: Trial, machine: Machine) -> Trial:
    config, node = trial.config, machine.cpus_per_node or machine.cpus
    requests = _cpu_requests(config)
    processes, largest = sum(requests.values()), max(getattr(config, key) for key in requests)
    if cpus_needed(config) <= machine.cpus and largest <= (node if node == machine.cpus else 1):
        return trial
    # Equal parts that pack into the nodes with nothing left stranded.
    share = _share(node, math.ceil(processes / (machine.cpus // node)))
    changes = {key: share for key in requests if getattr(config, key) > share}
    if not changes:
        return trial
    notice = (
        f"Fitted to this machine's {machine.cpus} CPUs: the file asks for {cpus_needed(config):g},"
        " so its processes share those that there are. The envs and the batch are unchanged."
    )
    return trial.with_config(notice, **changes)


def _fit_gpus(trial: Trial, machine: Machine) -> Trial:
    config = trial.config
    if not gpus_needed(config):
        return trial
    if not machine.gpus:
        is_explained = machine.local_gpus and machine.local_gpus.problem
        notice = "Fitted to this machine: it has no GPU, so training runs on the CPU."
        notices = [] if is_explained else [notice]
        return trial.with_config(*notices, num_gpus_per_learner=0, num_gpus_per_env_runner=0)
    if config.num_env_runners <= _room_for_runners(config, machine.gpus):
        return trial
    share = _share(
        1, math.ceil((config.num_env_runners + max(1, _learners(config))) / machine.gpus)
    )
    notice = f"Fitted to this machine's {machine.gpus} GPUs: each process gets {share:g} of one."
    learner = share if config.num_gpus_per_learner else 0
    return trial.with_config(notice, num_gpus_per_learner=learner, num_gpus_per_env_runner=share)


def _fit_speed_ups(trial: Trial, machine: Machine) -> Trial:
    config = trial.config
    acts_on_gpu = config.num_gpus_per_learner and not _learners(config)
    acts_on_gpu = config.num_gpus_per_env_runner if config.num_env_runners else acts_on_gpu
    has_gpu = gpus_needed(config)
    is_native = machine.has_bfloat16 and local_device(config).type == "cpu"
    if has_gpu:  # A cluster's GPUs are not known here, so each of its processes judges its own.
        is_native = not machine.local_gpus or machine.local_gpus.has_bfloat16
    idle = [] if is_native else ["mixed_precision"]
    idle += [] if has_gpu else ["torch_compile"]
    idle += [] if acts_on_gpu else ["cuda_graphs", "overlap_inference"]
    if not (idle := [key for key in idle if getattr(config, key, False)]):
        return trial
    notice = f"Turned off, for want of hardware that gains from it: {', '.join(idle)}."
    return trial.with_config(notice, **dict.fromkeys(idle, False))


def _room_for_runners(config: SamplingConfig, gpus: int) -> float:
    """A share cannot straddle two GPUs, so comparing the totals is not enough."""
    each = config.num_gpus_per_env_runner
    if not each:
        return math.inf
    learners = max(1, _learners(config))
    beside_learners = (
        int((1 - config.num_gpus_per_learner) / each + 1e-9) if learners <= gpus else 0
    )
    return min(learners, gpus) * beside_learners + max(0, gpus - learners) * int(1 / each + 1e-9)


def _share(total: float, parts: int) -> float:
    """Rounded down, and whole from 1 up, as Ray wants."""
    share = total / parts
    return math.floor(share) if share >= 1 else math.floor(share * 100) / 100
