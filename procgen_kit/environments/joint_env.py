"""A PettingZoo parallel env as one Gymnasium env, whose arrays have an agent axis."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from procgen_kit.environments.masks import MASK_KEY, action_sizes, at_path, flags_of_one, mask_path
from procgen_kit.environments.spaces import AgentSpace, is_image, space_tree, zeros
from procgen_kit.environments.verdicts import judge_observation, judge_outcome
from procgen_kit.errors import InputError, located, notify
from procgen_kit.trees import Tree, leaves

_MOST_COMBINATIONS = 4096


class JointEnv(gymnasium.Env[Any, Any]):
    """Observes an `AgentSpace`, and pays `[agent]`. An episode lasts while any agent is left.

    A masked action is replaced by a random legal one, so uniform actions are uniform legal play.
    """

    observation_space: AgentSpace

    def __init__(self, env: Any) -> None:
        self._env, self._names = env, list(env.possible_agents)
        if not self._names:
            raise InputError("a PettingZoo env needs at least one of possible_agents.")
        self.is_judged = False
        """Whether to check what each agent gets, which copying it into an array would hide."""
        self.metadata = {"render_fps": getattr(env, "metadata", {}).get("render_fps")}
        self.render_mode = "rgb_array"
        self._whole = [env.observation_space(name) for name in self._names]
        self._sights = [_without_mask(space, space) for space in self._whole]
        self._mask_paths = list(map(mask_path, self._whole))
        self._moves = [env.action_space(name) for name in self._names]
        self.action_space, self._usable = _joint_actions(self._moves)
        sight = _common_space(self._sights)
        self._flattens = not all(getattr(s, "shape", None) == sight.shape for s in self._sights)
        self._flattens |= not all(isinstance(s, spaces.Box) for s in self._sights)
        self._scales = list(map(_scale, self._sights)) if self._flattens else []
        self._state_space = getattr(env, "state_space", None)
        if self._state_space is None:
            *size, depth = sight.shape
            state = _box(sight, (*size, depth * len(self._names)))
        else:
            state = _common_space([self._state_space])
        is_discrete = isinstance(self.action_space, spaces.MultiDiscrete)
        self.observation_space = AgentSpace(
            list(map(str, self._names)), sight, state, self._usable.shape[1], is_discrete
        )
        self._blank = zeros(self.observation_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._joint = {key: each.copy() for key, each in self._blank.items()}
        outcome = self._env.reset(seed=seed)
        if not isinstance(outcome, tuple) or len(outcome) != 2:
            raise InputError("a PettingZoo env's reset should return (observations, infos).")
        observations = self._observe(*outcome)
        if not observations["present"].any():
            raise InputError("the env's `agents` is empty after its reset.")
        return observations, {}

    def step(self, action: Any) -> Any:
        acting = np.flatnonzero(self._joint["present"]).tolist()
        for at in self._without_options.intersection(acting):
            self._require_options(at)
        outcome = self._env.step({self._names[at]: self._own(at, action[at]) for at in acting})
        if not isinstance(outcome, tuple) or len(outcome) != 5:
            raise InputError(
                "a PettingZoo env's step should return observations, rewards, terminations,"
                " truncations and infos."
            )
        seen, paid, terminations, truncations, infos = outcome
        terminated = self._joint["terminated"]
        for at, name in enumerate(self._names):
            if name in terminations:
                terminated[at] = terminations[name]
            if self.is_judged and at in acting:
                with located(f"agent {name}"):
                    flags = terminations.get(name), truncations.get(name)
                    judge_outcome(paid.get(name), *flags, infos.get(name, {}), ())
        # Some envs leave their agents listed after the last step.
        is_over = all(terminations.get(n) or truncations.get(n) for n in self._env.agents)
        rewards = np.array([paid.get(name, 0) for name in self._names], float)
        is_end = is_over and bool(terminated[acting].all())
        observations = self._observe(seen, infos)
        if is_over:  # Those who could have gone on.
            observations["present"][acting] = ~terminated[acting]
        return observations, rewards, is_end, is_over and not is_end, {"agents": infos}

    def render(self) -> Any:
        game = self._env.unwrapped
        if getattr(game, "render_mode", None) != "rgb_array":
            game.render_mode = "rgb_array"
        return self._env.render()

    def close(self) -> None:
        self._env.close()

    def _observe(self, seen: Mapping[Any, Any], infos: Mapping[Any, Any]) -> Tree:
        joint, staying = self._joint, set(self._env.agents)
        joint["action_masks"][:] = self._usable
        self._without_options: set[int] = set()
        for at, name in enumerate(self._names):
            joint["present"][at] = name in staying
            if name not in seen:
                if name in staying:
                    raise InputError(f"agent {name} is in `agents` but has no observation.")
                continue
            whole = seen[name]
            if self.is_judged:
                judge_observation(self._whole[at], whole, (), f"the observation of {name}")
            sight = _without_mask(self._whole[at], whole)
            if self._flattens:
                sight = spaces.flatten(self._sights[at], sight) * self._scales[at]
            joint["observations"][at, : len(sight)] = sight
            path = self._mask_paths[at]
            mask = at_path(whole, path) if path else infos.get(name, {}).get(MASK_KEY)
            if mask is not None and self.observation_space.is_discrete:
                self._set_mask(at, mask)
        joint["state"] = self._state(joint["observations"])
        return {key: each.copy() for key, each in joint.items()}

    def _set_mask(self, at: int, mask: Any) -> None:
        """Take a mask of an agent's combinations of options, or of each component's options."""
        size, space = self._usable[at].sum(), self._moves[at]
        is_by_component = isinstance(mask, tuple) and np.ndim(mask[0])
        if is_by_component or np.shape(mask) != (size,):
            with located(f"the action_mask of {self._names[at]}"):
                flags = flags_of_one(mask, space)
            parts = np.split(flags, np.cumsum(action_sizes(space))[:-1])
            mask = functools.reduce(np.multiply.outer, parts).flatten()
        if np.any(mask):
            self._joint["action_masks"][at, :size] = mask
        else:
            self._without_options.add(at)

    def _require_options(self, at: int) -> None:
        """Raise InputError if this agent has no legal action, and the env would use its action."""
        name = self._names[at]
        # turn_based_aec_to_parallel asks every agent, and drops the actions of those who wait.
        is_waiting = getattr(self._env.unwrapped, "agent_selection", name) != name
        if not (is_waiting or self._joint["terminated"][at]):
            raise InputError(
                f"the action mask of {name} allows no action, but it is still in `agents`. Remove"
                " it there, or add an action that is always legal."
            )

    def _state(self, sights: Any) -> Any:
        if self._state_space is None:
            return np.concatenate(sights, -1)
        state = self._env.state()
        if self.is_judged:
            judge_observation(self._state_space, state, (), "the state")
        if not isinstance(self._state_space, spaces.Box) or not self._state_space.shape:
            state = spaces.flatten(self._state_space, state)
        return np.asarray(state, self._blank["state"].dtype)

    def _own(self, at: int, action: Any) -> Any:
        """One agent's row of the joint action, as its own space has it."""
        space = self._moves[at]
        if isinstance(space, spaces.Box):
            joint: Any = self.action_space
            values = action[: math.prod(space.shape)].reshape(space.shape)
            values = (values if space.low.dtype.kind == "f" else values.round()).astype(space.dtype)
            # What is within the bounds as `float32` must also be within the agent's own.
            is_inside = (joint.low[at] <= action).all() and (action <= joint.high[at]).all()
            return values.clip(space.low, space.high) if is_inside else values
        if not (legal := self._joint["action_masks"][at])[action]:
            action = self.np_random.choice(np.flatnonzero(legal))
        if isinstance(space, spaces.Discrete):
            return int(action + space.start)
        digits = np.reshape(np.unravel_index(action, action_sizes(space)), space.shape)
        return (digits + getattr(space, "start", 0)).astype(space.dtype)


