"""Self-play, and prioritised fictitious self-play against snapshots (Vinyals et al., 2019)."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from algorithms.league.players import MAIN, Players
from algorithms.multi_agent.mappo import MAPPO, MAPPOConfig
from procgen_kit.api import Batch, Fraction, Task, register_algorithm


class SelfPlayConfig(MAPPOConfig):
    unavailable: ClassVar[dict[str, str]] = {
        "policies": "each player is one network, on either side",
        "observation_filter": "snapshots must not change",
    }

    agent_ids: bool = False
    opponent: str | None = "random"
    player: str = "main"
    """Who plays in rollout: `main`, `mixture`, or a name from the table that rollout prints."""
    self_play_share: Fraction = 1
    """The share of the main agent's matches that are against itself. The rest meet snapshots."""
    pfsp_weighting: Literal["hard", "even", "uniform"] = "hard"
    """Favour the snapshots that a learner loses to, those that are its equals, or none."""
    snapshot_interval: PositiveInt = 50_000
    """Steps between snapshots of the main agent."""
    max_snapshots: int = Field(24, ge=2, le=256)
    """Beyond this, a new one replaces the one that the league has least need of."""
    rating_share: float = Field(0.1, ge=0, lt=1)
    """The share of all matches that only fill in the payoff table, and teach nobody."""
    payoff_decay: Fraction = 0.9
    """The share of a learner's record that outlasts an update."""


@register_algorithm("SelfPlay")
class SelfPlay(MAPPO):
    """PPO in a two-player env, against itself and its own snapshots."""

    config_class: ClassVar[Any] = SelfPlayConfig
    config: Any
    policy: Players
    saved_attributes: ClassVar[tuple[str, ...]] = (*MAPPO.saved_attributes, "frozen_at")

    def __init__(self, config: Any, policy: Any, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self.frozen_at = [0] * policy.learners
        self.make_matches()

    @classmethod
    def make_policy(cls, config: Any, task: Task) -> Any:
        return Players(config, task, ["main"])

    def members(self, batch: Batch) -> Tensor:
        players: Tensor = batch.extras["players"]
        return players

    def learns_from(self, batch: Batch) -> Tensor:
        return super().learns_from(batch) & (self.members(batch) < self.policy.learners)

    def learn(self, batch: Batch) -> dict[str, float]:
        policy, extras = self.policy, batch.extras
        # A match does not count if one of its players has been replaced meanwhile.
        counts = extras["finished"] & (extras["born"] == policy.born[extras["players"]]).all(-1)
        first, second = extras["agent_returns"][counts].T
        policy.payoffs.fade(policy.learners, self.config.payoff_decay)
        policy.payoffs.record(extras["players"][counts], first - second)
        metrics = super().learn(batch) if self.learns_from(batch).any() else {}
        for learner in range(policy.learners):
            self.review(learner, self.timesteps + batch.size)
        self.make_matches()
        return metrics

    def review(self, learner: int, now: int) -> None:
        """Add a snapshot of the learner to the league, if one is due."""
        if now - self.frozen_at[learner] >= self.config.snapshot_interval:
            self.freeze(learner, now)

    def freeze(self, learner: int, now: int) -> None:
        policy = self.policy
        empty = (policy.parents < 0).nonzero()
        place = int(empty[0]) if len(empty) else self.least_needed()
        policy.actors[place].load_state_dict(policy.actors[learner].state_dict())
        policy.parents[place], policy.born[place], self.frozen_at[learner] = learner, now, now
        policy.payoffs.inherit(place, learner)

    def least_needed(self) -> int:
        """Return the snapshot with the least Nash share, and of those the one main beats most."""
        policy, snapshots = self.policy, self.policy.snapshots
        need = 1000 * policy.payoffs.mixture(snapshots) - policy.payoffs.win_rates[MAIN, snapshots]
        return int(snapshots[1:][need[1:].argmin()])

    def pfsp(self, learner: int, candidates: Tensor, weighting: str | None = None) -> Tensor:
        """Return prioritised fictitious self-play's distribution over `candidates`, `[player]`."""
        wins = self.policy.payoffs.win_rates[learner, candidates]
        weights = {"hard": (1 - wins) ** 2, "even": wins * (1 - wins), "uniform": wins**0}
        chances = torch.zeros_like(self.policy.matches[0])
        chances[candidates] = weights[weighting or self.config.pfsp_weighting] + 1e-3
        return chances / chances.sum()

    def opponents(self, learner: int) -> Tensor:
        """Return the distribution of a learner's opponents, `[player]`."""
        chances = (1 - self.config.self_play_share) * self.pfsp(learner, self.policy.snapshots)
        chances[learner] += self.config.self_play_share
        return chances  # type: ignore[no-any-return]

    def share_of(self, learner: int) -> float:
        """Return the learner's share of the training matches."""
        return 1

    def make_matches(self) -> None:
        policy, rated = self.policy, self.config.rating_share
        policy.matches.zero_()
        for learner in range(policy.learners):
            policy.matches[learner] = (1 - rated) * self.share_of(learner) * self.opponents(learner)
        is_snapshot = policy.parents >= 0
        is_snapshot[: policy.learners] = False
        needs = (is_snapshot[:, None] & is_snapshot) / (1 + policy.payoffs.games) ** 2
        if (needs := needs.triu(1)).any():
            policy.matches += rated * needs / needs.sum()

    def summarize(self) -> dict[str, float]:
        policy = self.policy
        elo, metrics = policy.payoffs.elo(policy.active, policy.first_snapshot), {}
        for learner, role in enumerate(policy.roles):
            metrics[f"{role}_elo"] = elo[learner]
            metrics[f"{role}_skill"] = float(policy.payoffs.skills[learner, 0])
        return metrics | {"snapshots": len(policy.snapshots)}
