"""Proximal policy optimisation (Schulman et al., 2017)."""

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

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
    flatten_time,
    generalized_advantages,
    minibatch_indices,
    register_algorithm,
    take,
    value_at,
)


class PPOConfig(LearningConfig):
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

    @model_validator(mode="after")
    def _minibatch_fits(self) -> "PPOConfig":
        if self.minibatch_size > self.whole_batch_size:
            raise ValueError(
                f"minibatch_size ({self.minibatch_size}) is larger than train_batch_size"
                f" ({self.train_batch_size}). Lower the first or raise the second"
            )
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

    config_class = PPOConfig
    saved_attributes = ("kl_factor",)

    def __init__(self, config: PPOConfig, policy: ActorCritic, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self.optimizer = Optimizer(policy, config)
        self.kl_factor = 1.0

    @classmethod
    def make_policy(cls, config: PPOConfig, task: Task) -> ActorCritic:
        return ActorCritic(config, task)

    @property
    def kl_coeff(self) -> float:
        return self.config.kl_coeff * self.kl_factor

    @property
    def entropy_coeff(self) -> float:
        return value_at(self.config.entropy_coeff, self.timesteps)

    def learn(self, batch: Batch) -> dict[str, float]:
        config, data = self.config, self.prepare(batch)
        advantages = data["advantages"].clone()
        for _ in range(config.num_epochs):
            for rows in minibatch_indices(batch.size, config.minibatch_size, self.device):
                if config.normalize_advantages and len(rows) > 1:
                    deviation, mean = torch.std_mean(advantages[rows], correction=0)
                    data["advantages"][rows] = (advantages[rows] - mean) / (deviation + 1e-8)
                self.optimizer.step(self.loss, data, rows)

        figures = self.optimizer.means()
        figures["vf_explained_var"] = float(explained_variance(data["values"], data["targets"]))
        figures.update(kl_coeff=self.kl_coeff, entropy_coeff=self.entropy_coeff)
        if self.kl_coeff and figures["kl"] > 2 * config.kl_target:
            self.kl_factor *= 1.5
        elif self.kl_coeff and figures["kl"] < config.kl_target / 2:
            self.kl_factor /= 2
        return figures

    @torch.no_grad()
    def prepare(self, batch: Batch) -> dict[str, Tree]:
        """Every transition with its advantage and value target, `[sample, ...]`."""
        config, values = self.config, batch.extras["values"]
        next_values = batch.next_values(values, self.policy.values)
        advantages = generalized_advantages(
            batch.rewards, values, next_values, batch.ended, config.gamma, config.lambda_
        )
        targets = values + advantages
        if config.normalize_values:
            self.policy.value_head.rescale(targets)
        observations = take(batch.observations, slice(-1))
        data = {"observations": observations, "actions": batch.actions, **batch.extras}
        return dict(flatten_time(data | {"advantages": advantages, "targets": targets}))

    def loss(self, policy: ActorCritic, data: dict[str, Tree]) -> tuple[Tensor, dict[str, Tensor]]:
        config, distribution, scale = self.config, policy.distribution, policy.value_head.scale
        parameters, values = policy(data["observations"])

        ratio = (distribution.log_prob(parameters, data["actions"]) - data["log_probs"]).exp()
        policy_loss = surrogate_loss(
            ratio, data["advantages"], config.clip_param, config.dual_clip_param
        ).mean()
        vf_loss = value_loss(
            values / scale, data["values"] / scale, data["targets"] / scale, config.vf_clip_param
        ).mean() * (0.5 if config.vf_loss_halved else 1)
        entropy = distribution.entropy(parameters).mean()
        kl = distribution.kl(data["action_parameters"], parameters).mean()

        total = policy_loss + config.vf_loss_coeff * vf_loss - self.entropy_coeff * entropy
        if self.kl_coeff:
            total = total + self.kl_coeff * kl
        return total, {
            "policy_loss": policy_loss,
            "vf_loss": vf_loss,
            "entropy": entropy,
            "kl": kl,
            "clip_fraction": ((ratio - 1).abs() > config.clip_param).float().mean(),
        }
