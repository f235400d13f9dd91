"""PPO with a penalty on repeated observations, as a candidate for the search."""

from dataclasses import replace
from typing import ClassVar

import torch
from pydantic import PositiveFloat

from algorithms.policy_gradient.ppo import PPO, PPOConfig
from procgen_kit.api import Batch, Tree, register_algorithm


class RevisitPenaltyConfig(PPOConfig):
    revisit_penalty: PositiveFloat = 0.05
    """Taken from the normalised reward of a step that repeats an observation of its batch."""


@register_algorithm("RevisitPenaltyPPO")
class RevisitPenaltyPPO(PPO):
    """PPO whose rewards discourage bumping into walls and going round in circles."""

    config_class: ClassVar[type[RevisitPenaltyConfig]] = RevisitPenaltyConfig
    config: RevisitPenaltyConfig

    def prepare(self, batch: Batch) -> dict[str, Tree]:
        words = batch.observations.flatten(2).view(torch.int64)
        generator = torch.Generator().manual_seed(0)
        weights = torch.randint(2**62, words.shape[-1:], generator=generator) | 1
        hashes = torch.stack([(step * weights).sum(-1) for step in words], 1)
        is_revisit = (hashes[:, :, None] == hashes[:, None]).tril(-1).any(-1).T[1:]
        rewards = batch.rewards - self.config.revisit_penalty * is_revisit
        return super().prepare(replace(batch, rewards=rewards))
