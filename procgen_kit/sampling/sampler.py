"""Filling a batch within a budget of game steps."""

from dataclasses import dataclass, field

import numpy as np

from procgen_kit import interruption
from procgen_kit.environments import pools
from procgen_kit.environments.faults import FaultGuard
from procgen_kit.environments.spaces import zeros
from procgen_kit.environments.vector_env import BudgetSpent, Rows
from procgen_kit.learning.batch import Batch
from procgen_kit.learning.devices import pinned
from procgen_kit.sampling.callbacks import Callbacks, overrides
from procgen_kit.sampling.player import Move, Outcome, Player
from procgen_kit.trees import Tree, put, take, to_tensors, tree_map


@dataclass
class Sample:
    batch: Batch | None = None
    """None if not even one step of the whole vector was played."""
    game_steps: int = 0
    outcomes: list[Outcome] = field(default_factory=list)
    env_faults: int = 0
    budget_spent: bool = False
    """A wrapper needed more game steps than were left, so sampling cannot go on."""


def transitions_of(move: Move) -> dict[str, Tree]:
    return {
        "actions": move.actions,
        "rewards": np.asarray(move.step.rewards, np.float32),
        "terminated": move.step.terminated,
        "truncated": move.step.truncated,
        "extras": move.extras,
        **({} if move.game_ids is None else {"game_ids": move.game_ids}),
    }


class _Recorder:
    """The arrays of one batch, allocated once and filled row by row."""

    def __init__(self, player: Player, steps: int) -> None:
        space = player.env.observation_space
        self.steps, self.filled = steps, 0
        self._player, self._envs = player, player.env.num_envs
        self._observations = pinned(zeros(space, steps + 1, self._envs), player.device)
        self._timeouts = [zeros(space, 0)]
        self._columns: Tree = None
        self.observe(0, slice(None))

    def observe(self, time: int, envs: Rows | slice) -> None:
        put(self._observations, (time, envs), take(self._player.observations, envs))

    def record(self, move: Move, part: Rows) -> None:
        """A row is filled by its last part."""
        row, envs = transitions_of(move), slice(int(part[0]), int(part[-1]) + 1)
        if self._columns is None:
            shape = (self.steps, self._envs)
            self._columns = tree_map(lambda a: np.empty((*shape, *a.shape[1:]), a.dtype), row)
        put(self._columns, (self.filled, envs), row)
        if len(move.ended) and move.step.truncated.any():
            self._timeouts.append(take(self._player.observations, part[move.step.truncated]))
        self.observe(self.filled + 1, envs)
        self.filled += int(envs.stop == self._envs)

    def batch(self) -> Batch | None:
        if not self.filled:
            return None
        arrays = take(self._columns, slice(self.filled))
        arrays["observations"] = take(self._observations, slice(self.filled + 1))
        timeouts = tree_map(lambda *a: np.concatenate(a), *self._timeouts)
        arrays["timeout_observations"] = take(timeouts, slice(arrays["truncated"].sum()))
        return Batch(**to_tensors(arrays))


class Sampler:
    """Episodes run on from one call to the next."""

    def __init__(
        self, player: Player, callbacks: Callbacks, guard: FaultGuard | None = None
    ) -> None:
        self.player = player
        self._guard = guard
        self._callbacks = callbacks
        self._rows = np.arange(player.env.num_envs)
        self._parts: list[Rows] = []
        self._recorder: _Recorder | None = None

    def sample(self, steps: int, budget: float) -> Sample:
        """Up to `steps` steps of every env, at a cost of at most `budget` game steps."""
        meter, sample = self.player.env._meter, Sample()
        starts = {count: count.total for count in (meter, pools.all_steps)}
        for count in starts:
            count.limit = count.total + budget
        faults = self._guard.faults if self._guard else 0
        try:
            self._fill(steps, sample.outcomes)
        except BudgetSpent:
            sample.budget_spent = True
        finally:
            pools.all_steps.limit = np.inf
        sample.batch = self._take_batch()
        sample.game_steps = max(count.total - start for count, start in starts.items())
        sample.env_faults = self._guard.faults - faults if self._guard else 0
        if sample.batch and overrides(self._callbacks, "on_sample_end"):
            self._callbacks.on_sample_end(samples=sample.batch)
        return sample

    def _take_batch(self) -> Batch | None:
        recorder, self._recorder = self._recorder, None
        return recorder.batch() if recorder else None

    def _count_finished(self, ended: Rows, outcomes: list[Outcome]) -> None:
        finished = self.player.outcomes(ended)
        outcomes += finished
        if finished and self._guard:
            self._guard.note_finished_episodes(len(finished))

    def _fill(self, steps: int, outcomes: list[Outcome]) -> None:
        player, meter = self.player, self.player.env._meter
        if not self._parts:
            player.begin(self._rows)
            self._parts = player.split(self._rows)
        player.begin_round(steps)
        recorder = self._recorder = _Recorder(player, steps)
        while recorder.filled < recorder.steps and not interruption.due():
            affordable = int(min(len(self._rows), meter.limit - meter.total))
            if not affordable:
                return
            # The budget's last few steps may not fill a row. They are played but not learnt from.
            is_whole, time = affordable == len(self._rows), recorder.filled + 1
            for part in self._parts if is_whole else [self._rows[:affordable]]:
                move = player.move(part)
                if is_whole:
                    recorder.record(move, part)
                if len(move.ended):
                    self._count_finished(move.ended, outcomes)
                    player.begin(move.ended)
                    if is_whole:
                        recorder.observe(time, move.ended)
                if len(self._parts) > 1 and time < steps:
                    # Only if the next row will be whole, since inference advances the memory.
                    left = meter.limit - meter.total - (len(self._rows) - 1 - part[-1])
                    if left >= len(self._rows):
                        player.think(part)


def share_budget(budget: float, runners: int, envs_each: int) -> list[float]:
    """Split the steps that are left so that all runners can play equally many whole rows."""
    if budget == np.inf:
        return [budget] * runners
    rows, rest = divmod(int(budget), runners * envs_each)
    extra = np.clip(rest - envs_each * np.arange(runners), 0, envs_each)
    return [rows * envs_each + int(steps) for steps in extra]
