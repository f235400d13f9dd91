"""RLlib's own PPO on starpilot with the kit's IMPALA CNN: the peer of benchmarks.ppo_speed.

It gets what a careful user would give it: EnvPool as one native vector env, `uint8` frames, no
remote runner, and every core for the learner. Ray is started as the kit starts it.
"""

import json
import sys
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

from models.impala_cnn_torch import ImpalaCNN, ImpalaOptions  # noqa: E402
from procgen_kit.environments.pools import load_qt  # noqa: E402
from procgen_kit.runtime.startup import local_ray, this_machine  # noqa: E402


class Starpilot(gymnasium.vector.VectorEnv[Any, Any, Any]):
    def __init__(self, num_envs: int) -> None:
        load_qt()
        import envpool

        self.pool = envpool.make_gymnasium(
            "StarpilotEasy-v0", num_envs=num_envs, channel_first=False
        )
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


class ImpalaModule(TorchRLModule, ValueFunctionAPI):
    def setup(self) -> None:
        self.body = ImpalaCNN(self.observation_space, ImpalaOptions())
        self.actor, self.critic = torch.nn.Linear(256, 15), torch.nn.Linear(256, 1)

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


def main(batch: int, iterations: int, out: Path) -> None:
    machine = this_machine()
    with local_ray(machine) as scratch:
        tune.register_env("starpilot", lambda config: Starpilot(config["num_envs"]))
        config = (
            PPOConfig()
            .environment("starpilot", disable_env_checking=True)
            .env_runners(
                num_env_runners=0,
                num_envs_per_env_runner=64,
                gym_env_vectorize_mode="vector_entry_point",
            )
            .resources(num_cpus_for_main_process=machine.cpus)
            .rl_module(rl_module_spec=RLModuleSpec(module_class=ImpalaModule))
            .training(train_batch_size_per_learner=batch, minibatch_size=2048, num_epochs=3)
            .training(lr=5e-4, gamma=0.999, lambda_=0.95, clip_param=0.2, use_kl_loss=False)
            .training(vf_loss_coeff=0.25, entropy_coeff=0.01, grad_clip=0.5)
        )

        class Recorder(tune.Callback):
            def on_trial_result(self, result: Any, **_: Any) -> None:
                steps = result["env_runners"]["num_env_steps_sampled"]
                row = {"timesteps_this_iter": steps, "time_this_iter_s": result["time_this_iter_s"]}
                with out.open("a") as stream:
                    stream.write(json.dumps(row) + "\n")

        stop = {"training_iteration": iterations}
        tune.run(
            "PPO",
            config=config,
            stop=stop,
            callbacks=[Recorder()],
            storage_path=str(scratch),
            verbose=0,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
