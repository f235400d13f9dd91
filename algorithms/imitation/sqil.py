"""Soft Q imitation learning (Reddy et al., 2020)."""

from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor

from algorithms.actor_critic.sac import SAC, SACConfig
from algorithms.imitation.dqfd import NOT_ON_DEMONSTRATIONS
from algorithms.imitation.mixed_replay import MixedReplay
from algorithms.imitation.reward_model import WithoutEnvReward
from procgen_kit.api import (
    Batch,
    Demonstrations,
    Fraction,
    Replay,
    Slots,
    Tree,
    register_algorithm,
)


class SQILConfig(WithoutEnvReward, SACConfig):
    unavailable: ClassVar[dict[str, str]] = NOT_ON_DEMONSTRATIONS | dict.fromkeys(
        ("clip_rewards", "n_step"), "each step's reward is 1 or 0"
    )

    random_timesteps: NonNegativeInt = 0
    demo_ratio: Fraction = 0.5
    """The chance that a sample is a demonstration."""


@register_algorithm("SQIL")
class SQIL(SAC[SQILConfig]):
    """SAC that is paid 1 for a demonstrated step and 0 for one of its own."""

    config_class: ClassVar[Any] = SQILConfig

    def make_replay(self, frames: int) -> Replay:
        config, options = self.config, self.config.replay_buffer_config
        demonstrations = Demonstrations(config, self.task, options)
        return MixedReplay(demonstrations, config.demo_ratio, options, frames)

    def rewards_for(self, batch: Batch) -> Tensor:
        return torch.zeros_like(batch.rewards)

    def read(self, slots: Slots) -> dict[str, Tree]:
        data = super().read(slots)
        return data | {"rewards": data["is_demonstration"].astype(np.float32)}
