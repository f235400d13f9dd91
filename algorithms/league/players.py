"""A policy that holds a whole league: the learners, their snapshots and the matchmaking."""

import copy
from typing import Any

import torch
from torch import Tensor

from algorithms.league.payoffs import Payoffs
from algorithms.multi_agent.mappo import Actor, TeamActorCritic
from algorithms.multi_agent.teams import CentralCritic, Team
from procgen_kit.api import InputError, Task, Tree

MAIN = 0


class Players(TeamActorCritic):
    """Players are numbered: first the learners, and then the places for snapshots.

    All of it is in `state_dict`, so it reaches the runners and the checkpoints with the weights.
    """

    matches: Tensor
    """`[player, player]`: the chance of each pairing."""
    parents: Tensor
    """The learner of whom each is a copy, or -1 for an empty place."""
    born: Tensor
    """The step at which each took its place."""

    def __init__(self, config: Any, task: Task, roles: list[str]) -> None:
        super().__init__(config, task)
        if (agents := self.roster.count) != 2:
            raise InputError(f"self-play needs an env with two agents, but this has {agents}.")
        self.roles, self._player = roles, config.player
        self.learners, count = len(roles), len(roles) + config.max_snapshots
        self.actors = Team(Actor(config, task, [0, 1]) for _ in roles)
        self.critics = Team(CentralCritic(task, 1) for _ in roles)
        untrained = copy.deepcopy(self.actors[MAIN]).requires_grad_(False)
        self.actors.extend(copy.deepcopy(untrained) for _ in range(config.max_snapshots))
        self.payoffs = Payoffs(count)
        parents = [*range(self.learners), MAIN, *[-1] * (config.max_snapshots - 1)]
        self.register_buffer("parents", torch.tensor(parents))
        self.register_buffer("born", torch.zeros(count, dtype=torch.int64))
        self.register_buffer("matches", torch.zeros(count, count))
        self.matches[MAIN, MAIN] = 1
        self._scores_all = False

    @property
    def first_snapshot(self) -> int:
        """The untrained main agent, which is never replaced."""
        return self.learners

    @property
    def active(self) -> Tensor:
        return (self.parents >= 0).nonzero()[:, 0]

    @property
    def snapshots(self) -> Tensor:
        return self.active[self.learners :]

    def name(self, player: int) -> str:
        role = self.roles[int(self.parents[player])]
        return role if player < self.learners else f"{role}@{int(self.born[player])}"

    def initial_state(self, env_indices: Tensor) -> Tree:
        pairs = self.matches.flatten().multinomial(len(env_indices), replacement=True)
        players = torch.stack([pairs // len(self.matches), pairs % len(self.matches)], 1)
        changes_sides = torch.rand(len(env_indices), 1, device=env_indices.device) < 0.5
        sides = torch.arange(2, device=env_indices.device) ^ changes_sides
        players = players.gather(1, sides)
        scored = (players == MAIN) & (sides == 0) | self._scores_all
        return {"players": players, "born": self.born[players], "scored": scored}

    def act_with_state(self, observations: Tree, state: Tree, explore: bool) -> tuple[Any, ...]:
        rows = self.roster.own_rows(observations) | {"members": state["players"].flatten()}
        actions, extras = self.choose(rows, explore)
        return actions, extras | state, state

    def prepare_rollout(self) -> None:
        """Let the config's `player` take both sides."""
        names = {self.name(player): player for player in self.active.tolist()}
        self.matches.zero_()
        if self._player == "mixture":
            self.matches[self.snapshots, self.snapshots] = self.payoffs.mixture(self.snapshots)
        elif self._player in names:
            self.matches[names[self._player], names[self._player]] = 1
        else:
            raise InputError(f"player: should be mixture or one of {', '.join(names)}.")
        self._scores_all = True

    def standings(self) -> list[dict[str, Any]]:
        active, payoffs = self.active, self.payoffs
        shares = [None] * self.learners + payoffs.mixture(self.snapshots).tolist()
        rows = [
            {
                "Player": self.name(player),
                "Elo": round(elo),
                "Skill": "{:.1f} ± {:.1f}".format(*payoffs.skills[player].tolist()),
                "Share of the mixture": share,
                "Main's win rate against it": float(payoffs.win_rates[MAIN, player])
                if payoffs.games[MAIN, player] >= 1
                else None,
            }
            for player, elo, share in zip(
                active.tolist(), payoffs.elo(active, self.first_snapshot), shares, strict=True
            )
        ]
        return sorted(rows, key=lambda row: -row["Elo"])
