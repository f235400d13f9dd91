"""A league's payoff table, with the ratings and the Nash mixture that follow from it."""

import math

import numpy as np
import torch
from torch import Tensor, nn

_MU, _SIGMA = 25.0, 25 / 3
_MOST_RATED_AT_ONCE = 64
_INHERITED_GAMES = 2


class Payoffs(nn.Module):
    """`points[i, j]` is what player i has won from j: 1 for a win, and a half for a draw."""

    points: Tensor
    skills: Tensor
    """`[player, 2]`: the mean and deviation of a TrueSkill-style rating."""

    def __init__(self, players: int) -> None:
        super().__init__()
        self.register_buffer("points", torch.zeros(players, players))
        self.register_buffer("skills", torch.tensor([[_MU, _SIGMA]]).repeat(players, 1))

    @property
    def games(self) -> Tensor:
        return self.points + self.points.T

    @property
    def win_rates(self) -> Tensor:
        """Win rates with a prior of one drawn game, so a half for those who have not met."""
        return (self.points + 0.5) / (self.games + 1)

    def record(self, players: Tensor, leads: Tensor) -> None:
        """Add matches between `players`, `[match, 2]`, of whom the first led by `leads`."""
        from openskill.models import ThurstoneMostellerFull

        counts = players[:, 0] != players[:, 1]
        (first, second), scores = players[counts].T, (1 + leads[counts].sign().float()) / 2
        self.points.index_put_((first, second), scores, accumulate=True)
        self.points.index_put_((second, first), 1 - scores, accumulate=True)

        model = ThurstoneMostellerFull()
        ratings = [model.rating(*skill) for skill in self.skills.tolist()]
        matches = list(zip(first.tolist(), second.tolist(), scores.tolist(), strict=True))
        for one, other, score in matches[-_MOST_RATED_AT_ONCE:]:
            teams = model.rate([[ratings[one]], [ratings[other]]], scores=[score, 1 - score])
            (ratings[one],), (ratings[other],) = teams
        self.skills.copy_(torch.tensor([[rating.mu, rating.sigma] for rating in ratings]))

    def fade(self, players: int, share: float) -> None:
        """Decay the records of the first `players`, who are still learning, to this share."""
        self.points[:players] *= share
        self.points[players:, :players] *= share

    def forget(self, player: int) -> None:
        self.points[player] = self.points[:, player] = 0
        self.skills[player] = torch.tensor([_MU, _SIGMA])

    def inherit(self, child: int, parent: int) -> None:
        """Give a snapshot its parent's rating and win rates, as if from a few games."""
        self.forget(child)
        scale = (_INHERITED_GAMES / self.games[parent]).clamp(max=1)
        self.points[child] = self.points[parent] * scale
        self.points[:, child] = self.points[:, parent] * scale
        self.skills[child] = self.skills[parent]

    def elo(self, players: Tensor, anchor: int) -> list[float]:
        """Return the maximum-likelihood Elo ratings, with that of `players[anchor]` at 0."""
        import choix

        wins = self.points[players][:, players].cpu().double().numpy()
        strengths = choix.ilsr_pairwise_dense(wins, alpha=0.01, max_iter=10_000, tol=1e-5)
        return ((strengths - strengths[anchor]) * 400 / math.log(10)).tolist()  # type: ignore[no-any-return]

    def mixture(self, players: Tensor) -> Tensor:
        """Return the Nash mixture over these players.

        A thin record can look flawless, so each player's is lowered by its standard error.
        """
        from scipy.optimize import linprog

        standard_errors = (self.games[players][:, players] + 1).rsqrt().mean(1, keepdim=True)
        payoffs = (2 * self.win_rates - 1)[players][:, players] - standard_errors
        count = len(players)
        # The largest worst case: the last unknown is a value that no reply may push it below.
        solution = linprog(
            np.append(np.zeros(count), -1),
            np.column_stack([-payoffs.T.cpu().double().numpy(), np.ones(count)]),
            np.zeros(count),
            [np.append(np.ones(count), 0)],
            [1],
            [(0, 1)] * count + [(None, None)],
        )
        return self.points.new_tensor(solution.x[:-1].clip(0))
