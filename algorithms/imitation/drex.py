"""Disturbance-based reward extrapolation (Brown, Goo and Niekum, 2019)."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from algorithms.imitation.reward_model import LearntReward, RewardModel
from algorithms.imitation.trex import RankedReward, RankingOptions
from algorithms.offline.bc import clone_step
from algorithms.policy_gradient.ppo import PPO, PPOConfig
from procgen_kit.api import (
    ActorCritic,
    Batch,
    Fraction,
    InputError,
    Optimizer,
    Replay,
    ReplayOptions,
    Target,
    Task,
    Tree,
    register_algorithm,
    to_tensors,
)


class DREXConfig(RankingOptions, PPOConfig):
    takes_lstm: ClassVar[bool] = False
    unavailable: ClassVar[dict[str, str]] = dict.fromkeys(
        ("batch_mode", "cuda_graphs", "overlap_inference"),
        "each env's noise level follows from its place in the whole vector",
    )

    num_envs_per_env_runner: PositiveInt = 16
    clone_updates: PositiveInt = 1000
    """Gradient steps of behaviour cloning, after the first batch."""
    clone_lr: PositiveFloat = 1e-3
    """The learning rate in those. Their minibatches are of `minibatch_size`."""
    noise_levels: list[Fraction] = Field([0, 0.25, 0.5, 0.75, 1], min_length=2)
    """The clone then plays with these chances of a random action, one to each env in turn."""
    ranking_timesteps: PositiveInt = 20_000
    """It plays so many steps, which count towards the budget. Less noise ranks higher."""

    @model_validator(mode="after")
    def _levels_can_be_played(self) -> "DREXConfig":
        if len(set(self.noise_levels)) < 2:
            raise ValueError("noise_levels should differ, since they are what is ranked")
        if self.num_envs_per_env_runner < len(self.noise_levels):
            raise ValueError("num_envs_per_env_runner should give each of noise_levels an env")
        return self


class DisturbedPolicy(ActorCritic):
    """While `is_disturbed`, each env has its own chance of a random action, its `noise`."""

    is_disturbed: Tensor
    levels: Tensor

    def __init__(self, config: DREXConfig, task: Task) -> None:
        super().__init__(config, task)
        self.is_box = isinstance(space := task.action_space, spaces.Box)
        if isinstance(space, spaces.Box) and not (space.is_bounded() and config.normalize_actions):
            raise InputError("DREX's random actions need a bounded Box, and normalize_actions.")
        self.register_buffer("is_disturbed", torch.tensor(False))
        self.register_buffer("levels", torch.tensor(config.noise_levels), persistent=False)

    def prepare_rollout(self) -> None:
        self.is_disturbed.fill_(False)

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        actions, extras = super().act(observations, explore)
        if not self.is_disturbed:
            return actions, extras
        noise = self.levels[torch.arange(len(actions)) % len(self.levels)]
        if self.is_box:
            random = 2 * torch.rand_like(actions) - 1
        else:
            random = self.distribution.sample(torch.zeros_like(extras["action_parameters"]))
        is_random = (torch.rand_like(noise) < noise).view(-1, *[1] * (actions.ndim - 1))
        return torch.where(is_random, random, actions), extras | {"noise": noise}


class NoisyPlay(Replay):
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Skip an empty buffer, whose capacity differs once the reward has been fitted."""
        if state["added"]:
            super().load_state_dict(state)


class RankedByNoise(RankedReward):
    """Ranks segments by the noise they were played with. Its reward is 0 until it is fitted."""

    def fit(self, play: Replay) -> None:
        config = self.config
        while self.updates < config.reward_updates:
            slots = play.draw(2 * config.reward_batch_size)
            assert slots is not None
            segments = to_tensors(play.sequences(slots, config.segment_length), self.device)
            self.compare(segments, -segments["noise"][:, 0])

    def begin(self) -> None:
        """Do nothing, since `DREX.clone` fits this filter together with the policy's."""

    def rewards(self, batch: Batch) -> Tensor:
        return self.network.over(batch) if self.updates else torch.zeros_like(batch.rewards)


@register_algorithm("DREX")
class DREX(LearntReward, PPO):
    """TREX without returns: it ranks a clone's play by the noise that was put on it.

    The policy is first the clone. Once the reward is learnt, it goes back to its first weights,
    and PPO begins.
    """

    config_class: ClassVar[Any] = DREXConfig
    saved_attributes: ClassVar[tuple[str, ...]] = (*PPO.saved_attributes, "cloned", "is_ranked")
    buffer_attributes: ClassVar[tuple[str, ...]] = ("replay",)
    reward_model: RankedByNoise

    def __init__(self, config: DREXConfig, policy: DisturbedPolicy, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self.untrained = Target(policy)
        self.clone_optimizer = Optimizer(policy, config, config.clone_lr)
        self.cloned, self.is_ranked = 0, False
        frames = getattr(self.task.observation_space, "frames", 1)
        self.replay = NoisyPlay(ReplayOptions(capacity=self.observations_kept(config)), frames)

    @classmethod
    def make_policy(cls, config: Any, task: Task) -> DisturbedPolicy:
        return DisturbedPolicy(config, task)

    @classmethod
    def observations_kept(cls, config: Any) -> int:
        """Leave room for the last batch's overshoot, and for a slot at each time-out."""
        return int(1.1 * config.ranking_timesteps + 2 * config.whole_batch_size + config.num_envs)

    def make_reward_model(self) -> RewardModel:
        return RankedByNoise(self.config, self.task, self.device)

    def filters_follow_play(self) -> bool:
        return self.is_ranked

    def learn(self, batch: Batch) -> dict[str, float]:
        if self.is_ranked:
            return super().learn(batch)
        if not self.policy.is_disturbed:
            return self.clone()
        self.replay.add(replace(batch, extras={"noise": batch.extras["noise"]}))
        if self.replay.added >= self.config.ranking_timesteps:
            self.reward_model.fit(self.replay)
            self.policy.load_state_dict(self.untrained.module.state_dict())
            self.is_ranked, self.replay = True, NoisyPlay(ReplayOptions(capacity=1))
        return {}

    def clone(self) -> dict[str, float]:
        config, demonstrations = self.config, self.reward_model.demonstrations
        if not self.cloned:
            demonstrations.fit_filters(nn.ModuleList([self.policy, self.reward_model.network]))
        while self.cloned < config.clone_updates:
            clone_step(self.clone_optimizer, demonstrations, config.minibatch_size, self.device)
            self.cloned += 1
        self.policy.is_disturbed.fill_(True)
        return {"clone_loss": self.clone_optimizer.means().get("total_loss", 0)}
