"""The base classes of algorithms that learn from replay."""

import time
from abc import abstractmethod
from typing import Any, ClassVar, TypeVar

import torch
from gymnasium import spaces
from torch import Tensor

from procgen_kit.errors import InputError
from procgen_kit.learning.algorithm import LearningAlgorithm
from procgen_kit.learning.batch import Batch
from procgen_kit.learning.config import SamplingConfig
from procgen_kit.learning.optimizer import Optimizer
from procgen_kit.learning.policy import Policy, Task
from procgen_kit.learning.targets import Target
from procgen_kit.replay.buffer import Replay
from procgen_kit.replay.config import OffPolicyConfig
from procgen_kit.replay.storage import Slots
from procgen_kit.trees import Tree, to_arrays, to_tensors

_GOALS = ("achieved_goal", "desired_goal")


class ExploringPolicy(Policy):
    """A policy whose weights include the step count, so that runners can follow an ε schedule."""

    timesteps: Tensor

    def __init__(self, config: OffPolicyConfig, task: Task) -> None:
        super().__init__()
        self.register_buffer("timesteps", torch.zeros((), dtype=torch.int64))
        self.masking = task.masking
        self._random_timesteps = config.random_timesteps
        space = task.observation_space
        parts = space.spaces if isinstance(space, spaces.Dict) else {}
        shapes = {getattr(parts.get(key), "shape", None) for key in _GOALS}
        if config.hindsight and (None in shapes or len(shapes) > 1):
            raise InputError(
                "config.hindsight: needs Dict observations with achieved_goal and desired_goal"
                f" of one shape, not {space}."
            )

    @property
    def is_warming_up(self) -> bool:
        """Whether exploring should still be uniformly random."""
        return int(self.timesteps) < self._random_timesteps


ConfigT = TypeVar("ConfigT", bound=OffPolicyConfig)
PolicyT = TypeVar("PolicyT", bound=ExploringPolicy)


class OffPolicyAlgorithm(LearningAlgorithm[ConfigT, PolicyT]):
    """Stores each batch, and calls `update` as often as `training_intensity` asks.

    Each `Target` attribute follows its source by `tau` and `target_network_update_freq`.
    """

    config_class: ClassVar[type[SamplingConfig]] = OffPolicyConfig
    saved_attributes: ClassVar[tuple[str, ...]] = ("updates", "_owed", "_followed_at")
    buffer_attributes: ClassVar[tuple[str, ...]] = ("replay",)

    def __init__(self, config: ConfigT, policy: PolicyT, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self.replay = self.make_replay(getattr(self.task.observation_space, "frames", 1))
        self.updates = 0
        self._owed, self._followed_at = 0.0, 0

    @classmethod
    def observations_kept(cls, config: ConfigT) -> int:
        return config.replay_buffer_config.capacity

    def make_replay(self, frames: int) -> Replay:
        return Replay(self.config.replay_buffer_config, frames)

    def store(self, batch: Batch) -> Slots:
        began, slots = time.perf_counter(), self.replay.add(batch, self.config.lookahead)
        self._note_time("replay_add", batch.size, began)
        return slots

    def read(self, slots: Slots) -> dict[str, Tree]:
        """The arrays that `update` gets for these slots."""
        config = self.config
        data = self.replay.transitions(slots, config.n_step, config.gamma)
        if config.hindsight:
            self.replay.relabel(slots, data, config.hindsight, config.gamma)
        return data

    @abstractmethod
    def update(self, data: dict[str, Tree]) -> Tensor | None:
        """Learn from one minibatch, weighing it by `weights`. Returns each sample's error."""

    def follow_targets(self) -> None:
        for target in self._parts(Target).values():
            target.follow(self.config.tau)

    def learn(self, batch: Batch) -> dict[str, float]:
        config = self.config
        self.store(batch)
        played = self.timesteps + batch.size
        self.policy.timesteps.fill_(played)
        if self.replay.added < config.num_steps_sampled_before_learning_starts:
            return {}

        intensity = config.training_intensity
        self._owed += intensity * batch.size / self.steps_per_update if intensity else 1
        while self._owed >= 1 - 1e-9:
            self._owed -= 1
            began = time.perf_counter()
            if (slots := self.replay.draw(config.train_batch_size)) is None:
                continue
            data = self.read(slots) | {"weights": self.replay.weights(slots, played)}
            self._note_time("replay_sample", self.steps_per_update, began)
            errors = self.update(to_tensors(data, self.device))
            self.updates += 1
            if errors is not None and config.replay_buffer_config.type == "prioritized":
                self.replay.set_priorities(slots, to_arrays(errors))
            if not config.target_network_update_freq:
                self.follow_targets()
        if 0 < config.target_network_update_freq <= played - self._followed_at:
            self._followed_at = played
            self.follow_targets()
        return {}

    @property
    def steps_per_update(self) -> int:
        """How many steps one minibatch replays."""
        return self.config.train_batch_size

    def summarize(self) -> dict[str, float]:
        metrics: dict[str, Any] = {"replay_size": len(self.replay), "updates": self.updates}
        optimizers = self._parts(Optimizer)
        for name, optimizer in optimizers.items():
            prefix = name.removesuffix("optimizer") + "_" * ("." in name)
            for key, value in optimizer.means().items():
                metrics[prefix + key if key in ("total_loss", "grad_norm") else key] = value
        return metrics
