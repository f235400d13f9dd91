"""A policy playing a vector env. Training and rollout both go through here."""

import copy
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from procgen_kit.environments.conformity import conformed
from procgen_kit.environments.masked_env import refuse_unread_masks
from procgen_kit.environments.spaces import AgentSpace, reward_shape, zeros
from procgen_kit.environments.vector_env import Rows, Step, VectorEnv
from procgen_kit.environments.verdicts import judge_outcome
from procgen_kit.games.facts import GAME_NAMES
from procgen_kit.learning.config import SamplingConfig
from procgen_kit.learning.devices import Inference
from procgen_kit.learning.numpy_acting import Act, numpy_act
from procgen_kit.learning.policy import Policy
from procgen_kit.sampling.actions import action_converter
from procgen_kit.sampling.callbacks import EPISODE_HOOKS, Callbacks, Episode, overrides
from procgen_kit.trees import Tree, put, take, to_arrays, to_tensors, tree_map

_STEPS_WORTH_A_TRACE = 16


class Move(NamedTuple):
    """One step of some envs."""

    actions: Tree
    extras: dict[str, Tree]
    step: Step
    ended: Rows
    """These envs need `begin` before they move again."""
    game_ids: Tree = None
    """Where the envs share several games, the one that each played."""


class Outcome(NamedTuple):
    """A finished episode."""

    total_reward: float
    length: int
    level_seed: int | None
    custom_metrics: dict[str, float]
    agent_returns: dict[str, float] | None = None
    game: str | None = None
    """Where the envs share several games, this episode's."""
    score_ranges: dict[str, tuple[float, float] | None] | None = None
    """Where they do, all of those games, each with the returns that normalise to 0 and to 1."""


