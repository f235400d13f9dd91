"""The multi-agent particle worlds (Lowe et al., 2017). They need the `particle-world` extra."""

import functools
import inspect
import itertools
import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from envs.multi_agent.base import Adapter, Transition
from envs.multi_agent.libraries import import_game
from procgen_kit.api import InputError, Options, register_env

_OUT_OF_TOUCH = 0.04
"""Across a wider gap the library's soft contact force is below 1e-18."""


class ParticleOptions(Options):
    scenario: Literal[
        "simple",
        "simple_adversary",
        "simple_crypto",
        "simple_formation",
        "simple_line",
        "simple_push",
        "simple_reference",
        "simple_speaker_listener",
        "simple_spread",
        "simple_tag",
        "simple_world_comm",
        "collect_treasure",
    ] = "simple_spread"
    """One of mpe2's. It keeps its own default for each option below that is left empty."""
    continuous_actions: bool = False
    """Forces and messages as numbers from 0 to 1."""
    max_cycles: PositiveInt = 25
    """An episode is cut off after this many steps."""
    N: PositiveInt | None = None
    """The agents in spread, formation and line, and the good agents in adversary."""
    local_ratio: float | None = Field(None, ge=0, le=1)
    """The weight of an agent's own reward against the team's, in spread and reference."""
    num_good: PositiveInt | None = None
    """The prey in tag and world_comm."""
    num_adversaries: PositiveInt | None = None
    """The predators in tag and world_comm."""
    num_obstacles: NonNegativeInt | None = None
    """In tag and world_comm."""
    num_food: PositiveInt | None = None
    """In world_comm."""
    num_forests: PositiveInt | None = None
    """In world_comm."""
    num_collectors: PositiveInt | None = None
    """In collect_treasure."""
    num_deposits: PositiveInt | None = None
    """In collect_treasure."""
    num_treasures: PositiveInt | None = None
    """In collect_treasure."""
    terminate_on_success: bool | None = None
    """End a solved episode, in spread, formation, line and tag."""
    num_agent_neighbors: PositiveInt | None = None
    """An agent sees only this many of the others, the nearest."""
    num_landmark_neighbors: PositiveInt | None = None
    """An agent sees only this many landmarks, the nearest."""
    radius: PositiveFloat | None = None
    """An agent sees no further than this."""


def make_particles(scenario: str, **settings: Any) -> Any:
    """mpe2's bare env. Never close it: that shuts pygame down for all others in the process."""
    make = import_game(f"mpe2.{scenario}.{scenario}", "particle-world").raw_env
    takes = [
        key for key in ParticleOptions.model_fields if key in inspect.signature(make).parameters
    ]
    for key in settings:
        if key not in takes:
            raise InputError(
                f"env_config.{key}: {scenario} has no such option. It takes {', '.join(takes)}."
            )
    try:
        env = make(render_mode="rgb_array", **settings)
    except (ValueError, AssertionError) as error:
        raise InputError(f"env_config: {scenario} refuses these options: {error}") from None
    env.world.apply_environment_force = functools.partial(_add_contact_forces, env.world)
    return env


def _add_contact_forces(world: Any, forces: list[Any]) -> list[Any]:
    """The library's forces, without its slow sums for the many pairs that are far apart."""
    solid = [(i, it, it.state.p_pos.tolist()) for i, it in enumerate(world.entities) if it.collide]
    for (i, one, here), (j, other, there) in itertools.combinations(solid, 2):
        if math.dist(here, there) < one.size + other.size + _OUT_OF_TOUCH:
            for index, force in zip((i, j), world.get_collision_force(one, other), strict=True):
                if force is not None:
                    forces[index] = force if forces[index] is None else force + forces[index]
    return forces


@register_env("particle_world", ParticleOptions)
class ParticleWorld(Adapter):
    """Particles that move and signal on a plane, in mpe2's scenarios such as simple_spread."""

    metadata = Adapter.metadata | {"render_fps": 10}

    def __init__(self, options: ParticleOptions) -> None:
        self.env = make_particles(**options.model_dump(exclude_none=True))
        super().__init__(self.env.observation_spaces, self.env.action_spaces)

    def start(self) -> dict[str, Any]:
        self.env.reset(seed=self.new_seed())
        return self._observe()

    def step(self, actions: dict[str, Any]) -> Transition:
        env = self.env
        # The library's own parallel env gives each agent a turn, beneath several wrappers.
        env.current_actions = [
            np.clip(actions[agent], 0, 1) if env.continuous_actions else int(actions[agent])
            for agent in self.agents
        ]
        env._execute_world_step()
        self.steps += 1
        solved = bool(env.scenario.is_terminal(env.world))
        return self.transition(
            self._observe(), dict(env.rewards), solved, self.steps >= env.max_cycles
        )

    def _observe(self) -> dict[str, Any]:
        return {agent: self.env.observe(agent) for agent in self.agents}

    def render(self) -> NDArray[np.uint8]:
        return np.ascontiguousarray(self.env.render())
