"""RLlib's own PPO, under Tune.

It gets what a careful user would give it: EnvPool as one native vector env, `uint8` frames, no
remote runner, and every core for the learner. Ray is started as the kit starts it.
"""

import os
from pathlib import Path
from typing import Any

from procgen_kit.runtime.settings import apply_ray_settings

apply_ray_settings()

import gymnasium  # noqa: E402
import torch  # noqa: E402
from ray import tune  # noqa: E402
from ray.rllib.algorithms.ppo import PPOConfig  # noqa: E402
from ray.rllib.core.rl_module.apis import ValueFunctionAPI  # noqa: E402
from ray.rllib.core.rl_module.rl_module import RLModuleSpec  # noqa: E402
from ray.rllib.core.rl_module.torch import TorchRLModule  # noqa: E402

from benchmarks import workloads  # noqa: E402
from procgen_kit.experiment.machine import this_machine  # noqa: E402
from procgen_kit.runtime.startup import local_ray  # noqa: E402


class Pool(gymnasium.vector.VectorEnv[Any, Any, Any]):
    def __init__(self, load: workloads.Workload, num_envs: int) -> None:
        self.pool = load.make_pool(num_envs)
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}
        self.single_observation_space = self.pool.observation_space
        self.single_action_space = self.pool.action_space
        batched = gymnasium.vector.utils.batch_space
        self.observation_space = batched(self.single_observation_space, num_envs)
        self.action_space = batched(self.single_action_space, num_envs)

    def reset(self, **kwargs: Any) -> Any:
        return self.pool.reset()[0], {}

    def step(self, actions: Any) -> Any:
        return *self.pool.step(actions)[:4], {}


class Module(TorchRLModule, ValueFunctionAPI):
    def setup(self) -> None:
        load = workloads.WORKLOADS[self.model_config["network"]]
        self.body = load.make_network()
        self.actor = torch.nn.Linear(load.width, self.action_space.n)
        self.critic = torch.nn.Linear(load.width, 1)

    def _forward(self, batch: Any, **kwargs: Any) -> Any:
        features = self.body(batch["obs"])
        return {"action_dist_inputs": self.actor(features), "embeddings": features}

    def _forward_exploration(self, batch: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return {"action_dist_inputs": self._forward(batch)["action_dist_inputs"]}

    def compute_values(self, batch: Any, embeddings: Any = None) -> Any:
        if embeddings is None:  # For the advantages, which need no gradient.
            with torch.no_grad():
                embeddings = self.body(batch["obs"])
        return self.critic(embeddings).squeeze(-1)


def main(load: workloads.Workload, folder: Path) -> None:
    machine = this_machine()
    with local_ray(machine):
        tune.register_env("pool", lambda config: Pool(load, config["num_envs"]))
        module = RLModuleSpec(module_class=Module, model_config={"network": load.network})
        config = (
            PPOConfig()
            .environment("pool", disable_env_checking=True)
            .env_runners(
                num_env_runners=0,
                num_envs_per_env_runner=load.envs,
                gym_env_vectorize_mode="vector_entry_point",
            )
            .resources(num_cpus_for_main_process=machine.cpus)
            .rl_module(rl_module_spec=module)
            .training(train_batch_size_per_learner=load.batch, minibatch_size=load.minibatch)
            .training(num_epochs=load.epochs, lr=workloads.LR, grad_clip=workloads.GRAD_CLIP)
            .training(gamma=workloads.GAMMA, lambda_=workloads.LAMBDA, clip_param=workloads.CLIP)
            .training(vf_loss_coeff=workloads.VALUE, entropy_coeff=workloads.ENTROPY)
            .training(use_kl_loss=False)
        )

        class Recorder(tune.Callback):
            def on_trial_result(self, result: Any, **_: Any) -> None:
                workloads.report_update(folder, int(result["num_env_steps_sampled_lifetime"]))

        os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"  # One of them writes a result.json.
        tune.run("PPO", config=config, callbacks=[Recorder()], storage_path=str(folder), verbose=0)


if __name__ == "__main__":
    main(*workloads.peer_arguments())
