"""Behaviour cloning (Pomerleau, 1989)."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from algorithms.offline.offline import OfflineOptions
from procgen_kit.api import (
    ActorCritic,
    Batch,
    Demonstrations,
    InputOptions,
    LearningAlgorithm,
    LearningConfig,
    Optimizer,
    Schedule,
    Task,
    Tree,
    independent_samples,
    register_algorithm,
    to_tensors,
)


class BCConfig(OfflineOptions, InputOptions, LearningConfig):
    unavailable: ClassVar[dict[str, str]] = dict.fromkeys(
        ("gamma", "clip_rewards", "lr_on_plateau"), "cloning takes no notice of rewards"
    )

    lr: Schedule = 1e-3


@independent_samples
def cloning_loss(policy: ActorCritic, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the negative log-likelihood of the recorded actions."""
    parameters = policy.action_parameters(policy.features(data["observations"]))
    entropy = policy.distribution.entropy(parameters.detach()).mean()
    return -policy.distribution.log_prob(parameters, data["actions"]).mean(), {"entropy": entropy}


def clone_step(
    optimizer: Optimizer, demonstrations: Demonstrations, size: int, device: torch.device
) -> None:
    data = demonstrations.transitions(demonstrations.draw(size), 1, 1)
    pairs = {key: data[key] for key in ("observations", "actions")}
    optimizer.step(cloning_loss, to_tensors(pairs, device))


@register_algorithm("BC")
class BC(LearningAlgorithm[BCConfig, ActorCritic]):
    """Behaviour cloning: PPO's policy, fitted to recorded actions."""

    config_class: ClassVar[Any] = BCConfig
    saved_attributes: ClassVar[tuple[str, ...]] = ("updates",)

    def __init__(self, config: BCConfig, policy: ActorCritic, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self.demonstrations = Demonstrations(config, self.task)
        self.optimizer, self.updates = Optimizer(policy, config), 0

    @classmethod
    def make_policy(cls, config: BCConfig, task: Task) -> ActorCritic:
        return ActorCritic(config, task)

    def filters_follow_play(self) -> bool:
        return False

    def learn(self, batch: Batch) -> dict[str, float]:
        config = self.config
        if not self.updates:
            self.demonstrations.fit_filters(self.policy)
        for _ in range(config.updates_per_round):
            clone_step(self.optimizer, self.demonstrations, config.train_batch_size, self.device)
            self.updates += 1
        return self.optimizer.means() | {"updates": self.updates}
