"""Slime volleyball (Ha, 2020). It needs the `slime-volleyball` extra."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt

from envs.multi_agent.base import Adapter, Transition, vector_space
from envs.multi_agent.canvas import Canvas
from envs.multi_agent.libraries import GYM_AND_OPENCV, import_game
from procgen_kit.api import Options, register_env

_PLAYERS = ("left", "right")
_BUTTONS = ((0, 0, 0), (1, 0, 0), (1, 0, 1), (0, 0, 1), (0, 1, 1), (0, 1, 0))
"""Forward, backward and jump, for each action. Forward is towards the net."""


class SlimeOptions(Options):
    lives: PositiveInt = 5
    """The game ends when a player has lost this many rallies."""
    max_frames: PositiveInt = 3000
    """The game is cut off after this many frames, of which a second has 30."""
    action_repeat: PositiveInt = 1
    """The frames in a step. A step ends early with its rally."""
    serve_delay: NonNegativeInt = 30
    """The frames for which the ball hangs still before each rally."""


@register_env("slime_volleyball", SlimeOptions)
class SlimeVolleyball(Adapter):
    """Two slimes play volleyball. A rally pays its winner 1 and its loser -1."""

    def __init__(self, options: SlimeOptions) -> None:
        self.library = import_game("slimevolleygym.slimevolley", "slime-volleyball", GYM_AND_OPENCV)
        self.options = options
        self.metadata = self.metadata | {"render_fps": max(1, round(30 / options.action_repeat))}
        super().__init__(
            {player: vector_space(12) for player in _PLAYERS},
            {player: spaces.Discrete(len(_BUTTONS)) for player in _PLAYERS},
        )

    def start(self) -> dict[str, Any]:
        self.game, self.frames = self.library.Game(self.rng), 0
        self.game.agent_left.life = self.game.agent_right.life = self.options.lives
        self.game.delayScreen.reset(self.options.serve_delay)
        return self._observe()

    def step(self, actions: dict[str, Any]) -> Transition:
        game, options = self.game, self.options
        game.agent_left.setAction(_BUTTONS[actions["left"]])
        game.agent_right.setAction(_BUTTONS[actions["right"]])
        point = 0
        for _ in range(min(options.action_repeat, options.max_frames - self.frames)):
            self.frames += 1
            if point := game.step():
                game.delayScreen.reset(options.serve_delay)
                break
        return self.transition(
            self._observe(),
            {"left": float(-point), "right": float(point)},
            terminated=not (game.agent_left.life and game.agent_right.life),
            out_of_time=self.frames >= options.max_frames,
        )

    def _observe(self) -> dict[str, Any]:
        """The player, the ball and the opponent, mirrored so that each plays from the right.

        The library's own observation is the same, but a frame late after each point.
        """
        one, other, ball = self.game.agent_left, self.game.agent_right, self.game.ball
        left, right = (-one.x, one.y, -one.vx, one.vy), (other.x, other.y, other.vx, other.vy)
        mirrored, plain = (-ball.x, ball.y, -ball.vx, ball.vy), (ball.x, ball.y, ball.vx, ball.vy)
        both = np.array((left + mirrored + right, right + plain + left), np.float32)
        both /= 10
        return {"left": both[0], "right": both[1]}

    def render(self) -> NDArray[np.uint8]:
        game, canvas = self.game, Canvas(-24, 0, 48, 24)
        for wall in (game.fence, game.ground):
            canvas.box(wall.x, wall.y, wall.w, wall.h, wall.c)
        for slime in (game.agent_left, game.agent_right):
            canvas.dome(slime.x, slime.y, slime.r, slime.c)
            for life in range(min(slime.life, 15)):
                canvas.disc(slime.dir * (22.5 - 1.5 * life), 22.5, 0.5, slime.c)
        for disc in (game.fenceStub, game.ball):
            canvas.disc(disc.x, disc.y, disc.r, disc.c)
        return canvas.pixels()
