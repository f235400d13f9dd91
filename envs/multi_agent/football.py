"""Google Research Football (Kurach et al., 2020). It needs the `football` extra."""

import math
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from pydantic import PositiveInt

from envs.multi_agent.base import Adapter, Transition, vector_space
from envs.multi_agent.canvas import TEAM_COLOURS, Canvas
from envs.multi_agent.libraries import GYM_AND_OPENCV, import_game
from procgen_kit.api import InputError, Options, register_env

_ATTACKERS = {
    "academy_pass_and_shoot_with_keeper": 2,
    "academy_run_pass_and_shoot_with_keeper": 2,
    "academy_3_vs_1_with_keeper": 3,
    "academy_counterattack_easy": 4,
    "academy_counterattack_hard": 4,
    "academy_corner": 10,
    "5_vs_5": 4,
    "11_vs_11_easy_stochastic": 10,
    "11_vs_11_stochastic": 10,
    "11_vs_11_hard_stochastic": 10,
}
_ACTIONS, _HELD_BUTTONS, _FEATURES = 19, 10, 115
_CHECKPOINTS = np.linspace(0.99, 0.19, 10)
"""Distances from the goal."""


class FootballOptions(Options):
    scenario: Literal[
        "academy_pass_and_shoot_with_keeper",
        "academy_run_pass_and_shoot_with_keeper",
        "academy_3_vs_1_with_keeper",
        "academy_counterattack_easy",
        "academy_counterattack_hard",
        "academy_corner",
        "5_vs_5",
        "11_vs_11_easy_stochastic",
        "11_vs_11_stochastic",
        "11_vs_11_hard_stochastic",
    ] = "academy_3_vs_1_with_keeper"
    """The agents play from the left, and the game's own AI plays all others."""
    players: PositiveInt | None = None
    """The agents. By default one for each outfield player, and 4 in a counterattack."""
    checkpoint_rewards: bool = False
    """Pay 0.1 once for each of 10 zones that the team takes the ball into. A goal pays the rest."""


def _import(module: str) -> Any:
    try:
        return import_game(f"gfootball.env.{module}", "football", GYM_AND_OPENCV)
    except InputError as error:
        raise InputError(
            f"{error}\nThat compiles the game. First see docs/multi-agent-envs.md#football."
        ) from None


@register_env("football", FootballOptions)
class Football(Adapter):
    """Several football players of one team. A goal pays each 1, and one against them -1."""

    metadata = Adapter.metadata | {"render_fps": 10}

    def __init__(self, options: FootballOptions) -> None:
        self.options, count = options, options.players or _ATTACKERS[options.scenario]
        self.config = _import("config").Config(
            {
                "level": options.scenario,
                "players": [f"agent:left_players={count}"],
                "game_engine_random_seed": 0,  # Without one it draws from `random`.
            }
        )
        if count > (most := self.config.ScenarioConfig().controllable_left_players):
            raise InputError(f"env_config.players: {options.scenario} has only {most}.")
        self.game = _import("football_env_core").FootballEnvCore(self.config)
        self.encode = _import("wrappers").Simple115StateWrapper.convert_observation
        names = [f"player_{index}" for index in range(count)]
        super().__init__(
            {name: vector_space(_FEATURES + _HELD_BUTTONS) for name in names},
            {name: spaces.Discrete(_ACTIONS) for name in names},
        )
        self.state_space = vector_space(_FEATURES)

    def start(self) -> dict[str, Any]:
        seed, self.checkpoints = self.new_seed(), 0
        self.config.update(
            {
                "game_engine_random_seed": seed,
                "reverse_team_processing": bool(seed % 2),
                "episode_number": self.new_seed(),  # Its parity says who kicks off.
            }
        )
        self.game.reset()
        return self._observe(self.game.observation())

    def step(self, actions: dict[str, Any]) -> Transition:
        seen, goal, over, _ = self.game.step([int(actions[agent]) for agent in self.agents])
        reward = float(goal)
        if self.options.checkpoint_rewards:
            reward += self._pass_checkpoints(seen, goal) / len(_CHECKPOINTS)
        decided = goal != 0 and self.config.ScenarioConfig().end_episode_on_score
        terminated = bool(over and (decided or seen["steps_left"] > 0))
        rewards = dict.fromkeys(self.agents, reward)
        return self.transition(self._observe(seen), rewards, terminated, over)

    def _pass_checkpoints(self, seen: dict[str, Any], goal: int) -> int:
        before = self.checkpoints
        if goal > 0:
            self.checkpoints = len(_CHECKPOINTS)
        elif seen["ball_owned_team"] == 0:
            distance = math.dist(seen["ball"][:2], (1, 0))
            self.checkpoints = max(before, int(np.sum(distance <= _CHECKPOINTS)))
        return self.checkpoints - before

    def _observe(self, seen: dict[str, Any]) -> dict[str, Any]:
        self.seen, views = (
            seen,
            [seen | {"active": i} for i in seen["left_agent_controlled_player"]],
        )
        self.views = self.encode(views, fixed_positions=True)
        rows = np.hstack((self.views, seen["left_agent_sticky_actions"]), dtype=np.float32)
        return dict(zip(self.possible_agents, rows, strict=True))

    def state(self) -> NDArray[np.float32]:
        """What all agents see alike, with every steered player marked."""
        whole: NDArray[np.float32] = self.views.max(axis=0)
        return whole

    def render(self) -> NDArray[np.uint8]:
        """From above. The game's own picture needs OpenGL, and allows one env in a process."""
        canvas, white = Canvas(-1.1, -0.55, 2.2, 1.1, (25, 70, 35)), (255, 255, 255)
        canvas.box(0, 0, 2.04, 0.088, white)
        canvas.box(0, 0, 2, 0.84, (40, 110, 50))
        canvas.box(0, 0, 0.002, 0.84, white)
        for team, colour in zip(("left_team", "right_team"), TEAM_COLOURS, strict=False):
            for x, y in self.seen[team]:
                canvas.disc(x, -y, 0.018, colour)
        canvas.disc(self.seen["ball"][0], -self.seen["ball"][1], 0.01, white)
        return canvas.pixels()

    def close(self) -> None:
        self.game.close()
