"""Proximal policy optimisation (Schulman et al., 2017)."""

from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from algorithms.generalization.components import ComponentOptions, make_components
from algorithms.policy_gradient.components import ComponentAlgorithm, Outputs
from procgen_kit.api import (
    ActorCritic,
    Added,
    Batch,
    Fixed,
    GVFOptions,
    HistogramValueHead,
    HLGaussOptions,
    InputError,
    LearningConfig,
    Optimizer,
    Schedule,
    Task,
    Tree,
    explained_variance,
    generalized_advantages,
    independent_samples,
    minibatch_indices,
    register_algorithm,
    value_at,
)


class PPOOptions(LearningConfig):
    """The keys of PPO itself."""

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
    normalize_advantages: bool | Literal["batch"] = True
    """Standardise the advantages of each minibatch, or with `batch` those of the whole batch."""
    normalize_values: Annotated[bool, Fixed()] = False
    """Learn values in units of their running deviation. `vf_clip_param` is then in those units."""
    hl_gauss: Annotated[HLGaussOptions | None, Added(before=None), Fixed()] = None
    """Learn the value by classification over bins, with a cross-entropy for the squared error."""
    gvf: Annotated[GVFOptions | None, Added(before=None), Fixed()] = None
    """Learn general value functions of rewards and episode ends too, as auxiliary tasks."""
    temperature: PositiveFloat = 1
    """Under `evaluation_config`: below 1, rollout favours the likelier actions more."""

    @model_validator(mode="after")
    def _minibatch_fits(self) -> Self:
        if self.minibatch_size > self.whole_batch_size:
            raise ValueError(
                f"minibatch_size ({self.minibatch_size}) is larger than train_batch_size"
                f" ({self.train_batch_size}). Lower the first or raise the second"
            )
        return self

    @model_validator(mode="after")
    def _hl_gauss_has_no_squared_error(self) -> Self:
        off = {"vf_clip_param": "null", "vf_loss_halved": "false", "normalize_values": "false"}
        if self.hl_gauss and (keys := [f"{k}: {v}" for k, v in off.items() if getattr(self, k)]):
            raise ValueError(f"hl_gauss replaces the squared error, so it needs {', '.join(keys)}")
        return self


class PPOConfig(ComponentOptions, PPOOptions):
    """PPO's keys, and those that attach components to it."""


def standardize(advantages: Tensor) -> Tensor:
    """Return the advantages with mean 0 and deviation 1. A single one is left as it is."""
    if advantages.numel() < 2:
        return advantages
    deviation, mean = torch.std_mean(advantages, correction=0)
    return (advantages - mean) / (deviation + 1e-8)


def surrogate_loss(
    ratio: Tensor, advantages: Tensor, clip: float, dual_clip: float | None
) -> Tensor:
    """Return -L^CLIP for each sample (equation 7), with the dual clip of Ye et al., 2020."""
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    if dual_clip is not None:
        gain = torch.where(advantages < 0, torch.maximum(gain, dual_clip * advantages), gain)
    return -gain


def value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float | None) -> Tensor:
    """Return each sample's squared error, or that of its clipped value where that is larger."""
    error = (values - targets) ** 2
    if clip is None:
        return error
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum(error, (clipped - targets) ** 2)


