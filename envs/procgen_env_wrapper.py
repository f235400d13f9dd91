"""Procgen, through EnvPool's build of OpenAI's games."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from gymnasium import spaces
from pydantic import NonNegativeInt, model_validator

from envs.procgen_games import GAMES, Mode
from envs.procgen_levels import LEVELS, ChosenLevels
from envs.reduced_actions import ReducedActions
from envs.sequential_levels import SequentialLevels
from procgen_kit.api import OldGymGame, Options, VectorEnv, register_vector_env

if TYPE_CHECKING:
    GameName = str
else:
    GameName = Literal[tuple(GAMES)]


class ProcgenOptions(Options):
    env_name: GameName = "coinrun"
    """The game."""
    distribution_mode: Mode = "easy"
    """Each game has `easy` and `hard`, and some have others."""
    num_levels: NonNegativeInt = 0
    """How many levels to draw from. 0 means all."""
    start_level: NonNegativeInt = 0
    """The lowest level to draw."""
    center_agent: bool = True
    """Keep the agent in the middle of the frame, in the games that scroll."""
    paint_vel_info: bool = False
    """Paint the agent's velocity in the top left corner, in the games that support it."""
    use_generated_assets: bool = False
    """Draw random shapes instead of the designed sprites."""
    use_sequential_levels: bool = False
    """Go on to another level after a win, within the same episode."""
    use_backgrounds: bool = True
    """If false, the background is black."""
    restrict_themes: bool = False
    """Use one theme for the sprites of every level."""
    use_monochrome_assets: bool = False
    """Draw rectangles of one colour instead of sprites."""
    reduced_actions: bool = False
    """Leave out the actions that repeat another one in this game. From 4 to 15 remain."""

    @model_validator(mode="after")
    def _is_playable(self) -> "ProcgenOptions":
        modes = ("easy", "hard", *GAMES[self.env_name].other_modes)
        if self.distribution_mode not in modes:
            raise ValueError(
                f"{self.env_name} has no distribution_mode '{self.distribution_mode}'."
                f" Choose from: {', '.join(modes)}"
            )
        if self.start_level + self.num_levels > LEVELS:
            raise ValueError(f"start_level + num_levels should be at most {LEVELS}")
        if self.distribution_mode == "exploration" and (self.num_levels or self.start_level):
            raise ValueError(
                "exploration mode is one fixed level. Remove num_levels and start_level"
            )
        return self

    def held_out(self) -> dict[str, int]:
        """Return the options that make evaluation play levels outside a fixed training set."""
        end = self.start_level + self.num_levels
        if not self.num_levels or self.num_levels == LEVELS:
            return {}
        if LEVELS - end >= self.start_level:
            return {"start_level": end, "num_levels": LEVELS - end}
        return {"start_level": 0, "num_levels": self.start_level}


@register_vector_env("procgen_env_wrapper", ProcgenOptions)
def make_procgen(options: ProcgenOptions, seeds: Sequence[int]) -> VectorEnv:
    """The 16 Procgen games: 64 by 64 RGB frames and 15 actions."""
    settings = options.model_dump(include=set(ProcgenOptions.model_fields))
    game, mode = settings.pop("env_name"), settings.pop("distribution_mode")
    del settings["reduced_actions"]
    if options.start_level and not options.num_levels:
        # The games would ignore start_level and draw from every level.
        settings["num_levels"] = max(1, LEVELS - options.start_level)
    if (game, mode) == ("jumper", "memory"):
        # The game's own time limit. EnvPool assumes 1,000, and calls any later end a time-out.
        settings["max_episode_steps"] = 2000
    pool = SequentialLevels if settings.pop("use_sequential_levels") else ChosenLevels
    env = pool(
        f"{game.capitalize()}{mode.capitalize()}-v0",
        settings | {"channel_first": False},
        seeds,
        known_spaces=(spaces.Box(0, 255, (64, 64, 3), np.uint8), spaces.Discrete(15)),
    )
    env.score_range = {"easy": GAMES[game].easy, "hard": GAMES[game].hard}.get(mode)
    env.frames_per_second = 15
    return ReducedActions(env, game) if options.reduced_actions else env


class ProcgenEnvWrapper(OldGymGame):
    """One game behind Gym's old interface, for wrappers that were written for the 2020 kit."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        unused = ("return_min", "return_blind", "return_max", "render_mode", "rollout")
        options = ProcgenOptions.parse(
            {k: v for k, v in config.items() if k not in unused}, "env_config"
        )
        super().__init__(lambda seeds: make_procgen(options, seeds))
        self.config, self.env_name = options.model_dump(), options.env_name
        self.return_min = -12 if self.env_name == "fruitbot" else 0
        self.return_blind, self.return_max = GAMES[self.env_name].easy
