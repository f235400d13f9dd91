"""Never Give Up (Badia et al., 2020): R2D2 with a bonus for what is new in this episode."""

from dataclasses import replace
from typing import Any

import torch
from gymnasium import spaces
from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn

from algorithms.memory.r2d2 import R2D2, R2D2Config, RecurrentQPolicy
from procgen_kit.api import (
    Batch,
    Curiosity,
    CuriosityOptions,
    Fraction,
    InputError,
    Slots,
    Task,
    Tree,
    register_algorithm,
)

_NEIGHBOURS, _MOST_LIFELONG = 10, 5


class NGUConfig(R2D2Config):
    num_envs_per_env_runner: PositiveInt = 8
    num_policies: PositiveInt = 4
    """One network plays so many, shared over the envs. The first has no bonus, and rolls out."""
    bonus_coeff: NonNegativeFloat = 0.3
    """The weight of the bonus for the last of them."""
    gamma_min: Fraction = 0.97
    """Its discount. The first has `gamma`, and the others lie between."""
    episodic_memory_size: PositiveInt = 1000
    """How many of an episode's latest steps a new one is compared with."""

    @model_validator(mode="after")
    def _each_policy_has_an_env(self) -> "NGUConfig":
        if not 2 <= self.num_policies <= self.num_envs:
            raise ValueError(f"num_policies should be from 2 to the {self.num_envs} envs in all")
        return self


class EpisodicMemory:
    """Each env's embeddings so far. A step's novelty falls with a soft count of those like it."""

    def __init__(self, envs: int, size: int, like: Tensor) -> None:
        self.embeddings = like.new_zeros(envs, size, like.shape[-1])
        self.counts = torch.zeros(envs, dtype=torch.long, device=like.device)
        self.typical = like.new_zeros(())
        """A running mean of the squared distance to the nearest neighbours."""

    def novelty(self, embeddings: Tensor, ended: Tensor) -> Tensor:
        """For one step of each env, from 0 to 1. Then remembers it, or forgets all if it ended."""
        size = self.embeddings.shape[1]
        used = max(1, min(size, int(self.counts.max())))
        distances = (self.embeddings[:, :used] - embeddings[:, None]).square().sum(-1)
        is_empty = torch.arange(used, device=ended.device) >= self.counts[:, None]
        nearest = distances.masked_fill(is_empty, torch.inf).topk(
            min(_NEIGHBOURS, used), largest=False
        )[0]
        if (known := nearest.isfinite()).any():
            self.typical = self.typical.lerp(nearest[known].mean(), 0.01 if self.typical else 1)
        relative = (nearest / (self.typical + 1e-12) - 0.008).clamp(min=0)
        visits = (1e-4 / (relative + 1e-4)).sum(1)
        self.embeddings[torch.arange(len(ended)), self.counts % size] = embeddings
        self.counts = (self.counts + 1) * ~ended
        return (1 + visits).rsqrt()


class FamilyPolicy(RecurrentQPolicy):
    """It is told which of the policies to be, and records that as `members`."""

    def __init__(self, config: NGUConfig, task: Task) -> None:
        super().__init__(config, task)
        self.members = nn.Embedding(config.num_policies, self.width)
        nn.init.normal_(self.members.weight, std=0.3)

    def features(self, data: Tree) -> Tensor:
        features: Tensor = super().features(data) + self.members(data["members"])
        return features

    def initial_state(self, seats: Tensor) -> Tree:
        return super().initial_state(seats), seats % self.members.num_embeddings

    def act_with_state(self, observations: Tree, state: Tree, explore: bool) -> tuple[Any, ...]:
        played = {"members": state[1] * explore}
        actions, extras, after = self.step(
            {"observations": observations, **played}, state[0], explore
        )
        return actions, extras | played, (after, state[1])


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

    def gammas(self, data: Tree) -> Tensor:
        share: Tensor = data["members"] / (self.config.num_policies - 1)
        return self.config.gamma + share * (self.config.gamma_min - self.config.gamma)

    def bonus(self, batch: Batch) -> Tensor:
        surprises, moments = self.lifelong.surprises(batch), self.lifelong.moments
        lifelong = (1 + surprises - moments.mean.float() / moments.deviation).clamp(
            1, _MOST_LIFELONG
        )
        self.controllable.surprises(batch)  # Trains the features that reveal the action.
        with torch.no_grad():
            embed: Any = self.controllable.model.embedding
            pieces = [
                embed(piece["next_observations"]) for piece in self.controllable.pieces(batch)
            ]
            embeddings = torch.cat(pieces).unflatten(0, batch.rewards.shape)
            envs, size = embeddings.shape[1], self.config.episodic_memory_size
            if self.episodic is None or len(self.episodic.counts) != envs:
                self.episodic = EpisodicMemory(envs, size, embeddings)
            episodic = torch.stack(list(map(self.episodic.novelty, embeddings, batch.ended)))
        return episodic * lifelong

    def learn(self, batch: Batch) -> dict[str, float]:
        config, bonus = self.config, self.bonus(batch)
        weights = config.bonus_coeff * batch.extras["members"] / (config.num_policies - 1)
        figures = super().learn(replace(batch, rewards=batch.rewards + weights * bonus))
        return figures | {"novelty": float(bonus.mean())}
