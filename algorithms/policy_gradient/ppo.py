"""Proximal policy optimisation (Schulman et al., 2017)."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from algorithms.generalization.augmentations import Augmentation, Bandit, augment, require_images
from algorithms.generalization.level_replay import LevelReplay, LevelReplayOptions
from procgen_kit.api import (
    ActorCritic,
    Batch,
    LearningAlgorithm,
    LearningConfig,
    Optimizer,
    Schedule,
    Task,
    Tree,
    explained_variance,
    generalized_advantages,
    minibatch_indices,
    register_algorithm,
    take,
    value_at,
)


class PPOConfig(LearningConfig):
    takes_lstm: ClassVar[bool] = True

    lambda_: float = Field(1.0, ge=0, le=1, alias="lambda")
    """GAE's λ. Lower values trust the critic more and the sampled return less."""
    num_epochs: PositiveInt = 30
    """Passes over each batch."""
    minibatch_size: PositiveInt = 128
    """Samples per gradient step, at most: a batch is cut into equal parts."""
    clip_param: PositiveFloat = 0.3
    """How far the probability ratio may move from 1 and still be rewarded."""
    dual_clip_param: float | None = Field(None, gt=1)
    """Where the advantage is negative, the ratio beyond which it is punished no further."""
    vf_clip_param: PositiveFloat | None = 10.0
    """How far a value may move from its sampled one and still be rewarded, as in OpenAI's PPO."""
    vf_loss_coeff: NonNegativeFloat = 1.0
    """The weight of the squared value error."""
    vf_loss_halved: bool = False
    """Halve the squared error first, as OpenAI's code does and RLlib's does not."""
    entropy_coeff: Schedule = 0.0
    """The weight of the entropy bonus, or a schedule `[[step, value], ...]`."""
    kl_coeff: NonNegativeFloat = 0.2
    """The first weight of the KL penalty. 0 turns it off."""
    kl_target: PositiveFloat = 0.01
    """The weight grows when KL is above twice this, and shrinks when it is below half."""
    normalize_advantages: bool = True
    """Standardise the advantages of each minibatch."""
    normalize_values: bool = False
    """Learn values in units of their running deviation. `vf_clip_param` is then in those units."""
    temperature: PositiveFloat = 1
    """Under `evaluation_config`: below 1, rollout favours the likelier actions more."""
    augmentations: list[Augmentation] = []
    """Any of `crop`, `translate`, `cutout` and `color`, for the frames of each minibatch."""
    consistency_coeff: NonNegativeFloat = 0
    """Above 0, PPO's loss sees the plain frames, and this weighs agreeing on the augmented ones."""
    augmentation_choice: Literal["all", "ucb"] = "all"
    """Apply all in turn, or for each batch the one that a bandit picks."""
    ucb_coeff: NonNegativeFloat = 0.1
    """How much that bandit explores."""
    level_replay: LevelReplayOptions | None = None
    """Choose among a fixed set of Procgen levels by how much each has left to teach."""

    @model_validator(mode="after")
    def _minibatch_fits(self) -> "PPOConfig":
        if self.minibatch_size > self.whole_batch_size:
            raise ValueError(
                f"minibatch_size ({self.minibatch_size}) is larger than train_batch_size"
                f" ({self.train_batch_size}). Lower the first or raise the second"
            )
        if not self.augmentations and (self.consistency_coeff or self.augmentation_choice != "all"):
            raise ValueError("consistency_coeff and augmentation_choice need some augmentations")
        return self


def surrogate_loss(
    ratio: Tensor, advantages: Tensor, clip: float, dual_clip: float | None
) -> Tensor:
    """Per sample. The dual clip is from Ye et al., 2020."""
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    if dual_clip is not None:
        gain = torch.where(advantages < 0, torch.maximum(gain, dual_clip * advantages), gain)
    return -gain


def value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float | None) -> Tensor:
    """Per sample: the worse of the squared errors with and without a limit on the change."""
    error = (values - targets) ** 2
    if clip is None:
        return error
    limited = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum(error, (limited - targets) ** 2)


