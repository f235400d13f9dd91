"""Scoring an agent from Python."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from procgen_kit.errors import InputError, located
from procgen_kit.evaluation.agent import Agent, usable_device
from procgen_kit.evaluation.backend import backend_of
from procgen_kit.evaluation.levels import checked_levels
from procgen_kit.evaluation.rollout import Rollout, summarize
from procgen_kit.plugins.user_callbacks import load_callbacks
from procgen_kit.sampling.callbacks import Callbacks
from procgen_kit.seeding import fresh_seed, preserving_random_state


@dataclass(frozen=True)
class Evaluation:
    """The score of some whole episodes, with the keys of `rollout --json` as attributes."""

    episodes: list[dict[str, Any]]
    """Each has its `return`, `length` and `level_seed`, and among several games its `game`."""
    mean_return: float
    mean_return_standard_error: float | None
    normalized_return: float | None
    """None for an env with no agreed range of returns. For several games, the mean of theirs."""
    normalized_return_standard_error: float | None
    seed: int
    games: dict[str, dict[str, float | None]] | None = None
    """For several games: each one's mean and normalised return, and their standard errors."""
    custom_metrics: dict[str, float] = field(default_factory=dict)
    """The `_mean`, `_min` and `_max` of the callbacks' metrics and of `info["is_success"]`."""

    def __repr__(self) -> str:
        return (
            f"Evaluation({len(self.episodes)} episodes, mean_return={self.mean_return},"
            f" normalized_return={self.normalized_return})"
        )


def evaluate(
    agent: Agent,
    episodes: int | None = None,
    seed: int | None = None,
    *,
    levels: Iterable[int] | None = None,
    deterministic: bool = False,
    env_config: dict[str, Any] | None = None,
    callbacks: Callbacks | None = None,
    device: str | torch.device | None = None,
) -> Evaluation:
    """Play whole episodes as `procgen-kit rollout` does: on Procgen, on all levels.

    Args:
        agent: From `load_agent` or `Trainer.agent`.
        episodes: How many to play, in each game. The default is 100.
        seed: Decides the levels and the actions. By default it is drawn afresh.
        levels: Instead of `episodes`: play each of these Procgen levels once, in this order.
        deterministic: Take the most likely actions.
        env_config: Changes to the env's options.
        callbacks: Their episode hooks are called. By default, the workspace's callbacks.py.
        device: Where the policy runs. By default, on the agent's device.
    """
    if levels is not None:
        with located("levels"):
            if episodes is not None:
                raise InputError("each is played once, so leave out `episodes`.")
            levels = checked_levels(levels, env_config or {})
    episodes = 100 if episodes is None else episodes
    if type(episodes) is not int or episodes < 1:
        raise InputError(f"episodes: should be a whole number above 0, but is {episodes!r}.")
    device = agent.device if device is None else usable_device(device)
    with located("device"):
        backend_of(agent.trained_as.algorithm).check_device(agent.trained_as.experiment.run, device)
    seed = fresh_seed() if seed is None else seed
    trial = agent.trial(env_config=env_config or {}, **{"explore": False} if deterministic else {})
    with preserving_random_state():
        rollout = Rollout(
            trial,
            agent.weights(),
            episodes,
            seed,
            device,
            callbacks or load_callbacks(),
            per_game=True,
            levels=levels,
        )
        outcomes = list(rollout.play())
    return Evaluation(**summarize(outcomes, rollout.env.score_range), seed=seed)
