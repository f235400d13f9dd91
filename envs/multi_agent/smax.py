"""SMAX (Rutherford et al., 2024), a simplified imitation of StarCraft II's unit micromanagement.

It is not SMAC, and its scores are not comparable with SMAC's. It needs the `smax` extra.
"""

import functools
import os
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from pydantic import PositiveInt

from envs.multi_agent.base import Adapter, Transition, masked_space, vector_space
from envs.multi_agent.canvas import TEAM_COLOURS, Canvas
from envs.multi_agent.libraries import import_game
from procgen_kit.api import InputError, Options, register_env

_STOP = 4
"""The action of a dead unit. Below it are four moves, and above it a shot at each enemy."""


class SmaxOptions(Options):
    map: Literal[
        "3m",
        "8m",
        "25m",
        "2s3z",
        "3s5z",
        "5m_vs_6m",
        "10m_vs_11m",
        "27m_vs_30m",
        "3s5z_vs_3s6z",
        "3s_vs_5z",
        "6h_vs_8z",
        "smacv2_5_units",
        "smacv2_10_units",
        "smacv2_20_units",
    ] = "3m"
    """The two armies."""
    see_enemy_actions: bool = True
    """A unit sees the last action of each enemy in sight."""
    walls_cause_death: bool = True
    """A unit that touches the edge of the map dies."""
    max_steps: PositiveInt = 100
    """A battle is cut off after this many steps."""


class _Rules:
    """The library's functions, compiled as one for a reset and one for a step.

    Both return the battle as JAX keeps it, and all that the agents get as a single array, since
    each array that crosses over costs about as much as a small battle's step.
    """

    def __init__(self, map_name: str, see_enemy_actions: bool, walls_cause_death: bool) -> None:
        self.process, self.jax = os.getpid(), import_game("jax", "smax")
        self.jax.config.update("jax_platforms", "cpu")  # It would take most of the learner's GPU.
        self.jax.config.update("jax_cpu_enable_async_dispatch", False)
        # Its Brax envs would take over sys.stdout.
        library = import_game("jaxmarl.environments.smax", "smax", ["jaxmarl.environments.mabrax"])
        self.env = library.HeuristicEnemySMAX(
            scenario=library.map_name_to_scenario(map_name),
            see_enemy_actions=see_enemy_actions,
            walls_cause_death=walls_cause_death,
        )
        self.reset, self.step = self.jax.jit(self._reset), self.jax.jit(self._step)

    def _reset(self, seed: Any) -> Any:
        seen, battle = self.env.reset(self.jax.random.key(seed))
        return battle, self._pack(seen, battle, 0.0)

    def _step(self, battle: Any, seed_and_actions: Any) -> Any:
        actions = {agent: seed_and_actions[i] for i, agent in enumerate(self.env.agents, 1)}
        key = self.jax.random.key(seed_and_actions[0])
        seen, after, rewards, _, _ = self.env.step_env(key, battle, actions)
        # Were any type to differ from that after a reset, the step would be compiled twice.
        after = self.jax.tree.map(lambda new, old: new.astype(old.dtype), after, battle)
        return after, self._pack(seen, after, rewards["ally_0"])

    def _pack(self, seen: Any, battle: Any, reward: Any) -> Any:
        env, masks = self.env, self.env.get_avail_actions(battle)
        units = seen["world_state"][: -2 * len(env.all_agents)].reshape(len(env.all_agents), -1)
        parts = (
            reward,
            battle.state.unit_alive,
            units.at[:, 1:3].divide(env.map_width),
            *(part[agent] for agent in env.agents for part in (seen, masks)),
        )
        return self.jax.numpy.concatenate([self.jax.numpy.ravel(part) for part in parts])


_shared_rules = functools.cache(_Rules)


@register_env("smax", SmaxOptions)
class Smax(Adapter):
    """StarCraft-like battles against a script. Scores are not comparable with SMAC's."""

    metadata = Adapter.metadata | {"render_fps": 4}

    def __init__(self, options: SmaxOptions) -> None:
        self.rules = _shared_rules(
            options.map, options.see_enemy_actions, options.walls_cause_death
        )
        if self.rules.process != os.getpid():
            raise InputError("config.env_subprocesses: smax would hang, as JAX does after a fork.")
        env, self.max_steps = self.rules.env, options.max_steps
        self.units, self.size = len(env.all_agents), env.obs_size
        self.state_size = self.units * len(env.own_features)
        super().__init__(
            {agent: masked_space(self.size, env.num_ally_actions) for agent in env.agents},
            {agent: spaces.Discrete(env.num_ally_actions) for agent in env.agents},
        )
        self.state_space = vector_space(self.state_size)

    def start(self) -> dict[str, Any]:
        return self._unpack(*self.rules.reset(np.int32(self.new_seed())))

    def step(self, actions: dict[str, Any]) -> Transition:
        acting, allies = self.agents, self.possible_agents
        orders = [actions[agent] if agent in acting else _STOP for agent in allies]
        seen = self._unpack(
            *self.rules.step(self.battle, np.array([self.new_seed(), *orders], np.int32))
        )
        self.steps += 1
        won, out_of_time = not any(self.alive[len(allies) :]), self.steps >= self.max_steps
        terminated = {it: won or not self.alive[i] for i, it in enumerate(allies) if it in acting}
        truncated = {agent: out_of_time and not ended for agent, ended in terminated.items()}
        self.agents = [] if out_of_time else [agent for agent in acting if not terminated[agent]]
        # The dead are paid too, or the agents' mean would shrink below the team's reward.
        rewards = dict.fromkeys(allies, self.reward)
        return seen, rewards, terminated, truncated, {agent: {} for agent in acting}

    def _unpack(self, battle: Any, packed: Any) -> dict[str, Any]:
        values, start = np.array(packed, np.float32), 1 + self.units
        self.battle, self.reward, self.alive = battle, float(values[0]), values[1:start].tolist()
        self.whole = values[start : start + self.state_size]
        rows = values[start + self.state_size :].reshape(len(self.possible_agents), -1)
        return {
            agent: {
                "observation": row[: self.size],
                "action_mask": row[self.size :].astype(np.int8),
            }
            for agent, row in zip(self.possible_agents, rows, strict=True)
            if agent in self.agents
        }

    def state(self) -> NDArray[np.float32]:
        """Each unit's health, position, cooldown and type, or zeros once it is dead."""
        return self.whole

    def render(self) -> NDArray[np.uint8]:
        env = self.rules.env
        canvas = Canvas(0, 0, env.map_width, env.map_height)
        radii = np.asarray(env.unit_type_radiuses)[np.asarray(self.battle.state.unit_types)]
        for index, (health, x, y, *_) in enumerate(self.whole.reshape(self.units, -1)):
            if self.alive[index]:
                x, y = x * env.map_width, y * env.map_width
                canvas.disc(x, y, radii[index], TEAM_COLOURS[index >= env.num_allies])
                canvas.box(x, y + radii[index] + 0.2, health, 0.1, (90, 220, 90))
        return canvas.pixels()
