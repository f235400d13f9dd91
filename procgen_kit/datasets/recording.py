"""Recording the episodes that are played in an env, with noise on the actions."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from procgen_kit.datasets.trajectory import Trajectory
from procgen_kit.environments.spaces import AgentSpace, space_tree
from procgen_kit.environments.vector_env import Rows, Step, VectorEnv, VectorWrapper
from procgen_kit.errors import InputError
from procgen_kit.trees import Tree, leaves, take, tree_map


@dataclass
class _Draft:
    noise: float
    observations: list[Tree]
    actions: list[Tree] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)


class Recording(VectorWrapper):
    """Hands each episode to `keep` as it ends. Episodes take the `noises` in turn.

    Noise is the chance of a random choice, or for a Box a deviation, in halves of its range.
    """

    def __init__(
        self,
        env: VectorEnv,
        keep: Callable[[Trajectory], None],
        noises: Sequence[float],
        horizon: int,
        seed: int,
    ) -> None:
        super().__init__(env)
        if isinstance(env.observation_space, AgentSpace):
            raise InputError("this env has several agents, but a data set holds the play of one.")
        self._keep, self._noises, self._horizon = keep, itertools.cycle(noises), horizon
        self._generator = np.random.default_rng(seed)
        self._observed, self._acted = map(space_tree, (env.observation_space, env.action_space))
        env.action_space.seed(seed)
        if max(noises) > 1 and not all(isinstance(s, spaces.Box) for s in leaves(self._acted)):
            raise InputError("--noise: is a chance for discrete actions, so is at most 1.")
        self._drafts: dict[int, _Draft] = {}

    def reset(self, rows: Rows) -> Tree:
        observations = self.env.reset(rows)
        for at, row in enumerate(rows.tolist()):
            self._drafts[row] = _Draft(next(self._noises), [_row(observations, at)])
        return observations

    def step(self, actions: Tree, rows: Rows) -> Step:
        drafts = [self._drafts[row] for row in rows.tolist()]
        if (noises := np.array([draft.noise for draft in drafts])).any():
            actions = tree_map(lambda s, a: self._noisy(s, a, noises), self._acted, actions)
        step = self.env.step(actions, rows)
        is_late = np.array([len(draft.rewards) + 1 >= self._horizon for draft in drafts])
        step = step._replace(truncated=step.truncated | is_late)
        for at, draft in enumerate(drafts):
            draft.observations.append(_row(step.observations, at))
            draft.actions.append(_row(actions, at))
            draft.rewards.append(float(step.rewards[at]))
            if step.terminated[at] or step.truncated[at]:
                seen = tree_map(_stacked, self._observed, *draft.observations)
                done = tree_map(_stacked, self._acted, *draft.actions)
                self._keep(Trajectory(seen, done, np.array(draft.rewards), step.terminated[at]))
        return step

    def _noisy(self, space: Any, actions: Any, noises: Any) -> Any:
        noises = noises.reshape(-1, *[1] * len(space.shape))
        if not isinstance(space, spaces.Box):
            others = np.array([space.sample() for _ in noises], space.dtype)
            return np.where(self._generator.random(noises.shape) < noises, others, actions)
        is_bounded = space.bounded_below & space.bounded_above
        reach = np.where(is_bounded, space.high.astype(float) - space.low, 2) / 2
        moved = actions + noises * reach * self._generator.standard_normal(actions.shape)
        moved = moved if np.dtype(space.dtype).kind == "f" else moved.round()
        return moved.clip(space.low, space.high).astype(space.dtype)


def _row(arrays: Tree, at: int) -> Tree:
    return tree_map(np.array, take(arrays, at))  # A copy, since an env may reuse its arrays.


def _stacked(space: Any, *rows: Any) -> Any:
    return np.array(rows, space.dtype).reshape(len(rows), *space.shape)
