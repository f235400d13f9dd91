"""Generative adversarial imitation learning (Ho and Ermon, 2016)."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn.functional import softplus

from algorithms.imitation.reward_model import (
    LearntReward,
    RewardModel,
    RewardModelOptions,
    RewardNetwork,
    pairs_in,
    steps_of,
)
from algorithms.policy_gradient.ppo import PPO, PPOConfig
from procgen_kit.api import (
    Batch,
    Tree,
    flatten_time,
    independent_samples,
    register_algorithm,
    take,
    tree_map,
)


class DiscriminatorOptions(RewardModelOptions):
    reward_updates: PositiveInt = 8
    """The discriminator's gradient steps on each batch."""
    reward_form: Literal["positive", "negative", "logit"] = "positive"
    """With D the chance of a demonstration: -log(1 - D), log D, or their sum. The first favours
    long episodes, and the second short ones."""


class Discriminator(RewardModel):
    """The network gives the log-odds that a step is a demonstration."""

    def rewards(self, batch: Batch) -> Tensor:
        config, played = self.config, flatten_time(steps_of(batch))
        for _ in range(config.reward_updates):
            rows = torch.randint(batch.size, (config.reward_batch_size,)).to(self.device)
            expert = take(pairs_in(self.sample_demonstrations(len(rows), 1)), (slice(None), 0))
            self.step(self.loss, {"expert": expert, "policy": take(played, rows)})
        logits = self.network.over(batch)
        forms = {"positive": softplus(logits), "negative": -softplus(-logits), "logit": logits}
        return forms[config.reward_form]

    @independent_samples
    def loss(self, network: RewardNetwork, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        # In one pass, or batch normalisation would hide how the two differ.
        both = tree_map(lambda *parts: torch.cat(parts), data["expert"], data["policy"])
        expert, policy = network(both).chunk(2)
        margins = torch.stack([expert, -policy])
        return softplus(-margins).mean(), {"accuracy": (margins > 0).float().mean()}


class GAILConfig(DiscriminatorOptions, PPOConfig):
    pass


@register_algorithm("GAIL")
class GAIL(LearntReward, PPO):
    """PPO that is paid for the steps that a discriminator takes for demonstrations."""

    config_class: ClassVar[Any] = GAILConfig

    def make_reward_model(self) -> RewardModel:
        return Discriminator(self.config, self.task, self.device)
