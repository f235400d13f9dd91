"""Users' algorithms that release 1 mishandles. Each docstring says what should happen."""

from torch import nn

from algorithms.policy_gradient.ppo import PPO
from procgen_kit.api import Optimizer, minibatch_indices, register_algorithm


@register_algorithm("ForgottenHead")
class ForgottenHead(PPO):
    """The head is in the loss but in no optimiser. An error names `head`."""

    def __init__(self, config, policy, device):
        super().__init__(config, policy, device)
        self.head = nn.Linear(policy.action_head.in_features, 1).to(device)

    def loss(self, policy, data):
        total, metrics = super().loss(policy, data)
        extra = (self.head(policy.features(data["observations"])) - 1).square().mean()
        return total + extra, metrics


@register_algorithm("Ensemble")
class Ensemble(PPO):
    """The optimisers are in a list. They follow `lr` and are saved, so `ensemble_loss` falls."""

    def __init__(self, config, policy, device):
        super().__init__(config, policy, device)
        self.members = nn.ModuleList(nn.Linear(1, 1) for _ in range(2)).to(device)
        self.optimizers = [Optimizer(member, config) for member in self.members]

    def fit(self, member, data):
        loss = (member(data["x"]) - 5).square().mean()
        return loss, {"ensemble_loss": loss}

    def improve(self, batch, data):
        ones = data["advantages"].new_ones(batch.size, 1)
        for optimizer in self.optimizers:
            for rows in minibatch_indices(batch.size, 16, self.device):
                optimizer.step(self.fit, {"x": ones}, rows)
        loss = self.optimizers[0].means()["ensemble_loss"]
        return super().improve(batch, data) | {"ensemble_loss": loss}


@register_algorithm("TopEight")
class TopEight(PPO):
    """It trains: the loss is called on whole minibatches, and never on a probe of two samples."""

    def loss(self, policy, data):
        total, metrics = super().loss(policy, data)
        return total, metrics | {"top": data["advantages"].topk(8).values.mean()}


@register_algorithm("WrongShape")
class WrongShape(PPO):
    """`check` fails, with a short traceback that ends at this loss."""

    def loss(self, policy, data):
        total, metrics = super().loss(policy, data)
        return total + (
            data["advantages"].new_ones(3, 5) @ data["advantages"].new_ones(7)
        ).sum(), metrics


@register_algorithm("Paused")
class Paused(PPO):
    """Under `train --in-process` the debugger opens here."""

    def loss(self, policy, data):
        breakpoint()
        return super().loss(policy, data)