class EpisodeTracker:
    """An env and its episodes in flight: resets, the horizon, lost episodes and the hooks."""

    def __init__(self, env: VectorEnv, config: SamplingConfig, callbacks: Callbacks) -> None:
        self.env = env
        self.observations = zeros(env.observation_space, env.num_envs)
        self._config, self._callbacks = config, callbacks
        self._actions_taken = np.zeros(env.num_envs, np.int64)
        self._hooks = {hook for hook in EPISODE_HOOKS if overrides(callbacks, hook)}
        self._episodes: dict[int, Episode] = {}
        self._successes: dict[int, float] = {}
        """By env: the `is_success` in the info of an episode's last step."""
        self.in_evaluation = False
        space = env.observation_space
        self._agents = space.names if isinstance(space, AgentSpace) else []
        self._scored = np.ones((env.num_envs, len(self._agents)), bool)
        """The agents whose mean return is an episode's score."""

    def begin(self, rows: Rows) -> None:
        meter = self.env._meter
        meter.returns[rows] = meter.lengths[rows] = self._actions_taken[rows] = 0
        if meter.agent_returns.size:
            meter.agent_returns[rows] = 0
        first = conformed(self.env.observation_space, self.env.reset(rows), rows.shape)
        put(self.observations, rows, first)
        meter.lost.difference_update(rows.tolist())
        for row in rows.tolist() if self._successes else ():
            self._successes.pop(row, None)
        for row in rows.tolist() if self._hooks else ():
            first = tree_map(copy.copy, take(self.observations, row))
            self._episodes[row] = Episode(
                row, self._level_seed(row), last_observation=first, in_evaluation=self.in_evaluation
            )
            if "on_episode_start" in self._hooks:
                self._callbacks.on_episode_start(episode=self._episodes[row])

    def apply(self, actions: Tree, rows: Rows) -> tuple[Step, Rows]:
        """Step these envs, and return the step and the envs whose episode has ended."""
        index = self._index(rows)
        step = self.env.step(actions, rows)
        refuse_unread_masks(self.env, step.info)
        if self.env._meter.lost:
            step = self._cut_off_lost(step, rows)
        seen = conformed(self.env.observation_space, step.observations, rows.shape)
        put(self.observations, index, seen)
        if np.ndim(step.rewards) != 1 + bool(self._agents):
            judge_outcome(*step[1:], rows.shape, reward_shape(self.env.observation_space))

        truncated = step.truncated
        if self._config.horizon:
            self._actions_taken[index] += 1
            truncated = truncated | (self._actions_taken[index] >= self._config.horizon)
        ends = step.terminated | truncated
        step = Step(*step[:3], truncated & ~step.terminated, step.info)
        if "is_success" in step.info:
            for at in np.flatnonzero(ends).tolist():
                if (success := step.info["is_success"][at]) is not None:
                    self._successes[int(rows[at])] = float(np.mean(success))
        ended = rows[ends]
        if "on_episode_step" in self._hooks or (self._hooks and len(ended)):
            self._call_hooks(rows, actions, step, ends)
        return step, ended

    def outcomes(self, ended: Rows) -> list[Outcome]:
        if self._agents:
            ended = ended[self._scored[ended].any(1)]
        return [self.outcome(row) for row in ended.tolist() if row not in self.env._meter.lost]

    def outcome(self, row: int) -> Outcome:
        """Return the outcome of the episode that has just ended in this env."""
        meter = self.env._meter
        metrics = self._episodes[row].custom_metrics if self._hooks else {}
        if row in self._successes:
            metrics = {"is_success": self._successes[row]} | metrics
        return Outcome(
            self._score(row),
            int(meter.lengths[row]),
            self._level_seed(row),
            {name: float(value) for name, value in metrics.items()},
            self._agent_returns(row) or None,
            None if meter.game_ids is None else GAME_NAMES[meter.game_ids[row]],
            meter.score_ranges,
        )

    def _score(self, row: int) -> float:
        meter = self.env._meter
        if self._agents and (scored := self._scored[row]).any():
            return float(meter.agent_returns[row, scored].mean())
        return float(meter.returns[row])

    def _agent_returns(self, row: int) -> dict[str, float]:
        if not self._agents:
            return {}
        return dict(zip(self._agents, self.env._meter.agent_returns[row].tolist(), strict=True))

    def _index(self, rows: Rows) -> Rows | slice:
        return slice(None) if len(rows) == self.env.num_envs else rows  # A slice copies less.

    def _cut_off_lost(self, step: Step, rows: Rows) -> Step:
        """A lost episode times out where it stood, so its earlier steps can still be learnt."""
        lost = np.isin(rows, list(self.env._meter.lost))
        put(step.observations, lost, take(self.observations, rows[lost]))
        return step._replace(
            rewards=np.where(lost, 0, step.rewards.T).T,
            terminated=step.terminated & ~lost,
            truncated=step.truncated | lost,
        )

    def _level_seed(self, row: int) -> int | None:
        seeds = self.env._meter.level_seeds
        return None if seeds is None else int(seeds[row])

    def _call_hooks(self, rows: Rows, actions: Tree, step: Step, ends: Tree) -> None:
        every_step = "on_episode_step" in self._hooks
        for at in range(len(rows)) if every_step else ends.nonzero()[0].tolist():
            row = int(rows[at])
            if row in self.env._meter.lost:
                continue
            episode = self._episodes[row]
            episode.total_reward, episode.agent_returns = self._score(row), self._agent_returns(row)
            episode.length = int(self.env._meter.lengths[row])
            episode.last_observation = take(step.observations, at)
            episode.last_action = take(actions, at)
            reward = step.rewards[at]
            episode.last_reward = float(np.mean(reward) if self._agents else reward)
            episode.last_info = take(dict(step.info), at)
            if every_step:
                self._callbacks.on_episode_step(episode=episode)
            if ends[at] and "on_episode_end" in self._hooks:
                self._callbacks.on_episode_end(episode=episode)


