"""A league (Vinyals et al., 2019): a main agent, and exploiters that look for its weaknesses."""

from typing import Any, ClassVar

import torch
from pydantic import Field, NonNegativeInt, model_validator
from torch import Tensor

from algorithms.league.players import MAIN, Players
from algorithms.league.self_play import SelfPlay, SelfPlayConfig
from procgen_kit.api import Fraction, Task, register_algorithm

_GAMES_TO_JUDGE = 20


class LeagueConfig(SelfPlayConfig):
    self_play_share: Fraction = 0.35
    main_exploiters: NonNegativeInt = 1
    """Learners that meet only the main agent, as it is now."""
    league_exploiters: NonNegativeInt = 1
    """Learners that meet all the snapshots."""
    exploiter_share: float = Field(0.4, gt=0, lt=1)
    """The share of the matches that the exploiters have between them."""
    exploiter_win_rate: float = Field(0.7, gt=0.5, le=1)
    """An exploiter that wins this often, or has had two intervals, leaves a snapshot."""
    exploiter_reset_chance: Fraction = 0.5
    """The chance that it then starts again from the first snapshot."""

    @model_validator(mode="after")
    def _has_exploiters(self) -> "LeagueConfig":
        if not self.main_exploiters + self.league_exploiters:
            raise ValueError("a league needs an exploiter. Without one, write `run: SelfPlay`")
        return self


@register_algorithm("League")
class League(SelfPlay):
    """Self-play with exploiters, whose snapshots join the main agent's opponents."""

    config_class: ClassVar[Any] = LeagueConfig

    @classmethod
    def make_policy(cls, config: Any, task: Task) -> Any:
        roles = ["main"] + [f"main_exploiter_{n}" for n in range(config.main_exploiters)]
        roles += [f"league_exploiter_{n}" for n in range(config.league_exploiters)]
        return Players(config, task, roles)

    def share_of(self, learner: int) -> float:
        share: float = self.config.exploiter_share
        return 1 - share if learner == MAIN else share / (self.policy.learners - 1)

    def opponents(self, learner: int) -> Tensor:
        if learner == MAIN:
            return super().opponents(learner)
        if learner > self.config.main_exploiters:
            return self.prioritized(learner)
        return torch.eye(len(self.policy.matches), device=self.device)[MAIN]

    def learns_from(self, batch: Any) -> Tensor:
        """The main agent meets exploiters only as snapshots, or it would leave them no target."""
        players = self.members(batch)
        rivals = players.flip(-1)
        is_examined = (players == MAIN) & (rivals > MAIN) & (rivals < self.policy.learners)
        return super().learns_from(batch) & ~is_examined

    def review(self, learner: int, now: int) -> None:
        if learner == MAIN:
            super().review(learner, now)
            return
        config, policy, targets = self.config, self.policy, self.opponents(learner)
        intervals = (now - self.frozen_at[learner]) / config.snapshot_interval
        has_won = (
            policy.payoffs.games[learner].sum() >= _GAMES_TO_JUDGE
            and policy.payoffs.win_rates[learner] @ targets >= config.exploiter_win_rate
        )
        if intervals >= 2 or (has_won and intervals >= 0.5):
            self.freeze(learner, now)
            if torch.rand(()) < config.exploiter_reset_chance:
                untrained = policy.actors[policy.first_snapshot].state_dict()
                policy.actors[learner].load_state_dict(untrained)
                policy.payoffs.forget(learner)
                policy.born[learner] = now
