"""Trying each game before any training, so that a broken rule or model shows in seconds."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any
from unittest import mock

import numpy as np

from procgen_kit.environments import pools
from procgen_kit.errors import InputError, RunError, describe, located
from procgen_kit.experiment.machine import this_machine
from procgen_kit.experiment.trial import Trial
from procgen_kit.grading.rules import TRAINING_LEVELS, Entry, check_levels
from procgen_kit.training.preflight import prepare


def refusals(entry: Entry) -> dict[str, str]:
    """Return the error of each game that cannot begin. If none can, raise the first."""
    refused, machine = {}, this_machine()
    for game in entry.rules.games:
        try:
            with located(entry.file.name):
                trial = entry.trials([game])[0]
                check_game(trial, TRAINING_LEVELS[entry.rules.track], entry.rules.steps)
                prepare([trial], machine)
        except InputError as error:
            refused[game] = str(error)
    if len(refused) == len(entry.rules.games):
        raise InputError(next(iter(refused.values())))
    return refused


class _PoolCheck(pools.Watcher):
    def __init__(self, game: str, levels: int) -> None:
        self._game, self._levels, self.has_seen_the_game = game, levels, False

    def on_made(self, task: str, settings: Mapping[str, Any], seeds: list[int]) -> list[int]:
        check_levels(task, settings, self._game, self._levels)
        self.has_seen_the_game = True
        return seeds


def check_game(trial: Trial, levels: int, budget: int) -> None:
    """Build a runner's envs, and raise InputError if they break a rule."""
    check = _PoolCheck(trial.config.env_config["env_name"], levels)
    rows, before = np.arange(trial.config.num_envs_per_env_runner), pools.all_steps.total
    try:
        with (
            mock.patch.object(pools, "watcher", check),
            closing(trial.make_env(rows.tolist())) as env,
        ):
            steps = pools.all_steps.total - before
            if not check.has_seen_the_game:
                env.reset(rows)
    except (InputError, RunError):
        raise
    except Exception as error:
        raise InputError(f"the env cannot be made: {describe(error)}") from None
    if not check.has_seen_the_game:
        raise InputError(f"env: '{trial.experiment.env}' does not play the kit's Procgen.")
    if steps and steps + trial.stop["timesteps_total"] > budget:
        raise InputError(
            f"the env takes {steps:,} game steps while it is built, which with training would pass"
            f" the budget of {budget:,}. Take them in `reset`, where training counts them."
        )
