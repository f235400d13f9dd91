"""Overcooked (Carroll et al., 2019), as CoGrid has it. It needs the `overcooked` extra."""

import functools
import inspect
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from pydantic import PositiveInt

from envs.multi_agent.base import Adapter, Transition, vector_space
from envs.multi_agent.libraries import import_game
from procgen_kit.api import Options, register_env

_COOKS = ("cook_0", "cook_1")
_ACTIONS = ("move_up", "move_down", "move_left", "move_right", "pick_up_or_drop", "no-op")
_ITEMS = ("onion", "plate", "onion_soup")
_COOKING_STEPS = 30


class OvercookedOptions(Options):
    layout: Literal[
        "cramped_room",
        "asymmetric_advantages",
        "coordination_ring",
        "forced_coordination",
        "counter_circuit",
    ] = "cramped_room"
    """The kitchen."""
    shaped_rewards: bool = True
    """Beside 20 for a delivery, pay 3 for an onion in a pot and 5 for a soup in a dish."""
    max_steps: PositiveInt = 400
    """An episode is cut off after this many steps."""


def _skip_idle_cooks(env: Any) -> None:
    """CoGrid is written for JAX, and so works out every interaction and reward at every step."""
    module, pay = import_game("cogrid.core.pipeline.interactions", "overcooked"), env._reward_config
    interact, compute = inspect.unwrap(module._run_interactions), pay["compute_fn"]

    @functools.wraps(interact)
    def interact_if_asked(
        state: Any,
        cook: int,
        row: int,
        column: int,
        asks: bool,
        scope: Any,
        *more: Any,
        **keys: Any,
    ) -> Any:
        if not asks and scope.get("skips_idle_cooks"):  # Other CoGrid envs share the function.
            return state
        return interact(state, cook, row, column, asks, scope, *more, **keys)

    def compute_if_loads_changed(before: Any, after: Any, *more: Any) -> Any:
        if (before.agent_inv == after.agent_inv).all():
            return np.zeros(len(_COOKS), np.float32)
        return compute(before, after, *more)

    module._run_interactions, pay["compute_fn"] = interact_if_asked, compute_if_loads_changed
    env._scope_config["skips_idle_cooks"] = True


@register_env("overcooked", OvercookedOptions)
class Overcooked(Adapter):
    """Two cooks make and deliver onion soup in a small kitchen, and share all rewards."""

    metadata = Adapter.metadata | {"render_fps": 10}

    def __init__(self, options: OvercookedOptions) -> None:
        library = import_game("cogrid.envs", "overcooked")
        rewards = [library.DeliveryReward(coefficient=20, common_reward=True)]
        if options.shaped_rewards:
            rewards.append(library.OnionInPotReward(coefficient=3, common_reward=True))
            rewards.append(library.SoupInDishReward(coefficient=5, common_reward=True))
        config = library.cramped_room_config | {
            "grid": {"layout": f"overcooked_{options.layout}_v0"},
            "features": ["agent_dir"],  # Unused. Its usual 892 take longer than the game itself.
            "rewards": rewards,
            "max_steps": options.max_steps,
        }
        # Given a render mode, it would draw at every step.
        self.env = library.CoGridEnv(config, agent_class=library.OvercookedAgent)
        _skip_idle_cooks(self.env)
        self.env.reset(seed=0)
        codes, kitchen = self.env._type_ids, self.env._env_state.object_type_map.ravel()
        self.items = np.array([codes[item] for item in _ITEMS])
        self.floor, self.counters = np.flatnonzero(kitchen == 0), kitchen == codes["counter"]
        self.moves = [self.env.action_set.index(action) for action in _ACTIONS]
        size = len(self._observe()["cook_0"])
        super().__init__(
            {cook: vector_space(size) for cook in _COOKS},
            {cook: spaces.Discrete(len(_ACTIONS)) for cook in _COOKS},
        )
        self.state_space = vector_space(size)

    def start(self) -> dict[str, Any]:
        self.env.reset(seed=self.new_seed())
        return self._observe()

    def step(self, actions: dict[str, Any]) -> Transition:
        moves = {index: self.moves[actions[cook]] for index, cook in enumerate(_COOKS)}
        _, rewards, terminated, truncated, _ = self.env.step(moves)
        return self.transition(
            self._observe(), dict.fromkeys(_COOKS, rewards[0]), terminated[0], truncated[0]
        )

    def _observe(self) -> dict[str, Any]:
        """One-hot: a cook's tile, heading and load, the other's, what lies where, and the pots."""
        now = self.env._env_state
        tiles = now.agent_pos @ (now.width, 1)
        cooks = np.hstack(
            (
                tiles[:, None] == self.floor,
                now.agent_dir[:, None] == np.arange(4),
                now.agent_inv == self.items,
            )
        )
        lying = (now.object_type_map.flat[self.floor], now.object_state_map.ravel()[self.counters])
        onions = (now.extra_state["overcooked.pot_contents"] >= 0).sum(axis=1)
        wait = now.extra_state["overcooked.pot_timer"]
        kitchen = (
            np.concatenate(lying)[:, None] == self.items,
            *(onions[:, None] == np.arange(4), wait / _COOKING_STEPS, wait == 0),
        )
        self.seen = {
            cook: np.concatenate((cooks[::order], *kitchen), axis=None, dtype=np.float32)
            for cook, order in zip(_COOKS, (1, -1), strict=True)
        }
        return dict(self.seen)

    def state(self) -> NDArray[np.float32]:
        """Each cook sees everything, so the first one's view will do."""
        return self.seen["cook_0"]

    def render(self) -> NDArray[np.uint8]:
        self.env._sync_objects_from_state()
        return np.array(self.env.get_frame(), np.uint8)
