"""A wrapper around Procgen. Put this file in envs/ and use `env: survival_bonus`."""

import procgen_kit as pk

# isort: split
from envs.procgen_env_wrapper import ProcgenOptions, make_procgen
from procgen_kit.api import VectorWrapper, register_vector_env


class BonusOptions(ProcgenOptions):
    bonus: float = 0.01


class SurvivalBonus(VectorWrapper):
    def __init__(self, env, bonus):
        super().__init__(env)
        self.bonus = bonus

    def step(self, actions, rows):
        step = self.env.step(actions, rows)
        return step._replace(rewards=step.rewards + self.bonus)


@register_vector_env("survival_bonus", BonusOptions)
def survival_bonus(options, seeds):
    """Procgen with a small reward for each step. Results still show the game's own reward."""
    return SurvivalBonus(make_procgen(options, seeds), options.bonus)


if __name__ == "__main__":
    config = {"env_config": {"env_name": "bigfish"}, "train_batch_size": 128, "num_epochs": 1}
    experiment = {"env": "survival_bonus", "run": "PPO", "config": config}
    with pk.Trainer(experiment, overrides={"stop.timesteps_total": 128}, seed=0) as trainer:
        print(trainer.train()["timesteps_total"], "steps")
