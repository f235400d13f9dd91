"""The options of the games, and the EnvPool task that they describe."""

from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import NonNegativeInt, field_validator, model_validator

from procgen_kit.errors import InputError
from procgen_kit.games.facts import GAME_NAMES, GAMES, LEVELS, Mode
from procgen_kit.options import Options

if TYPE_CHECKING:
    GameName = str
    GameNameOrAll = str
else:
    GameName, GameNameOrAll = Literal[GAME_NAMES], Literal[(*GAME_NAMES, "all")]


class GameOptions(Options):
    """The options of OpenAI's `procgen` package."""

    env_name: GameNameOrAll | list[GameName] = "coinrun"
    """The game. A list, or `all`, shares the envs among several."""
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

    @field_validator("env_name")
    @classmethod
    def _canonical_games(cls, given: str | list[str]) -> str | list[str]:
        """Spell each set of games in one way, so that runs on the same set compare."""
        names = GAME_NAMES if given == "all" else [given] if isinstance(given, str) else given
        if not names or len(set(names)) < len(names):
            raise ValueError("should name at least one game, and each only once")
        return names[0] if len(names) == 1 else sorted(names)

    @model_validator(mode="after")
    def _is_playable(self) -> Self:
        for game in self.games:
            modes = ("easy", "hard", *GAMES[game].other_modes)
            if self.distribution_mode not in modes:
                raise ValueError(
                    f"{game} has no distribution_mode '{self.distribution_mode}'."
                    f" Choose from: {', '.join(modes)}"
                )
        if self.start_level + self.num_levels > LEVELS:
            raise ValueError(f"start_level + num_levels should be at most {LEVELS}")
        if self.distribution_mode == "exploration" and (self.num_levels or self.start_level):
            raise ValueError(
                "exploration mode is one fixed level. Remove num_levels and start_level"
            )
        return self

    @property
    def games(self) -> list[str]:
        return [self.env_name] if isinstance(self.env_name, str) else self.env_name

    def held_out(self) -> dict[str, int]:
        """Return the options that make evaluation play levels outside a fixed training set."""
        end = self.start_level + self.num_levels
        if not self.num_levels or self.num_levels == LEVELS:
            return {}
        if LEVELS - end >= self.start_level:
            return {"start_level": end, "num_levels": LEVELS - end}
        return {"start_level": 0, "num_levels": self.start_level}


def level_count(options: GameOptions) -> int:
    """Return how many levels are drawn from, beginning with `start_level`."""
    return options.num_levels or max(1, LEVELS - options.start_level)


def score_range(options: GameOptions, game: str) -> tuple[float, float] | None:
    """Return the returns that normalise to 0 and to 1. Only `easy` and `hard` have them."""
    return {"easy": GAMES[game].easy, "hard": GAMES[game].hard}.get(options.distribution_mode)


def envpool_task(options: GameOptions, game: str, level: int | None) -> tuple[str, dict[str, Any]]:
    """Return EnvPool's task and settings for `game`, on one level if that is given."""
    mode = options.distribution_mode
    not_settings = {"env_name", "distribution_mode", "use_sequential_levels"}
    settings = options.model_dump(include=GameOptions.model_fields.keys() - not_settings)
    if level is not None:
        settings |= {"num_levels": 1, "start_level": level}
        # Exploration mode is one fixed level of hard mode, and EnvPool aborts if given another.
        mode = "hard" if mode == "exploration" else mode
    elif options.start_level:
        # With num_levels of 0, the games would ignore start_level and draw from every level.
        settings["num_levels"] = level_count(options)
    if (game, mode) == ("jumper", "memory"):
        # The game's own time limit. EnvPool assumes 1,000, and calls any later end a time-out.
        settings["max_episode_steps"] = 2000
    return f"{game.capitalize()}{mode.capitalize()}-v0", settings | {"channel_first": False}


def checked_level(level: Any) -> int:
    """Return `level` as an int, or raise an InputError if no such level exists."""
    if isinstance(level, bool) or not isinstance(level, Integral) or not 0 <= int(level) < LEVELS:
        raise InputError(
            f"a level should be a whole number from 0 to {LEVELS - 1}, not {level!r:.60}."
        )
    return int(level)
