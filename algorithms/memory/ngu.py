"""Never Give Up (Badia et al., 2020): R2D2 with a bonus for what is new in this episode."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import torch
from gymnasium import spaces
from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn

from algorithms.memory.episodic import EpisodicMemory
from algorithms.memory.r2d2 import R2D2, R2D2Config, RecurrentQPolicy
from procgen_kit.api import (
    Added,
    Batch,
    Curiosity,
    CuriosityOptions,
    Fixed,
    Fraction,
    InputError,
    Slots,
    Task,
    Tree,
    independent_samples,
    register_algorithm,
)

_MAX_LIFELONG_MULTIPLIER = 5


class NGUConfig(R2D2Config):
    num_policies: Annotated[PositiveInt, Fixed()] = 4
    """One network plays so many, shared over the envs. The first has no bonus, and rolls out."""
    bonus_coeff: NonNegativeFloat = 0.3
    """The weight of the bonus for the last of them."""
    gamma_min: Fraction = 0.97
    """Its discount. The first has `gamma`, and the others lie between."""
    policy_spacing: Annotated[Literal["sigmoid", "linear"], Added(before="linear"), Fixed()] = (
        "sigmoid"
    )
    """`sigmoid` is the paper's: weights along a sigmoid, and 1 - gamma in a geometric series."""
    episodic_memory_size: PositiveInt = 1000
    """How many of an episode's latest steps a new one is compared with."""
    prior_count: Annotated[NonNegativeFloat, Added(before=1)] = 0
    """Added to the pseudo-count. At 1 the bonus stays below 1, and tells only exact revisits."""

    @model_validator(mode="after")
    def _each_policy_has_an_env(self) -> "NGUConfig":
        if not 2 <= self.num_policies <= self.num_envs:
            raise ValueError(f"num_policies should be from 2 to the {self.num_envs} envs in all")
        return self


class FamilyPolicy(RecurrentQPolicy):
    """One network for the family of policies. It records each env's policy as `members`."""

    def __init__(self, config: NGUConfig, task: Task) -> None:
        super().__init__(config, task)
        self.members = nn.Embedding(config.num_policies, self.width)
        nn.init.normal_(self.members.weight, std=0.3)

    def features(self, data: Tree) -> Tensor:
        features: Tensor = super().features(data) + self.members(data["members"])
        return features

    def initial_state(self, env_indices: Tensor) -> Tree:
        return super().initial_state(env_indices), env_indices % self.members.num_embeddings

    def act_with_state(self, observations: Tree, state: Tree, explore: bool) -> tuple[Any, ...]:
        played = {"members": state[1] * int(explore)}
        actions, extras, after = self.step(
            {"observations": observations, **played}, state[0], explore
        )
        return actions, extras | played, (after, state[1])

    def inspect(self, observations: Tree, state: Tree) -> dict[str, Tensor]:
        return self.inspect_step({"observations": observations, "members": 0 * state[1]}, state[0])


@register_algorithm("NGU")
class NGU(R2D2[NGUConfig]):
    """R2D2 with an episodic novelty bonus, scaled by RND, over a family of policies."""

    config_class = NGUConfig

    def __init__(self, config: NGUConfig, policy: FamilyPolicy, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self.lifelong, self.controllable = (
            Curiosity(CuriosityOptions.model_validate({"type": kind}), config, self.task, device)
            for kind in ("rnd", "icm")
        )
        self.episodic: EpisodicMemory | None = None
        """It belongs to episodes in flight, so is not saved."""

    @classmethod
    def make_policy(cls, config: NGUConfig, task: Task) -> FamilyPolicy:
        if not isinstance(task.action_space, spaces.Discrete):
            raise InputError(f"NGU needs Discrete actions, not {task.action_space}.")
        return FamilyPolicy(config, task)

    def read(self, slots: Slots) -> dict[str, Tree]:
        data = super().read(slots)  # A last observation has no step, and so has no member either.
        data["members"][:] = data["members"][:, [self.config.burn_in]]
        return data

    @independent_samples
    def gammas(self, data: Tree) -> Tensor:
        config = self.config
        share: Tensor = data["members"] / (config.num_policies - 1)
        if config.policy_spacing == "linear":
            return config.gamma + share * (config.gamma_min - config.gamma)
        return 1 - torch.pow(1 - config.gamma, 1 - share) * torch.pow(1 - config.gamma_min, share)

    def betas(self, members: Tensor) -> Tensor:
        """Return the weight of the intrinsic reward for each of these policies."""
        config, last = self.config, self.config.num_policies - 1
        share = members / last
        if config.policy_spacing == "sigmoid":
            between = (10 * (2 * members / (last - 1) - 1)).sigmoid()
            share = torch.where((members == 0) | (members == last), share, between)
        return config.bonus_coeff * share

    def bonus(self, batch: Batch) -> Tensor:
        """Return the intrinsic rewards, `[time, env]`, and train the networks behind them."""
        config, envs = self.config, batch.rewards.shape[1]
        errors, moments = self.lifelong.surprises(batch), self.lifelong.moments
        multiplier = 1 + errors - moments.mean.float() / moments.deviation
        self.controllable.surprises(batch)  # Trains the embedding, by inverse dynamics.
        if self.episodic is None or len(self.episodic.counts) != envs:
            size, prior = config.episodic_memory_size, config.prior_count
            self.episodic = EpisodicMemory(envs, size, prior, self.device)
        embedding: Any = self.controllable.model.embedding
        episodic = self.episodic.rewards(batch, nn.Sequential(self.controllable._filter, embedding))
        return episodic * multiplier.clamp(1, _MAX_LIFELONG_MULTIPLIER)

    def learn(self, batch: Batch) -> dict[str, float]:
        bonus = self.bonus(batch)
        rewards = batch.rewards + self.betas(batch.extras["members"]) * bonus
        return super().learn(replace(batch, rewards=rewards)) | {"novelty": float(bonus.mean())}
