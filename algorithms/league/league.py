"""A league (Vinyals et al., 2019): a main agent, and exploiters that look for its weaknesses."""

from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeInt, model_validator
from torch import Tensor

from algorithms.league.players import MAIN, Players
from algorithms.league.self_play import SelfPlay, SelfPlayConfig
from procgen_kit.api import Added, Fraction, Task, register_algorithm

_GAMES_TO_JUDGE = 20
_STRONG_BELOW, _FORGOTTEN_BELOW = 0.3, 0.7
"""The main agent's win rates against a strong exploiter, and against a forgotten snapshot."""
_LEAGUE_EXPLOITER_RESET_CHANCE = 0.25


class LeagueConfig(SelfPlayConfig):
    self_play_share: Fraction = 0.35
    verification_share: Annotated[Fraction, Added(before=0)] = 0.15
    """The share of the main agent's matches that meet strong main exploiters' snapshots and its own
    forgotten ones, or else itself. It is at most what `self_play_share` leaves."""
    main_exploiters: NonNegativeInt = 1
    """Learners that meet the main agent, as it is now."""
    curriculum_win_rate: Annotated[Fraction, Added(before=0)] = 0.2
    """While one of those wins less often, half of its matches meet the main agent's snapshots."""
    league_exploiters: NonNegativeInt = 1
    """Learners that meet all the snapshots."""
    exploiter_share: float = Field(0.4, gt=0, lt=1)
    """The share of the matches that the exploiters have between them."""
    exploiter_win_rate: float = Field(0.7, gt=0.5, le=1)
    """An exploiter that wins this often, or has had two intervals, leaves a snapshot."""
    exploiter_must_beat: Annotated[Literal["each", "average"], Added(before="average")] = "each"
    """Whether a league exploiter needs that rate against each snapshot, or over its matches."""
    exploiter_reset_chance: Fraction | None = None
    """The chance that an exploiter starts again from the first snapshot after leaving one. Null is
    1 for a main exploiter and 0.25 for a league exploiter."""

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
        config, policy = self.config, self.policy
        if learner > config.main_exploiters:
            return self.pfsp(learner, policy.snapshots)
        main = torch.eye(len(policy.matches), device=self.device)[MAIN]
        if learner == MAIN:
            own: float = config.self_play_share
            share: float = min(config.verification_share, 1 - own)
            verified = self.pfsp(MAIN, threats) if len(threats := self.threats()) else main
            past = self.pfsp(MAIN, policy.snapshots)
            return own * main + share * verified + (1 - own - share) * past
        if policy.payoffs.win_rates[learner, MAIN] >= config.curriculum_win_rate:
            return main
        past_mains = policy.snapshots[policy.parents[policy.snapshots] == MAIN]
        return (main + self.pfsp(learner, past_mains, "even")) / 2

    def threats(self) -> Tensor:
        """Return the strong snapshots of main exploiters, and the main agent's forgotten ones.

        A snapshot is forgotten if main fails to beat it, and does better against a later one.
        """
        policy, snapshots = self.policy, self.policy.snapshots
        parents, born = policy.parents[snapshots], policy.born[snapshots]
        wins, is_main = policy.payoffs.win_rates[MAIN, snapshots], parents == MAIN
        is_strong = ~is_main & (parents <= self.config.main_exploiters) & (wins < _STRONG_BELOW)
        has_easier_successor = (is_main & (born > born[:, None]) & (wins > wins[:, None])).any(1)
        return snapshots[is_strong | is_main & has_easier_successor & (wins < _FORGOTTEN_BELOW)]

    def learns_from(self, batch: Any) -> Tensor:
        """Leave out the main agent's steps against live exploiters, which only they learn from."""
        players = self.members(batch)
        rivals = players.flip(-1)
        is_examined = (players == MAIN) & (rivals > MAIN) & (rivals < self.policy.learners)
        return super().learns_from(batch) & ~is_examined

    def review(self, learner: int, now: int) -> None:
        if learner == MAIN:
            super().review(learner, now)
            return
        config, policy = self.config, self.policy
        intervals = (now - self.frozen_at[learner]) / config.snapshot_interval
        has_won = (
            policy.payoffs.games[learner].sum() >= _GAMES_TO_JUDGE
            and self.win_rate(learner) >= config.exploiter_win_rate
        )
        if intervals >= 2 or (has_won and intervals >= 0.5):
            self.freeze(learner, now)
            if (chance := config.exploiter_reset_chance) is None:
                chance = 1 if learner <= config.main_exploiters else _LEAGUE_EXPLOITER_RESET_CHANCE
            if torch.rand(()) < chance:
                untrained = policy.actors[policy.first_snapshot].state_dict()
                policy.actors[learner].load_state_dict(untrained)
                policy.payoffs.forget(learner)
                policy.born[learner] = now

    def win_rate(self, exploiter: int) -> Tensor:
        """Return the win rate by which an exploiter earns a snapshot."""
        wins = self.policy.payoffs.win_rates[exploiter]
        if exploiter <= self.config.main_exploiters:
            return wins[MAIN]
        if self.config.exploiter_must_beat == "each":
            return wins[self.policy.snapshots].min()
        return wins @ self.opponents(exploiter)
