"""A user's PPO variant. Its InfoNCE loss compares the samples of a minibatch."""

import torch
from torch import nn
from torch.nn import functional

from algorithms.generalization.augmentations import augment
from algorithms.policy_gradient.ppo import PPO, PPOConfig
from procgen_kit.api import Optimizer, minibatch_indices, register_algorithm


class ContrastiveConfig(PPOConfig):
    nce_lr: float = 1e-3


@register_algorithm("ContrastivePPO")
class ContrastivePPO(PPO):
    config_class = ContrastiveConfig

    def __init__(self, config, policy, device):
        super().__init__(config, policy, device)
        self.head = nn.Linear(policy.action_head.in_features, 64).to(device)
        both = nn.ModuleDict({"encoder": policy.encoder, "head": self.head})
        self.nce_optimizer = Optimizer(both, config, lr=config.nce_lr)

    def nce(self, net, data):
        a, b = (functional.normalize(net.head(net.encoder(data[view])), dim=1) for view in "ab")
        loss = functional.cross_entropy(a @ b.T / 0.1, torch.arange(len(a), device=a.device))
        return loss, {"nce": loss, "nce_samples": torch.tensor(float(len(a)))}

    def improve(self, batch, data):
        metrics = super().improve(batch, data)
        for rows in minibatch_indices(batch.size, self.config.minibatch_size, self.device):
            frames = data["observations"][rows]
            self.nce_optimizer.step(self.nce, {view: augment(frames, ["crop"]) for view in "ab"})
        return metrics | {
            k: v for k, v in self.nce_optimizer.means().items() if k.startswith("nce")
        }
