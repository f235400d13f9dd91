"""Procgen, through EnvPool's build of OpenAI's games."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import model_validator

from envs.reduced_actions import ReducedActions
from procgen_kit.api import (
    GAMES,
    Fixed,
    GameOptions,
    InputError,
    OldGymGame,
    ProcgenEnvs,
    VectorEnv,
    register_vector_env,
)

if TYPE_CHECKING:
    GameName = str
else:
    GameName = Literal[tuple(GAMES)]


class ProcgenOptions(GameOptions):
    reduced_actions: Annotated[bool | list[GameName], Fixed()] = False
    """Leave out the actions that repeat another one in this game, or in each of the games listed.
    From 4 to 15 remain."""

    @model_validator(mode="after")
    def _fix_the_action_set(self) -> Self:
        """List the games, so that an agent keeps its actions when it is rolled out on fewer."""
        if self.reduced_actions is True and len(self.games) > 1:
            self.reduced_actions = list(self.games)
        return self


@register_vector_env("procgen_env_wrapper", ProcgenOptions)
def make_procgen(options: ProcgenOptions, seeds: Sequence[int]) -> VectorEnv:
    """The 16 Procgen games: 64 by 64 RGB frames and 15 actions."""
    env, reduced = ProcgenEnvs(options, seeds), options.reduced_actions
    if not reduced:
        return env
    return ReducedActions(env, *(options.games if reduced is True else reduced))


class ProcgenEnvWrapper(OldGymGame):
    """One game behind Gym's old interface, for wrappers that were written for the 2020 kit."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        unused = ("return_min", "return_blind", "return_max", "render_mode", "rollout")
        options = ProcgenOptions.parse(
            {k: v for k, v in config.items() if k not in unused}, "env_config"
        )
        if len(options.games) > 1:
            raise InputError(
                "env_config.env_name: ProcgenEnvWrapper plays one game. For several, use"
                " procgen_env_wrapper, or a wrapper around make_procgen."
            )
        super().__init__(lambda seeds: make_procgen(options, seeds))
        self.config, self.env_name = options.model_dump(), options.games[0]
        self.return_min = -12 if self.env_name == "fruitbot" else 0
        self.return_blind, self.return_max = GAMES[self.env_name].easy
