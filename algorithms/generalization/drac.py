"""Data-regularised actor-critic (Raileanu et al., 2021).

Augmented frames stay out of PPO's ratio. Instead the policy and value are pulled to agree on a
frame and on its augmented copy. That and the bandit are components, which PPG and DAAC take too.
"""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from algorithms.generalization.augmentations import Augmentation
from algorithms.generalization.defaults import ClippedPPOConfig
from algorithms.policy_gradient.ppo import PPO
from procgen_kit.api import Added, register_algorithm


class DrACConfig(ClippedPPOConfig):
    num_epochs: PositiveInt = 3
    vf_loss_coeff: NonNegativeFloat = 0.25
    augmentations: list[Augmentation] = Field(["crop"], min_length=1)
    augmentation_pad: Annotated[PositiveInt, Added(before=4)] = 12
    consistency_coeff: float = Field(0.1, gt=0)


@register_algorithm("DrAC")
class DrAC(PPO):
    """PPO whose policy and value are trained to ignore an augmentation."""

    config_class = DrACConfig


class UcbDrACConfig(DrACConfig):
    augmentations: list[Augmentation] = Field(
        [
            *("crop", "random_conv", "grayscale", "flip", "rotate"),
            *("cutout_black", "cutout", "color_jitter"),
        ],
        min_length=2,
    )
    augmentation_choice: Literal["ucb"] = "ucb"
    ucb_try_all_first: Annotated[bool, Added(before=True)] = False


@register_algorithm("UCB-DrAC")
class UcbDrAC(PPO):
    """DrAC with a bandit that picks each batch's augmentation by the returns that followed it."""

    config_class = UcbDrACConfig
