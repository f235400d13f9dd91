"""Go-Bigger (Zhang et al., 2023), a team game like Agar. It needs the `go-bigger` extra."""

import math
import random
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from pydantic import PositiveInt

from envs.multi_agent.base import Adapter, Transition, masked_space
from envs.multi_agent.canvas import TEAM_COLOURS, Canvas
from envs.multi_agent.libraries import import_game
from procgen_kit.api import Options, register_env

_COMMANDS = (
    (0, 0, 0),
    *((math.cos(turn * math.pi / 4), math.sin(turn * math.pi / 4), 0) for turn in range(8)),
    (None, None, 1),
    (None, None, 2),
)
"""Stop, move in one of 8 directions, eject a spore ahead, or split ahead."""
_SLOTS = (4, 4, 4, 8, 2, 2)
"""How many balls a player sees of its own, its team's, its rivals', food, thorns and spores."""
_OWN_FEATURES, _BALL_FEATURES = 7, 5
_POINTS_PER_REWARD = 1000


class GoBiggerOptions(Options):
    match: Literal["t1p1", "t1p2", "t2p1", "t2p2", "t3p2", "t4p3", "t5p3", "t5p4", "t6p4"] = "t2p2"
    """One of the library's maps, named by its teams and the players in each."""
    action_repeat: PositiveInt = 8
    """The frames in a step, of which a second has 20."""
    max_frames: PositiveInt | None = None
    """The game is cut off after this many frames. By default the match's own, 3600 for t2p2."""


class Collisions:
    """What the library's exhaustive search finds, in less time than its quickest one takes."""

    def solve(self, moving: list[Any], balls: list[Any]) -> dict[int, list[Any]]:
        (places, radii), (all_places, all_radii) = self._circles(moving), self._circles(balls)
        ways = places[:, None] - all_places
        covered = ways.real**2 + ways.imag**2 < np.maximum(radii[:, None], all_radii) ** 2
        found: dict[int, list[Any]] = {}
        for one, other in np.argwhere(covered).tolist():
            if moving[one] is not balls[other]:
                found.setdefault(one, []).append(balls[other])
        return found

    def _circles(self, balls: list[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        places = [complex(ball.position.x, ball.position.y) for ball in balls]
        return np.array(places), np.array([ball.radius for ball in balls])


@register_env("go_bigger", GoBiggerOptions)
class GoBigger(Adapter):
    """Teams of balls eat, split and hunt. Each player is paid its team's gain in score."""

    def __init__(self, options: GoBiggerOptions) -> None:
        unused = ("cv2", "numexpr", "gobigger.render")
        self.library = import_game("gobigger.server", "go-bigger", unused)
        self.clone_module = import_game("gobigger.balls.clone_ball", "go-bigger")
        self.config = getattr(import_game("gobigger.configs", "go-bigger"), f"st_{options.match}")
        self.repeat = options.action_repeat
        self.max_frames = options.max_frames or self.config["frame_limit"]
        self.metadata = self.metadata | {"render_fps": max(10, round(20 / self.repeat))}
        names = [
            f"team_{team}_player_{player}"
            for team in range(self.config["team_num"])
            for player in range(self.config["player_num_per_team"])
        ]
        size = _OWN_FEATURES + _BALL_FEATURES * sum(_SLOTS)
        super().__init__(
            {name: masked_space(size, len(_COMMANDS)) for name in names},
            {name: spaces.Discrete(len(_COMMANDS)) for name in names},
        )

    def start(self) -> dict[str, Any]:
        # A ball at rest takes its heading from its module's `random`, which all games would share.
        self.clone_module.random = self.headings = random.Random(self.new_seed())
        self.game = self.library.Server(self.config, self.new_seed())
        self.game.collision_detection = Collisions()
        self.game.reset()
        self.players = dict(zip(self.agents, self.game.player_manager.get_players(), strict=True))
        return self._observe()

    def step(self, actions: dict[str, Any]) -> Transition:
        game, self.clone_module.random = self.game, self.headings
        before = game.player_manager.get_teams_score()
        commands = {it.player_id: _COMMANDS[actions[name]] for name, it in self.players.items()}
        for frame in range(min(self.repeat, self.max_frames - game.last_frame_count)):
            game.step_one_frame(None if frame else commands)
        after = game.player_manager.get_teams_score()
        rewards = {
            name: (after[player.team_id] - before[player.team_id]) / _POINTS_PER_REWARD
            for name, player in self.players.items()
        }
        return self.transition(
            self._observe(), rewards, False, game.last_frame_count >= self.max_frames
        )

    def _things(self) -> list[list[Any]]:
        managers = (self.game.food_manager, self.game.thorns_manager, self.game.spore_manager)
        return [manager.get_balls() for manager in managers]

    def _observe(self) -> dict[str, Any]:
        game = self.game
        clones, things = game.player_manager.get_balls(), self._things()
        rows = [(*ball.position, ball.radius, *ball.vel) for ball in clones]
        rows += [(*ball.position, ball.radius, 0, 0) for ball in things[0]]
        rows += [(*ball.position, ball.radius, *ball.vel) for ball in things[1] + things[2]]
        balls = np.array(rows, np.float32)
        kinds = np.repeat([0, 3, 4, 5], [len(clones), *map(len, things)])
        observations = {}
        for name, player in self.players.items():
            kinds[: len(clones)] = [
                (ball.player_id != player.player_id) + (ball.team_id != player.team_id)
                for ball in clones
            ]
            left, low, right, high = game.player_states_util.get_rectangle_by_player(player)
            x, y, sight = (left + right) / 2, (low + high) / 2, (right - left) / 2
            score, can_split, can_eject = player.get_info()
            own = (
                *(2 * x / game.map_width - 1, 2 * y / game.map_height - 1, sight / game.map_width),
                *(math.log10(score) - 4, player.get_clone_num() / 16, can_split, can_eject),
            )
            seen = _nearest(balls, kinds, x, y, sight)
            observations[name] = {
                "observation": np.concatenate((own, seen), axis=None, dtype=np.float32),
                "action_mask": np.array([1] * 9 + [can_eject, can_split], np.int8),
            }
        return observations

    def render(self) -> NDArray[np.uint8]:
        canvas = Canvas(0, 0, self.game.map_width, self.game.map_height)
        colours = ((150, 150, 150), (70, 170, 70), (230, 230, 200))
        for balls, colour in zip(self._things(), colours, strict=True):
            for ball in balls:
                canvas.disc(ball.position.x, ball.position.y, ball.radius, colour)
        for ball in sorted(self.game.player_manager.get_balls()):
            canvas.disc(ball.position.x, ball.position.y, ball.radius, TEAM_COLOURS[ball.team_id])
        return canvas.pixels()


def _nearest(
    balls: NDArray[np.float32], kinds: NDArray[np.int64], x: float, y: float, sight: float
) -> NDArray[np.float32]:
    """Offset, radius and velocity of the nearest balls of each kind in view. Free slots are 0."""
    features = (balls - np.array((x, y, 0, 0, 0))) / (sight, sight, 3, 10, 10)
    across, up = features[:, 0], features[:, 1]
    (visible,) = np.nonzero(np.maximum(abs(across), abs(up)) <= 1 + balls[:, 2] / sight)
    by_distance = visible[np.argsort(np.hypot(across[visible], up[visible]), kind="stable")]
    slots, first = np.zeros((sum(_SLOTS), _BALL_FEATURES), np.float32), 0
    for kind, count in enumerate(_SLOTS):
        chosen = by_distance[kinds[by_distance] == kind][:count]
        slots[first : first + len(chosen)] = features[chosen]
        first += count
    return slots
