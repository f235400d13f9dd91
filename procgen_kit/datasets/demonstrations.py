"""A data set as a replay buffer."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from procgen_kit.datasets.trajectory import Trajectory
from procgen_kit.environments.spaces import zeros
from procgen_kit.errors import InputError, notify
from procgen_kit.learning.batch import Batch, flatten_time
from procgen_kit.learning.normalizers import ObservationNormalizer, clipped
from procgen_kit.learning.policy import Task
from procgen_kit.replay.buffer import Replay
from procgen_kit.replay.config import ReplayOptions
from procgen_kit.replay.storage import Slots
from procgen_kit.sampling.actions import action_reader
from procgen_kit.trees import leaves, take, to_tensors, tree_map

_BYTES_BESIDE_AN_OBSERVATION = 64


class Demonstrations(Replay):
    """The episodes of `config.input`, to draw from. Each step also has its `episode_returns`.

    If they exceed `input_memory_gb`, they are dealt into shards that do not. A shard gives as many
    samples as it holds, and then makes way for the next, so slots last only until the next `draw`.
    The state says where in the data it stands, and holds none of it.
    """

    def __init__(
        self,
        config: Any,
        task: Task,
        options: ReplayOptions | None = None,
        stride: int = 1,
        held_out: float = 0,
    ) -> None:
        """`config` is a `LearningConfig` with `InputOptions`. `options` may ask for priorities.

        The share `held_out` of the episodes is never drawn.
        """
        from procgen_kit.datasets.dataset import Dataset  # Its libraries are slow to load.

        space = task.observation_space
        frames = getattr(space, "frames", 1)
        options = (options or ReplayOptions()).model_copy(update={"capacity": 1, "max_reuse": None})
        super().__init__(options, frames, stride)
        self._config, self._blank = config, zeros(space, 1)
        self._read_actions = action_reader(task.action_space, config)
        self._dataset = Dataset(Path(config.input), config, space, task.action_space)
        self._sizes = self._dataset.lengths + 2  # With the slots that follow its last step.
        each = sum(part.nbytes for part in leaves(self._blank)) / frames
        self._room = config.input_memory_gb * 1e9 / (each + _BYTES_BESIDE_AN_OBSERVATION)

        numbers = np.random.default_rng(0).permutation(np.flatnonzero(self._dataset.lengths))
        self._held_out, self._used = np.split(numbers, [round(held_out * len(numbers))])
        if not len(self._used):
            raise InputError("config.input: has too few episodes to hold any out.")
        if (shards := self._sizes[self._used].sum() / self._room) > 1:
            notify(
                f"config.input streams, in about {np.ceil(shards):,.0f} shards. A short fit, such"
                " as TREX's reward, sees only the first. Raise input_memory_gb if there is room."
            )
        self._shard: list[int] = []
        self._waiting: list[list[int]] = []
        self._owed = 0

    def draw(self, count: int) -> Slots:
        while self._owed <= 0:
            self._waiting = self._waiting or self._deal()
            self._load(self._waiting.pop())
            self._owed += len(self)
        self._owed -= count
        slots = super().draw(count)
        assert slots is not None
        return slots

    def trajectories(self, held_out: bool = False) -> Iterator[Batch]:
        """Each whole episode that can be drawn, or else each that cannot, as one column."""
        numbers = self._held_out if held_out else self._used
        return map(self._as_batch, self._dataset.read(sorted(numbers.tolist())))

    def fit_filters(self, module: nn.Module) -> None:
        """Show all observations to the observation filters in `module`, if it has any."""
        filters = [layer for layer in module.modules() if isinstance(layer, ObservationNormalizer)]
        for batch in self.trajectories() if filters else ():
            seen = batch.to(next(filters[0].buffers()).device).observations
            for layer in filters:
                layer.update(flatten_time(take(seen, slice(-1))))

    def _deal(self) -> list[list[int]]:
        shards: list[list[int]] = []
        room = 0.0
        for number in self._generator.permutation(self._used).tolist():
            if self._sizes[number] > room:
                shards.append([])
                room = self._room
            shards[-1].append(number)
            room -= self._sizes[number]
        return list(map(sorted, shards))

    def _load(self, shard: Sequence[int]) -> None:
        if shard != self._shard:
            self._shard = list(shard)
            self._empty(int(self._sizes[self._shard].sum()) + 1)
            for episode in self._dataset.read(shard):
                self.add(self._as_batch(episode))

    def _as_batch(self, episode: Trajectory) -> Batch:
        steps = len(episode.rewards)
        is_last = np.arange(steps) == steps - 1
        seen = tree_map(
            lambda blank, a: a.reshape(-1, *blank.shape[1:]).astype(blank.dtype, copy=False),
            self._blank,
            episode.observations,
        )
        columns = {
            # After an episode's end, a batch holds the first observation of one.
            "observations": take(seen, np.arange(steps + 1) % steps),
            "actions": self._read_actions(episode.actions),
            "rewards": episode.rewards.astype(np.float32),
            "terminated": is_last & episode.terminated,
            "truncated": is_last & (not episode.terminated),
            "extras": {"episode_returns": np.full(steps, episode.rewards.sum(), np.float32)},
        }
        columns = to_tensors(take(columns, (slice(None), None)))
        columns["rewards"] = clipped(columns["rewards"], self._config.clip_rewards)
        last = take(seen, np.full(int(not episode.terminated), steps))
        return Batch(**columns, timeout_observations=to_tensors(last))

    def _outline(self) -> list[Any]:
        settings = self._room, self._stride, self._options.type
        return [self._sizes.tolist(), self._used.tolist(), *settings]

    def state_dict(self) -> dict[str, Any]:
        is_prioritized = self._options.type == "prioritized"
        return {
            "outline": self._outline(),
            "shards": [*self._waiting, self._shard],
            "owed": self._owed,
            "generator": self._generator.bit_generator.state,
            "chooser": self._sampler.state_dict() if is_prioritized else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["outline"] != self._outline():
            # That is meant if a new run has restored this one with other data or settings.
            print("Note: config.input is not as it was at the checkpoint.", file=sys.stderr)
            return
        *self._waiting, shard = state["shards"]
        self._load(shard)
        self._owed, self._generator.bit_generator.state = state["owed"], state["generator"]
        if state["chooser"]:
            self._sampler.load_state_dict(state["chooser"])
