"""PPO with one more loss term. Run this file, or put it in algorithms/ and use `run: ZLossPPO`."""

import procgen_kit as pk

# isort: split
from algorithms.policy_gradient.ppo import PPO, PPOConfig
from procgen_kit.api import independent_samples, register_algorithm


class ZLossConfig(PPOConfig):
    z_loss_coeff: float = 1e-3


@register_algorithm("ZLossPPO")
class ZLossPPO(PPO):
    """PPO with a z-loss, which keeps the logits of discrete actions from drifting."""

    config_class = ZLossConfig

    @independent_samples
    def policy_error(self, logits, data):
        total, metrics = super().policy_error(logits, data)
        z_loss = logits.logsumexp(-1).square().mean()
        return total + self.config.z_loss_coeff * z_loss, metrics | {"z_loss": z_loss}


if __name__ == "__main__":
    config = {"train_batch_size": 512, "num_epochs": 4, "z_loss_coeff": 0.01}
    experiment = {"env": "CartPole-v1", "run": "ZLossPPO", "config": config}
    with pk.Trainer(experiment, overrides={"stop.timesteps_total": 1024}, seed=0) as trainer:
        print(trainer.train()["learners"]["default_policy"])
