"""Trajectory-ranked reward extrapolation (Brown et al., 2019)."""

from typing import Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import softplus

from algorithms.imitation.reward_model import (
    LearntReward,
    RewardModel,
    RewardModelOptions,
    RewardNetwork,
    pairs_in,
)
from algorithms.policy_gradient.ppo import PPO, PPOConfig
from procgen_kit.api import (
    Batch,
    InputError,
    Task,
    Tree,
    independent_samples,
    register_algorithm,
    take,
)


class RankingOptions(RewardModelOptions):
    reward_batch_size: PositiveInt = 32
    reward_uses_actions: bool = False
    reward_updates: PositiveInt = 1000
    """The reward's gradient steps, all taken before the learner's first."""
    segment_length: PositiveInt = 25
    """Two trajectories are compared by a random piece of each, of at most this many steps."""
    reward_penalty: NonNegativeFloat = 0.01
    """The weight of the squared reward, which keeps it near 0 where nothing else does."""


class RankedReward(RewardModel):
    """A reward under which the higher-ranked of two segments earns more."""

    def compare(self, segments: Tree, ranks: Tensor) -> None:
        """Take one gradient step on the first half of the segments against the second."""
        halves = slice(len(ranks) // 2), slice(len(ranks) // 2, None)
        # A pair is cut to the same length, so that length alone wins nothing.
        has_step = segments["has_step"][halves[0]] & segments["has_step"][halves[1]]
        first, second = (take(pairs_in(segments), at) | {"has_step": has_step} for at in halves)
        order = (ranks[halves[0]] - ranks[halves[1]]).sign()
        self.step(self.loss, {"first": first, "second": second, "order": order})

    @independent_samples
    def loss(self, network: RewardNetwork, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the Bradley-Terry loss, in which ties count for 0, plus the reward penalty."""
        first, second = network.along(data["first"]), network.along(data["second"])
        losses = softplus(-data["order"] * (first - second).sum(1)) * data["order"].abs()
        penalty = (first.square() + second.square()).mean()
        return losses.mean() + self.config.reward_penalty * penalty, {}


class TREXOptions(RankingOptions):
    held_out: float = Field(0.2, ge=0, lt=1)
    """The share of the episodes on which `ranking_accuracy` is measured instead of learnt."""


class RankedByReturn(RankedReward):
    """Ranks the demonstrations by their recorded returns, and uses only that order."""

    def __init__(self, config: Any, task: Task, device: torch.device) -> None:
        super().__init__(config, task, device, config.held_out)
        self.metrics["unequal_minibatches"] = 0
        returns = map(_return_of, self.demonstrations.trajectories())
        first = next(returns)
        if all(other == first for other in returns):
            raise InputError(
                "config.input: its episodes all have the same return, so cannot be ranked. Collect"
                " with several --noise levels, or use DREX."
            )

    def rewards(self, batch: Batch) -> Tensor:
        config = self.config
        while self.updates < config.reward_updates:
            segments = self.sample_demonstrations(
                2 * config.reward_batch_size, config.segment_length
            )
            returns = segments["episode_returns"][:, 0]
            self.compare(segments, returns)
            self.metrics["unequal_minibatches"] += float(returns.min() < returns.max())
            if self.updates == config.reward_updates:
                if not self.metrics["unequal_minibatches"]:
                    raise InputError(
                        "config.input_memory_gb: the episodes that were held at once all had the"
                        " same return, so nothing was ranked. Raise it."
                    )
                self.metrics |= self.held_out_metrics()
        return self.network.over(batch)

    def held_out_metrics(self) -> dict[str, float]:
        """Measure the share of unequal pairs of held-out episodes that the reward ranks right."""
        sums = [
            (_return_of(episode), float(self.network.over(episode.to(self.device)).sum()))
            for episode in self.demonstrations.trajectories(held_out=True)
        ]
        true, learnt = torch.tensor(sums).reshape(-1, 2).unbind(1)
        is_right = (learnt[:, None] > learnt)[true[:, None] > true]
        return {"ranking_accuracy": float(is_right.float().mean())} if len(is_right) else {}


def _return_of(episode: Batch) -> float:
    return float(episode.extras["episode_returns"][0])


class TREXConfig(TREXOptions, PPOConfig):
    pass


@register_algorithm("TREX")
class TREX(LearntReward, PPO):
    """PPO on a reward that explains how demonstrations of mixed quality are ranked."""

    config_class: ClassVar[Any] = TREXConfig

    def make_reward_model(self) -> RewardModel:
        return RankedByReturn(self.config, self.task, self.device)
