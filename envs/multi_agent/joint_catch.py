"""Predators that are paid only for catching together. It needs the `particle-world` extra."""

import math
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from envs.multi_agent.base import Adapter, Transition, vector_space
from envs.multi_agent.canvas import TEAM_COLOURS, Canvas
from envs.multi_agent.particle_world import make_particles
from procgen_kit.api import Options, register_env

_PUSHES = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)], float)


class JointCatchOptions(Options):
    predators: int = Field(3, ge=2)
    """The agents."""
    catchers: int = Field(2, ge=2)
    """A catch needs this many predators within `reach` of the prey at once."""
    reach: float = Field(0.25, gt=0.125)
    """From centre to centre. Bodies touch at 0.125, and the field is 2 wide."""
    lone_penalty: NonNegativeFloat = 0
    """What the team loses for each step in which some are within reach, but too few."""
    prey_speed: NonNegativeFloat = 1.3
    """The prey's top speed. A predator's is 1."""
    obstacles: NonNegativeInt = 2
    """Round, and placed anew for each episode."""
    continuous_actions: bool = False
    """A push along x and y, each from -1 to 1, instead of none, left, right, down or up."""
    max_steps: PositiveInt = 50
    """An episode is cut off after this many steps."""

    @model_validator(mode="after")
    def _can_be_caught(self) -> Self:
        if self.catchers > self.predators:
            raise ValueError(f"catchers should be at most predators, which is {self.predators}")
        return self


@register_env("joint_catch", JointCatchOptions)
class JointCatch(Adapter):
    """Predators chase a scripted prey. Only a joint catch pays, 1, and ends the episode."""

    metadata = Adapter.metadata | {"render_fps": 10}

    def __init__(self, options: JointCatchOptions) -> None:
        self.options, count = options, options.predators
        self.env = make_particles(
            "simple_tag", num_good=1, num_adversaries=count, num_obstacles=options.obstacles
        )
        self.world = self.env.world
        *self.predators, self.prey = self.world.agents
        self.prey.max_speed = options.prey_speed
        bodies = range(len(self.world.entities))
        self.others = np.array([[j for j in bodies if j != i] for i in range(count)])
        names = [f"predator_{i}" for i in range(count)]
        super().__init__(
            {name: vector_space(2 * len(bodies) + 4) for name in names},
            {
                name: spaces.Box(-1, 1, (2,)) if options.continuous_actions else spaces.Discrete(5)
                for name in names
            },
        )
        self.state_space = vector_space(2 * len(bodies) + 2 * (count + 1))

    def start(self) -> dict[str, Any]:
        self.env.scenario.reset_world(self.world, self.rng)
        return self._observe()

    def step(self, actions: dict[str, Any]) -> Transition:
        options = self.options
        for name, predator in zip(self.agents, self.predators, strict=True):
            action = actions[name]
            push = np.clip(action, -1, 1) if options.continuous_actions else _PUSHES[action]
            predator.action.u = push * predator.accel
        self.prey.action.u = self._escape() * self.prey.accel
        self.world.step()
        self._keep_inside()
        self.steps += 1
        observations = self._observe()
        *hunters, prey = self.positions[: options.predators + 1].tolist()
        near = sum(math.dist(hunter, prey) < options.reach for hunter in hunters)
        caught = near >= options.catchers
        reward = 1.0 if caught else 0.0 - options.lone_penalty * (near > 0)
        rewards = dict.fromkeys(self.agents, reward)
        return self.transition(observations, rewards, caught, self.steps >= options.max_steps)

    def _escape(self) -> NDArray[np.float64]:
        """Away from each predator and wall, by the inverse square of its distance."""
        x, y = self.prey.state.p_pos.tolist()
        push_x, push_y = (0.25 / (1.05 + at) ** 2 - 0.25 / (1.05 - at) ** 2 for at in (x, y))
        for predator in self.predators:
            from_x, from_y = predator.state.p_pos.tolist()
            cube = math.hypot(x - from_x, y - from_y) ** 3 + 1e-9
            push_x, push_y = push_x + (x - from_x) / cube, push_y + (y - from_y) / cube
        length = math.hypot(push_x, push_y) + 1e-9
        return np.array((push_x / length, push_y / length))

    def _keep_inside(self) -> None:
        for index, body in enumerate(self.world.agents):
            for axis, at in enumerate(body.state.p_pos.tolist()):
                if abs(at) > 1:
                    # Two bodies on the very same spot in a corner would make the physics NaN.
                    body.state.p_pos[axis] = math.copysign(1 - 1e-6 * index, at)
                    body.state.p_vel[axis] = 0

    def _observe(self) -> dict[str, Any]:
        """Own velocity and position, the way to each other body, and the prey's velocity."""
        self.positions = np.array([body.state.p_pos for body in self.world.entities], np.float32)
        self.velocities = np.array([body.state.p_vel for body in self.world.agents], np.float32)
        count = len(self.predators)
        own = self.positions[:count]
        ways = (self.positions[self.others] - own[:, None]).reshape(count, -1)
        parts = (self.velocities[:count], own, ways, self.velocities[count:].repeat(count, 0))
        return dict(zip(self.possible_agents, np.concatenate(parts, axis=1), strict=True))

    def state(self) -> NDArray[np.float32]:
        return np.concatenate((self.positions, self.velocities), axis=None)

    def render(self) -> NDArray[np.uint8]:
        canvas = Canvas(-1.1, -1.1, 2.2, 2.2)
        x, y = self.prey.state.p_pos
        canvas.disc(x, y, self.options.reach, (55, 35, 35))
        for body in reversed(self.world.entities):
            x, y = body.state.p_pos
            colour = TEAM_COLOURS[body is self.prey] if body.movable else (110, 110, 110)
            canvas.disc(x, y, body.size, colour)
        return canvas.pixels()