@register_algorithm("PPO")
class PPO(ComponentAlgorithm[PPOConfig]):
    """Proximal policy optimisation, for discrete, multi-discrete and continuous actions."""

    config_class: ClassVar[type[PPOConfig]] = PPOConfig
    saved_attributes: ClassVar[tuple[str, ...]] = ("kl_factor",)
    supports_action_masks = True

    def __init__(self, config: PPOConfig, policy: ActorCritic, device: torch.device) -> None:
        super().__init__(config, policy, device)
        for key in ("hl_gauss", "gvf"):
            if getattr(config, key) and type(policy).forward is not ActorCritic.forward:
                raise InputError(f"{key} would bypass the forward of {type(policy).__name__}.")
        self.optimizer = Optimizer(policy, config)
        self.kl_factor = 1.0
        space = self.task.observation_space
        vars(self).update(make_components(config, config.env_config, space, policy))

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
        data = self.prepare(batch)
        return self.on_batch(data) | self.improve(batch, data)

    @torch.no_grad()
    def prepare(self, batch: Batch) -> dict[str, Tree]:
        """Return every transition with its GAE advantage and value target, `[sample, ...]`."""
        config, values = self.config, batch.extras["values"]
        next_values = self.policy.next_values(batch, values)
        advantages = generalized_advantages(
            batch.rewards, values, next_values, batch.ended, config.gamma, config.lambda_
        )
        targets = values + advantages
        if config.normalize_values:
            self.policy.value_head.rescale(targets)
        columns = {"advantages": advantages, "targets": targets}
        if self.policy.gvf_head:
            columns["gvf_targets"] = self.policy.gvf_head.targets(batch)
        return self.policy.samples(batch, **columns)

    def improve(self, batch: Batch, data: dict[str, Tree]) -> dict[str, float]:
        """Run `num_epochs` of minibatch SGD over `data`, `[sample, ...]`, and return metrics."""
        config, advantages = self.config, data["advantages"].clone()
        if config.normalize_advantages == "batch":
            data["advantages"] = standardize(advantages)
        size = max(1, config.minibatch_size // advantages[0].numel())  # A row may be a sequence.
        for _ in range(config.num_epochs):
            for rows in minibatch_indices(len(advantages), size, self.device):
                if config.normalize_advantages is True:
                    data["advantages"][rows] = standardize(advantages[rows])
                self.optimizer.step(self.loss, *self.minibatch(data, rows))

        metrics = self.optimizer.means()
        metrics["vf_explained_var"] = float(explained_variance(data["values"], data["targets"]))
        if isinstance(head := self.policy.value_head, HistogramValueHead):
            is_outside = head.clamp(data["targets"]) != data["targets"]
            metrics["vf_outside_support"] = float(is_outside.float().mean())
        metrics.update(kl_coeff=self.kl_coeff, entropy_coeff=self.entropy_coeff)
        if self.kl_coeff and metrics["kl"] > 2 * config.kl_target:
            self.kl_factor *= 1.5
        elif self.kl_coeff and metrics["kl"] < config.kl_target / 2:
            self.kl_factor /= 2
        return metrics

    @independent_samples
    def loss(self, policy: ActorCritic, data: dict[str, Tree]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return -L^{CLIP+VF+S} (equation 9) as a mean over the samples, and its metrics."""
        config = self.config
        if config.hl_gauss or config.gvf:
            parameters, features = policy.parameters_and_critic_features(data["observations"])
            values, vf_loss = self._values_and_error(policy.value_head, features, data)
        else:
            parameters, values = policy(data["observations"])
            vf_loss = self.value_error(values, data)
        total, metrics = self.policy_error(parameters, data)
        total, metrics["vf_loss"] = total + config.vf_loss_coeff * vf_loss, vf_loss
        if config.gvf and policy.gvf_head:
            gvf_loss = policy.gvf_head.cross_entropy(features, data["actions"], data["gvf_targets"])
            total, metrics["gvf_loss"] = total + config.gvf.loss_coeff * gvf_loss, gvf_loss
        return self.add_component_losses(total, metrics, policy, Outputs(parameters, values), data)

    @independent_samples
    def _values_and_error(
        self, head: nn.Module, features: Tensor, data: Tree
    ) -> tuple[Tensor, Tensor]:
        if isinstance(head, HistogramValueHead):
            logits = head.linear(features)
            return head.expectation(logits), head.cross_entropy(logits, data["targets"]).mean()
        values = head(features)
        return values, self.value_error(values, data)

    @independent_samples
    def policy_error(self, parameters: Tensor, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the clipped loss with the entropy bonus and the KL penalty, and its metrics."""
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

    @independent_samples
    def value_error(self, values: Tensor, data: Tree) -> Tensor:
        """Return the mean squared error of `values`, in the value head's normalised units."""
        config, scale = self.config, self.policy.value_head.scale
        if config.hl_gauss:
            raise InputError(f"hl_gauss: the loss of {type(self).__name__} uses the squared error.")
        return value_loss(
            values / scale, data["values"] / scale, data["targets"] / scale, config.vf_clip_param
        ).mean() * (0.5 if config.vf_loss_halved else 1)
