"""Two tasks with hybrid actions. Places in the plane are complex numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from pydantic import PositiveInt

from envs.tasks.arrays import ArrayTask
from procgen_kit.api import Options, Rows, Tree, register_vector_env


class PlaneOptions(Options):
    max_episode_steps: PositiveInt = 60
    """An episode is cut off after so many."""


def _hybrid(*ranges: Sequence[tuple[float, float]]) -> spaces.Tuple:
    bounds = (np.array(each, np.float32).reshape(-1, 2).T for each in ranges)
    boxes = spaces.Tuple(spaces.Box(low, high) for low, high in bounds)
    return spaces.Tuple([spaces.Discrete(len(ranges)), boxes])


def _around(generator: np.random.Generator, least: float, most: float) -> complex:
    return complex(generator.uniform(least, most) * np.exp(2j * np.pi * generator.random()))


def _polar(offsets: Any) -> list[Any]:
    angles = np.angle(offsets)
    return [np.abs(offsets), angles / np.pi, np.cos(angles)]


def _picture(*discs: tuple[complex, float, tuple[int, int, int]]) -> NDArray[np.uint8]:
    axis = np.linspace(-1.5, 1.5, 128)
    picture = np.full((128, 128, 3), 240, np.uint8)
    for centre, radius, colour in discs:
        picture[np.abs(axis - 1j * axis[:, None] - centre) < radius] = colour
    return picture


@register_vector_env("stop_on_target", PlaneOptions)
class StopOnTarget(ArrayTask):
    """Accelerate, turn or brake. Getting closer pays, and coming to rest on the target pays 1."""

    frames_per_second = 10
    radius, top_speed = 0.15, 0.1

    def __init__(self, options: PlaneOptions, seeds: Sequence[int]) -> None:
        observed = spaces.Box(-np.inf, np.inf, (5,), np.float32)
        actions = _hybrid([(0, 1)], [(-np.pi / 2, np.pi / 2)], [])
        super().__init__(seeds, observed, actions, options.max_episode_steps)
        self.place, self.heading = np.zeros((2, len(seeds)), complex)
        self.speed = np.zeros(len(seeds))

    def start(self, row: int, generator: np.random.Generator) -> None:
        self.place[row], self.heading[row] = _around(generator, 0.5, 1), _around(generator, 1, 1)
        self.speed[row] = 0

    def advance(self, actions: Tree, rows: Rows) -> tuple[Any, Any]:
        choice, (thrust, angle, _) = actions
        change = 0.05 * thrust[:, 0] * (choice == 0) - 0.05 * (choice == 2)
        speed = self.speed[rows] = (self.speed[rows] + change).clip(0, self.top_speed)
        self.heading[rows] *= np.exp(1j * angle[:, 0] * (choice == 1))
        before = np.abs(self.place[rows])
        self.place[rows] += speed * self.heading[rows]
        distance = np.abs(self.place[rows])
        has_stopped = (distance < self.radius) & (speed == 0)
        return before - distance + has_stopped, has_stopped | (distance > 1.5)

    def observe(self, rows: Rows) -> Tree:
        parts = _polar(-self.place[rows] / self.heading[rows])
        parts += [self.speed[rows] / self.top_speed, parts[0] < self.radius]
        return np.column_stack(parts).astype(np.float32)

    def render(self, row: int) -> NDArray[np.uint8]:
        place, nose = self.place[row], self.place[row] + 0.07 * self.heading[row]
        return _picture(
            (0, self.radius, (0, 200, 90)), (place, 0.06, (40, 90, 230)), (nose, 0.03, (0, 0, 0))
        )


@register_vector_env("dash_turn_kick", PlaneOptions)
class DashTurnKick(ArrayTask):
    """A stand-in for half-field offence: reach the ball and kick it into a round goal, for 1.

    Getting closer to the ball pays too, and so does moving the ball towards the goal.
    """

    frames_per_second = 10
    reach, radius = 0.15, 0.2

    def __init__(self, options: PlaneOptions, seeds: Sequence[int]) -> None:
        observed, turn = spaces.Box(-np.inf, np.inf, (7,), np.float32), (-np.pi, np.pi)
        actions = _hybrid([(0, 1)], [turn], [(0, 1), turn])
        super().__init__(seeds, observed, actions, options.max_episode_steps)
        self.player, self.heading, self.ball = np.zeros((3, len(seeds)), complex)

    def start(self, row: int, generator: np.random.Generator) -> None:
        self.ball[row], self.heading[row] = _around(generator, 0.5, 0.8), _around(generator, 1, 1)
        self.player[row] = self.ball[row] + _around(generator, 0.3, 0.6)

    def advance(self, actions: Tree, rows: Rows) -> tuple[Any, Any]:
        choice, (dash, turn, kick) = actions
        to_ball, to_goal = np.abs(self.ball[rows] - self.player[rows]), np.abs(self.ball[rows])
        self.heading[rows] *= np.exp(1j * turn[:, 0] * (choice == 1))
        self.player[rows] += 0.15 * dash[:, 0] * (choice == 0) * self.heading[rows]
        approach = to_ball - np.abs(self.ball[rows] - self.player[rows])
        power = 0.5 * kick[:, 0] * ((choice == 2) & (to_ball < self.reach))
        self.ball[rows] += power * self.heading[rows] * np.exp(1j * kick[:, 1])
        left = np.abs(self.ball[rows])
        scores, is_out = left < self.radius, np.maximum(left, np.abs(self.player[rows])) > 1.5
        return 0.5 * approach + 2 * (to_goal - left) + scores, scores | is_out

    def observe(self, rows: Rows) -> Tree:
        ball, heading = self.ball[rows], self.heading[rows]
        parts = _polar((ball - self.player[rows]) / heading) + _polar(-ball / heading)
        return np.column_stack([*parts, parts[0] < self.reach]).astype(np.float32)

    def render(self, row: int) -> NDArray[np.uint8]:
        player, ball = (self.player[row], 0.06, (40, 90, 230)), (self.ball[row], 0.04, (0, 0, 0))
        return _picture((0, self.radius, (0, 200, 90)), player, ball)