class Player(EpisodeTracker):
    def __init__(
        self,
        env: VectorEnv,
        policy: Policy,
        config: SamplingConfig,
        device: torch.device,
        callbacks: Callbacks,
        first_env: int = 0,
    ) -> None:
        super().__init__(env, config, callbacks)
        self._policy, self.device = policy, device
        self._inferences: dict[bytes, Inference] = {}
        self._convert = action_converter(env.action_space, config)
        self._env_indices = first_env + torch.arange(env.num_envs, device=device)
        self._state = tree_map(_copy, policy.initial_state(self._env_indices))
        self._records_levels = False
        self._numpy_act: Act | None = None
        self._may_use_numpy = device.type == "cpu"

    def tell(self, message: Mapping[str, Any]) -> None:
        """Send an algorithm's message to the env, and from now on record each step's level."""
        self.env.receive(message)
        self._records_levels = True

    def begin(self, rows: Rows) -> None:
        super().begin(rows)
        if self._state is not None:
            with torch.no_grad():
                put(self._state, rows, self._policy.initial_state(self._env_indices[rows]))

    def split(self, rows: Rows) -> list[Rows]:
        """Return the groups of envs that a sampler steps in turn, to overlap inference."""
        overlaps, graphed = (
            getattr(self._config, key, False) for key in ("overlap_inference", "cuda_graphs")
        )
        parts = np.array_split(rows, 2 if overlaps else 1)
        if overlaps or self.device.type == "cuda":
            for part in parts:
                act = functools.partial(self._act, part)
                self._inferences[part.tobytes()] = Inference(act, self.device, bool(graphed))
        return parts

    def think(self, part: Rows) -> None:
        """Start inference for one group of `split`, without waiting for it."""
        self._inferences[part.tobytes()].start(take(self.observations, self._index(part)))

    def begin_round(self, steps: int) -> None:
        """Get ready to play `steps` with weights that may have changed since the last round."""
        for inference in self._inferences.values():
            if inference.is_started:
                inference.finish()
        self._numpy_act = None
        if self._may_use_numpy and steps >= _STEPS_WORTH_A_TRACE:
            self._numpy_act = numpy_act(self._policy, self.observations, self._config.explore)
            self._may_use_numpy = self._numpy_act is not None

    def _act(self, rows: Rows, seen: Tree) -> tuple[Tree, dict[str, Tree]]:
        if self._state is None:
            return self._policy.act(seen, self._config.explore)
        state = take(self._state, rows)  # A copy, since the policy may record it.
        actions, extras, state = self._policy.act_with_state(seen, state, self._config.explore)
        put(self._state, self._index(rows), state)
        return actions, extras

    def move(self, rows: Rows) -> Move:
        if self._inferences and (inference := self._inferences.get(rows.tobytes())):
            if not inference.is_started:
                self.think(rows)
            actions, extras = inference.finish()
        elif self._numpy_act:
            actions, extras = self._numpy_act(self.observations[self._index(rows)])
        else:
            with torch.no_grad():
                seen = to_tensors(take(self.observations, self._index(rows)), self.device)
                actions, extras = to_arrays(self._act(rows, seen))
        if self._records_levels and (seeds := self.env._meter.level_seeds) is not None:
            extras["level_seeds"] = seeds[rows]
        if takes_sides := self._agents and "scored" in extras:
            self._scored[rows] = extras["scored"]
        step, ended = self.apply(self._convert(actions), rows)
        if takes_sides:  # A league needs each agent's return so far.
            meter = self.env._meter
            returns = meter.agent_returns[rows]
            extras["agent_returns"] = returns if returns.size else np.zeros(step.rewards.shape)
            extras["finished"] = (step.terminated | step.truncated) & ~np.isin(rows, [*meter.lost])
        ids = self.env._meter.game_ids
        return Move(actions, extras, step, ended, None if ids is None else ids[rows])


def _copy(state: torch.Tensor | None) -> torch.Tensor | None:
    return None if state is None else state.detach().clone()
