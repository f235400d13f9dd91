"""What a panel of the page shows: an env, and the agent that plays it if there is one."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np
from gymnasium import spaces

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.datasets.recording import Recording
from procgen_kit.datasets.trajectory import Trajectory
from procgen_kit.environments.faults import layers
from procgen_kit.environments.vector_env import VectorEnv
from procgen_kit.errors import InputError, located, suggest
from procgen_kit.evaluation.agent import Agent, load_agent
from procgen_kit.evaluation.rollout import Rollout, describe_levels
from procgen_kit.experiment.trial import check_rollout_keys
from procgen_kit.experiment.variants import merged
from procgen_kit.games.facts import GAMES, LEVELS
from procgen_kit.options import parse_options
from procgen_kit.plugins.env_lookup import find_env
from procgen_kit.trees import Tree, take
from procgen_kit.viewer.keyboard import ACTIONS

LAST_LEVEL = LEVELS - 1
LONGEST_EPISODE = 10_000
"""An episode is truncated here, since all of its frames stay in memory."""
_PROCGEN = "procgen_env_wrapper"


class Player:
    """An env without an agent, which only the keyboard plays.

    In Procgen a `level` is the game's level seed. In any other env it is the env's seed.
    """

    agent: Agent | None = None
    name, detail = "You", ""
    horizon = LONGEST_EPISODE

    def __init__(self, env: str, env_config: dict[str, Any], is_procgen: bool) -> None:
        self.env, self.env_config, self.is_procgen = env, env_config, is_procgen
        self.has_levels = is_procgen and env_config.get("distribution_mode") != "exploration"
        chosen = env_config.get("env_name", env)
        self.games: list[str] = [str(each) for each in np.atleast_1d(chosen)]
        with closing(self._make({}, 0)) as probe:
            self.observation_space, self.action_space = probe.observation_space, probe.action_space
            self.frames_per_second = probe.frames_per_second
            kept = next((vars(e)["kept"] for e in layers(probe) if "kept" in vars(e)), None)
        self.action_names: list[str] = []
        """Of a discrete action space. Procgen's are the names of keys."""
        if is_procgen and kept is not None:
            self.action_names = [ACTIONS[action] for action in kept]
        elif is_procgen and self.action_space == spaces.Discrete(len(ACTIONS)):
            self.action_names = list(ACTIONS)
        elif isinstance(space := self.action_space, spaces.Discrete):
            self.action_names = [str(int(space.start) + at) for at in range(int(space.n))]

    @classmethod
    def of_game(cls, game: str, env_config: Mapping[str, Any]) -> "Player":
        if game not in GAMES:
            raise InputError(f"there is no game '{game}'.{suggest(game, GAMES)}")
        if env_config.get("env_name", game) != game:
            raise InputError("--config: env_name differs from GAME. Remove it.")
        values = {**env_config, "env_name": game}
        options = parse_options(find_env(_PROCGEN).options, values, "--config: env_config")
        return cls(_PROCGEN, options.model_dump(mode="json"), True)

    @property
    def takes_keys(self) -> bool:
        return "NOOP" in self.action_names

    @property
    def level_range(self) -> range:
        """The levels from which the page draws at random."""
        first = self.env_config.get("start_level", 0) if self.has_levels else 0
        count = self.env_config.get("num_levels", 0) if self.has_levels else 0
        return range(first, first + count if count else LAST_LEVEL + 1)

    def make_env(self, game: str, level: int) -> VectorEnv:
        """Return a fresh env of one row, in which the same actions always give the same episode."""
        return self._make(self._changes(game, level), level)

    def _changes(self, game: str, level: int) -> dict[str, Any]:
        changes: dict[str, Any] = {"num_levels": 1, "start_level": level} if self.has_levels else {}
        if self.is_procgen and self.env_config.get("env_name", game) != game:
            changes["env_name"] = game
            if self.env_config.get("reduced_actions") is True:  # Keep the actions that it knows.
                changes["reduced_actions"] = self.games
        return changes

    def _make(self, changes: dict[str, Any], seed: int) -> VectorEnv:
        plugin = find_env(self.env)
        env: VectorEnv = plugin.factory(
            plugin.options.model_validate(self.env_config | changes), [seed]
        )
        return env


class AgentPlayer(Player):
    """A checkpoint's agent in its env, with `changes` to the config as `rollout` takes them."""

    agent: Agent

    def __init__(self, checkpoint: Checkpoint, changes: Mapping[str, Any], device: str) -> None:
        with located("--config"):
            check_rollout_keys(changes, "the value")
            if "opponent" in changes:
                raise InputError("the page shows no opponent. Use `rollout --video-dir`.")
        stored = checkpoint.description.experiment["config"].get("evaluation_config") or {}
        overrides = {"config.evaluation_config": merged(stored, changes)}
        self.agent = load_agent(checkpoint.folder, device, overrides=overrides)
        trial, folder = self.agent.trial(), checkpoint.folder.absolute()
        steps = checkpoint.description.result.get("timesteps_total", 0)
        self.name = checkpoint.description.name
        self.detail = f"{steps:,} steps · {folder.name} · {folder.parent.name}"
        self.horizon = min(trial.config.horizon or LONGEST_EPISODE, LONGEST_EPISODE)
        is_procgen = describe_levels(trial) is not None
        super().__init__(trial.experiment.env, trial.config.env_config, is_procgen)

    @property
    def takes_keys(self) -> bool:
        return super().takes_keys and self.agent.acts_step_by_step

    def whole_episode(self, game: str, level: int, seed: int) -> list[Tree]:
        """Return the actions of one episode. RLlib's own agents cannot play step by step."""
        episodes: list[Trajectory] = []

        def on_level(env: VectorEnv) -> VectorEnv:
            env.close()
            return Recording(self.make_env(game, level), episodes.append, [0], self.horizon, seed)

        trial = self.agent.trial(env_config=self._changes(game, level))
        list(Rollout(trial, self.agent.weights(), 1, seed, self.agent.device, wrap=on_level).play())
        return [take(episodes[0].actions, [at]) for at in range(len(episodes[0].rewards))]

    def _make(self, changes: dict[str, Any], seed: int) -> VectorEnv:
        return self.agent.trial(env_config=changes).make_env([seed])


def common_games(players: list[Player], game: str | None) -> list[str]:
    """Return the games that the page offers, with `game` first if one was asked for."""
    first, last = players[0], players[-1]
    shared = [each for each in first.games if each in last.games]
    if game and not all(each.is_procgen and "env_name" in each.env_config for each in players):
        raise InputError("--game: needs agents whose env has Procgen's env_name.")
    if game and game not in GAMES:
        raise InputError(f"--game: there is no game '{game}'.{suggest(game, GAMES)}")
    if not (game or shared):
        advice = " Choose one with --game." * (first.is_procgen and last.is_procgen)
        played = " and ".join(", ".join(each.games) for each in players)
        raise InputError(f"these agents play different games: {played}.{advice}")
    modes = [each.env_config.get("distribution_mode") for each in players]
    if modes[0] != modes[-1]:
        raise InputError(
            f"these agents play different levels, {modes[0]} and {modes[-1]} ones. Choose with"
            f" --config '{{env_config: {{distribution_mode: {modes[0]}}}}}'."
        )
    return list(dict.fromkeys([game, *shared])) if game else shared
