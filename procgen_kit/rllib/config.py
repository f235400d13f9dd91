"""The RLlib AlgorithmConfig that places a trial's runners and learner."""

import math

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from procgen_kit.rllib.job import Job
from procgen_kit.rllib.learner import DenseLearner, SpacesModule
from procgen_kit.rllib.runner import DenseEnvRunner


class DenseConfig(AlgorithmConfig):
    """Holds only resources. The algorithm's own options are validated and kept in the job.

    `seed` stays unset: RLlib would turn on torch's deterministic mode, which is slower.
    """

    job: Job

    def for_job(self, job: Job) -> "DenseConfig":
        self.job, config = job, job.experiment["config"]
        learners = config.get("num_learners", 0)
        self.env_runners(
            env_runner_cls=DenseEnvRunner,
            num_env_runners=config["num_env_runners"],
            num_cpus_per_env_runner=ray_amount(config["num_cpus_per_env_runner"]),
            num_gpus_per_env_runner=config["num_gpus_per_env_runner"],
            create_local_env_runner=False,
            add_default_connectors_to_env_to_module_pipeline=False,
            add_default_connectors_to_module_to_env_pipeline=False,
            merge_env_runner_states=False,
            broadcast_env_runner_states=False,
        )
        self.learners(
            learner_class=DenseLearner,
            num_learners=learners,
            num_cpus_per_learner=ray_amount(config["num_cpus_per_learner"]) if learners else 0,
            num_gpus_per_learner=config["num_gpus_per_learner"],
            add_default_connectors_to_learner_pipeline=False,
        )
        self.resources(num_cpus_for_main_process=ray_amount(config["num_cpus_for_main_process"]))
        self.debugging(log_sys_usage=False, log_level="ERROR")
        self._dont_auto_sync_env_runner_states = True
        return self

    @property
    def is_online(self) -> bool:
        return True

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(module_class=SpacesModule, model_config={})


def ray_amount(cpus: float) -> float:
    """Ray takes no empty bundle, and no fraction above 1."""
    return math.floor(cpus) if cpus > 1 else max(cpus, 0.001)
