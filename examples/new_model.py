"""A network of your own, given to the Trainer as a class. The algorithm adds its heads."""

from torch import nn

import procgen_kit as pk
from procgen_kit.api import ResidualBlock, frames_to_float


class PatchNet(nn.Module):
    def __init__(self, observation_space, channels=16):
        super().__init__()
        patches = nn.Conv2d(observation_space.shape[-1], channels, kernel_size=8, stride=8)
        self.layers = nn.Sequential(patches, ResidualBlock(channels), nn.ReLU(), nn.Flatten())

    def forward(self, frames):  # From uint8 [batch, height, width, channel] to [batch, features].
        return self.layers(frames_to_float(frames))


if __name__ == "__main__":
    model = {"custom_model": PatchNet, "custom_model_config": {"channels": 8}}
    config = {"model": model, "train_batch_size": 256, "num_epochs": 1}
    experiment = {"env": "procgen_env_wrapper", "run": "PPO", "config": config}
    with pk.Trainer(experiment, overrides={"stop.timesteps_total": 256}, seed=0) as trainer:
        trainer.train()
        print(trainer.agent.policy)
