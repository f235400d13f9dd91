"""Prioritised level replay (Jiang et al., 2021): play the levels that have most left to teach."""

from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor

from procgen_kit.api import Fraction, InputError, Options

_MOST_LEVELS = 1_000_000


class LevelReplayOptions(Options):
    temperature: PositiveFloat = 0.1
    """β: a level's probability falls with its rank to the power of one over this."""
    staleness: Fraction = 0.1
    """ρ: the share of the probability that goes by how long ago a level was played."""


class LevelReplay:
    """A level's score is the mean size of the advantages in it, in the latest batch that had it."""

    def __init__(self, options: LevelReplayOptions, env_config: dict[str, Any]) -> None:
        count, self.first = env_config.get("num_levels", 0), env_config.get("start_level", 0)
        if not 1 < count <= _MOST_LEVELS:
            raise InputError(
                "config.level_replay: needs a fixed set of levels, as with env_config.num_levels:"
                f" 200. It takes 2 to {_MOST_LEVELS:,}."
            )
        self.options = options
        self.scores = torch.zeros(count, dtype=torch.float64)
        self.age = torch.full((count,), -1)
        """In batches since a level was played, or -1 if it never was."""

    def note(self, level_seeds: Tensor, advantages: Tensor) -> None:
        """Score the levels of one batch, given each step's level seed and advantage."""
        levels, sizes = (level_seeds.flatten() - self.first).cpu(), advantages.flatten().abs().cpu()
        self.age += self.age >= 0
        self.age[levels] = 0
        self.scores.scatter_reduce_(0, levels, sizes.double(), "mean", include_self=False)

    def probabilities(self) -> Tensor:
        """Return each level's probability. An unseen level keeps its uniform share."""
        seen, options = self.age >= 0, self.options
        probabilities = torch.full_like(self.scores, 1 / len(seen))
        if seen.any():
            ranks = 1 + self.scores[seen].argsort(descending=True, stable=True).argsort()
            by_score = ranks.double() ** (-1 / options.temperature)
            by_age = self.age[seen] + 1e-9
            mixed = (by_score / by_score.sum()).lerp(
                (by_age / by_age.sum()).double(), options.staleness
            )
            probabilities[seen] = mixed * seen.double().mean()
        return probabilities / probabilities.sum()

    def message(self) -> dict[str, Any]:
        return {"level_probabilities": self.probabilities().numpy()}

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self.scores, "age": self.age}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["age"]) == len(self.age):
            vars(self).update(state)