@register_algorithm("PPO")
class PPO(LearningAlgorithm[PPOConfig, ActorCritic]):
    """Proximal policy optimisation, for discrete, multi-discrete and continuous actions."""

    config_class: ClassVar[type[PPOConfig]] = PPOConfig
    saved_attributes: ClassVar[tuple[str, ...]] = ("kl_factor",)

    def __init__(self, config: PPOConfig, policy: ActorCritic, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self.optimizer = Optimizer(policy, config)
        self.kl_factor = 1.0
        self.augmentations = config.augmentations
        if config.augmentations:
            require_images(self.task.observation_space, "augmentations")
        is_picked = config.augmentation_choice == "ucb"
        self.bandit = Bandit(len(config.augmentations), config.ucb_coeff) if is_picked else None
        self.levels = config.level_replay and LevelReplay(config.level_replay, config.env_config)

    @classmethod
    def make_policy(cls, config: PPOConfig, task: Task) -> ActorCritic:
        return ActorCritic(config, task)

    @property
    def kl_coeff(self) -> float:
        return self.config.kl_coeff * self.kl_factor

    @property
    def entropy_coeff(self) -> float:
        return value_at(self.config.entropy_coeff, self.timesteps)

    def message_for_envs(self) -> dict[str, Any] | None:
        return self.levels.message() if self.levels else None

    def learn(self, batch: Batch) -> dict[str, float]:
        config, data, figures = self.config, self.prepare(batch), dict[str, float]()
        if self.levels:
            self.levels.note(data["level_seeds"], data["advantages"])
        if self.bandit:
            figures["augmentation"] = arm = self.bandit.choose(float(data["targets"].mean()))
            self.augmentations = [config.augmentations[arm]]
        return figures | self.improve(batch, data)

    @torch.no_grad()
    def prepare(self, batch: Batch) -> dict[str, Tree]:
        """Every transition with its advantage and value target, `[sample, ...]`."""
        config, values = self.config, batch.extras["values"]
        next_values = self.policy.next_values(batch, values)
        advantages = generalized_advantages(
            batch.rewards, values, next_values, batch.ended, config.gamma, config.lambda_
        )
        targets = values + advantages
        if config.normalize_values:
            self.policy.value_head.rescale(targets)
        return self.policy.samples(batch, advantages=advantages, targets=targets)

    def improve(self, batch: Batch, data: dict[str, Tree]) -> dict[str, float]:
        """The epochs over what `prepare` has made of the batch."""
        config, advantages = self.config, data["advantages"].clone()
        size = max(1, config.minibatch_size // advantages[0].numel())
        for _ in range(config.num_epochs):
            for rows in minibatch_indices(len(advantages), size, self.device):
                if config.normalize_advantages and (chosen := advantages[rows]).numel() > 1:
                    deviation, mean = torch.std_mean(chosen, correction=0)
                    data["advantages"][rows] = (chosen - mean) / (deviation + 1e-8)
                if self.augmentations:
                    samples = take(data, rows)
                    key = "augmented" if config.consistency_coeff else "observations"
                    samples[key] = augment(samples["observations"], self.augmentations)
                    self.optimizer.step(self.loss, samples)
                else:
                    self.optimizer.step(self.loss, data, rows)

        figures = self.optimizer.means()
        figures["vf_explained_var"] = float(explained_variance(data["values"], data["targets"]))
        figures.update(kl_coeff=self.kl_coeff, entropy_coeff=self.entropy_coeff)
        if self.kl_coeff and figures["kl"] > 2 * config.kl_target:
            self.kl_factor *= 1.5
        elif self.kl_coeff and figures["kl"] < config.kl_target / 2:
            self.kl_factor /= 2
        return figures

    def loss(self, policy: ActorCritic, data: dict[str, Tree]) -> tuple[Tensor, dict[str, Tensor]]:
        parameters, values = policy(data["observations"])
        total, figures = self.policy_error(parameters, data)
        figures["vf_loss"] = self.value_error(values, data)
        total = total + self.config.vf_loss_coeff * figures["vf_loss"]
        if "augmented" in data:
            other_parameters, other_values = policy(data["augmented"])
            drift = policy.distribution.kl(parameters.detach(), other_parameters)
            drift = drift + ((other_values - values.detach()) / policy.value_head.scale) ** 2 / 2
            figures["consistency_loss"] = drift.mean()
            total = total + self.config.consistency_coeff * figures["consistency_loss"]
        return total, figures

    def policy_error(self, parameters: Tensor, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        config, distribution = self.config, self.policy.distribution
        ratio = (distribution.log_prob(parameters, data["actions"]) - data["log_probs"]).exp()
        policy_loss = surrogate_loss(
            ratio, data["advantages"], config.clip_param, config.dual_clip_param
        ).mean()
        entropy = distribution.entropy(parameters).mean()
        kl = distribution.kl(data["action_parameters"], parameters).mean()

        total = policy_loss - self.entropy_coeff * entropy
        if self.kl_coeff:
            total = total + self.kl_coeff * kl
        return total, {
            "policy_loss": policy_loss,
            "entropy": entropy,
            "kl": kl,
            "clip_fraction": ((ratio - 1).abs() > config.clip_param).float().mean(),
        }

    def value_error(self, values: Tensor, data: Tree) -> Tensor:
        config, scale = self.config, self.policy.value_head.scale
        return value_loss(
            values / scale, data["values"] / scale, data["targets"] / scale, config.vf_clip_param
        ).mean() * (0.5 if config.vf_loss_halved else 1)
