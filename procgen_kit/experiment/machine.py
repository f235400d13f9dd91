"""Fitting a trial to the CPUs and GPUs that exist, so that it never waits for more."""

import math
from dataclasses import dataclass

from procgen_kit.experiment.trial import Trial
from procgen_kit.learning.config import SamplingConfig


@dataclass(frozen=True)
class Machine:
    cpus: int
    gpus: int


def cpus_needed(config: SamplingConfig) -> float:
    return (
        config.num_cpus_for_main_process + config.num_env_runners * config.num_cpus_per_env_runner
    )


def gpus_needed(config: SamplingConfig) -> float:
    return config.num_gpus_per_learner + config.num_env_runners * config.num_gpus_per_env_runner


def fit(trial: Trial, machine: Machine) -> Trial:
    """Changes where the work is done, and never the number of envs or the batch."""
    return _fit_gpus(_fit_cpus(_fit_runners(trial, machine), machine), machine)


def threads_for(trial: Trial, machine: Machine, trials: int) -> int:
    """The cores that one trial gets when as many run side by side as can."""
    needs = ((machine.cpus, cpus_needed(trial.config)), (machine.gpus, gpus_needed(trial.config)))
    side_by_side = min([trials, *(int(have / need) for have, need in needs if need)])
    return max(1, machine.cpus // max(1, side_by_side))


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
        f" the batch of {config.train_batch_size:,} are unchanged."
    )
    return trial.with_config(notice, num_env_runners=runners, num_envs_per_env_runner=envs_each)


def _fit_cpus(trial: Trial, machine: Machine) -> Trial:
    config = trial.config
    if cpus_needed(config) <= machine.cpus:
        return trial
    runners = config.num_env_runners
    each = min(config.num_cpus_per_env_runner, _share(machine.cpus, runners + 1))
    main = min(config.num_cpus_for_main_process, _share(machine.cpus - runners * each, 1))
    notice = (
        f"Fitted to this machine's {machine.cpus} CPUs: the file asks for {cpus_needed(config):g},"
        " so its processes share those that there are. The envs and the batch are unchanged."
    )
    return trial.with_config(notice, num_cpus_for_main_process=main, num_cpus_per_env_runner=each)


def _fit_gpus(trial: Trial, machine: Machine) -> Trial:
    config = trial.config
    if not gpus_needed(config):
        return trial
    if not machine.gpus:
        notice = "Fitted to this machine: it has no GPU, so training runs on the CPU."
        return trial.with_config(notice, num_gpus_per_learner=0, num_gpus_per_env_runner=0)
    if config.num_env_runners <= _room_for_runners(config, machine.gpus):
        return trial
    share = _share(1, math.ceil((config.num_env_runners + 1) / machine.gpus))
    notice = f"Fitted to this machine's {machine.gpus} GPUs: each process gets {share:g} of one."
    learner = share if config.num_gpus_per_learner else 0
    return trial.with_config(notice, num_gpus_per_learner=learner, num_gpus_per_env_runner=share)


def _room_for_runners(config: SamplingConfig, gpus: int) -> float:
    """A share cannot straddle two GPUs, so comparing the totals is not enough."""
    each = config.num_gpus_per_env_runner
    if not each:
        return math.inf
    beside_learner = int((1 - config.num_gpus_per_learner) / each + 1e-9)
    return beside_learner + (gpus - 1) * int(1 / each + 1e-9)


def _share(total: float, parts: int) -> float:
    """Rounded down, and whole from 1 up, as Ray wants."""
    share = total / parts
    return math.floor(share) if share >= 1 else math.floor(share * 100) / 100
