"""The settings of PPO's loss that the papers of PPG, DAAC and DrAC share."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from algorithms.policy_gradient.ppo import PPOConfig
from procgen_kit.api import Schedule


class ClippedPPOConfig(PPOConfig):
    """PPO's own defaults are RLlib's, which add a KL penalty that these papers do not have."""

    lambda_: float = Field(0.95, ge=0, le=1, alias="lambda")
    clip_param: PositiveFloat = 0.2
    vf_clip_param: PositiveFloat | None = None
    vf_loss_coeff: NonNegativeFloat = 0.5
    entropy_coeff: Schedule = 0.01
    kl_coeff: NonNegativeFloat = 0
    normalize_advantages: bool | Literal["batch"] = "batch"
