"""Data-regularised actor-critic (Raileanu et al., 2021).

Augmented frames stay out of PPO's ratio. Instead the policy and value are pulled to agree on a
frame and on its augmented copy. Both parts are options of PPO, so that PPG and DAAC take them too.
"""

from typing import Literal

from pydantic import Field

from algorithms.generalization.augmentations import Augmentation
from algorithms.policy_gradient.ppo import PPO, PPOConfig
from procgen_kit.api import register_algorithm


class DrACConfig(PPOConfig):
    augmentations: list[Augmentation] = Field(["crop"], min_length=1)
    consistency_coeff: float = Field(0.1, gt=0)


@register_algorithm("DrAC")
class DrAC(PPO):
    """PPO whose policy and value are trained to ignore an augmentation."""

    config_class = DrACConfig


class UcbDrACConfig(DrACConfig):
    augmentations: list[Augmentation] = Field(
        ["crop", "translate", "cutout", "color"], min_length=2
    )
    augmentation_choice: Literal["ucb"] = "ucb"


@register_algorithm("UCB-DrAC")
class UcbDrAC(PPO):
    """DrAC with a bandit that picks each batch's augmentation by the returns that followed it."""

    config_class = UcbDrACConfig