def _without_mask(space: Space[Any], whole: Any) -> Any:
    """Of a space or of its value."""
    if not isinstance(space, spaces.Dict) or MASK_KEY not in space.spaces:
        return whole
    rest = {key: whole[key] for key in space.spaces if key != MASK_KEY}
    if len(rest) == 1:
        return next(iter(rest.values()))
    return spaces.Dict(rest) if whole is space else rest


def _scale(space: Space[Any]) -> Any:
    """For its flattened values: pixels are brought to between 0 and 1."""
    parts = leaves(space_tree(space))
    if any(map(is_image, parts)):
        notify("The agents' images are flattened, as they are not all they see or differ in size.")
    return np.repeat(
        [1 / 255 if is_image(p) else 1 for p in parts], list(map(spaces.flatdim, parts))
    )


def _box(like: Space[Any], shape: tuple[int, ...]) -> spaces.Box:
    if is_image(like):
        return spaces.Box(0, 255, shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


def _common_space(each: Sequence[Space[Any]]) -> spaces.Box:
    """Boxes of one shape keep it. Anything else is flattened, and padded to the longest."""
    for space in each:
        space_tree(space)
    first = each[0]
    if first.shape and all(isinstance(s, spaces.Box) and s.shape == first.shape for s in each):
        return _box(first, first.shape)
    return spaces.Box(-np.inf, np.inf, (max(map(spaces.flatdim, each)),), np.float32)


def _joint_actions(each: Sequence[Any]) -> tuple[Space[Any], Any]:
    """Also `[agent, size]`: which entries an agent has, since smaller spaces are padded."""
    joint: Space[Any]
    if all(isinstance(space, spaces.Box) for space in each):
        sizes = list(map(spaces.flatdim, each))
        low, high = np.full((2, len(each), max(sizes)), [[[-1]], [[1]]], np.float32)
        for at, space in enumerate(each):
            low[at, : sizes[at]], high[at, : sizes[at]] = space.low.flat, space.high.flat
        joint = spaces.Box(low, high)
    elif all(
        isinstance(s, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary) for s in each
    ):
        sizes = [math.prod(action_sizes(space)) for space in each]
        if max(sizes) > _MOST_COMBINATIONS:
            raise InputError(
                f"an agent has {max(sizes):,} combinations of discrete actions, and at most"
                f" {_MOST_COMBINATIONS:,} can be learnt. Wrap the env."
            )
        joint = spaces.MultiDiscrete(sizes)
    else:
        raise InputError(
            "the agents' actions should be all discrete or all in a Box, not"
            f" {', '.join(sorted(set(map(str, each))))}. Wrap the env."
        )
    return joint, np.arange(max(sizes)) < np.array(sizes)[:, None]


def as_gymnasium(env: Any) -> gymnasium.Env[Any, Any]:
    if isinstance(env, gymnasium.Env):
        return env
    import pettingzoo

    if isinstance(env, pettingzoo.ParallelEnv):
        return JointEnv(env)
    if isinstance(env, pettingzoo.AECEnv):
        raise InputError(
            "this PettingZoo env takes turns. Use its parallel_env, or wrap it in"
            " pettingzoo.utils.turn_based_aec_to_parallel."
        )
    raise InputError(
        f"register_env wants a gymnasium.Env, not a {type(env).__name__}, or else a"
        " pettingzoo.ParallelEnv. For a VectorEnv, use register_vector_env."
    )
