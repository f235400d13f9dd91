"""The base classes of algorithms: a typed config, a policy, and an update."""

import functools
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar

import torch

from procgen_kit import cpu
from procgen_kit.errors import InputError, notify
from procgen_kit.learning.batch import Batch, flatten_time
from procgen_kit.learning.config import LearningConfig, SamplingConfig
from procgen_kit.learning.curiosity import Curiosity
from procgen_kit.learning.devices import has_bfloat16, speed_up
from procgen_kit.learning.fused import enable_fusion
from procgen_kit.learning.normalizers import ObservationNormalizer, RewardScaler, clipped
from procgen_kit.learning.optimizer import Optimizer
from procgen_kit.learning.parts import named_parts
from procgen_kit.learning.policy import Policy, Task
from procgen_kit.learning.schedules import Plateau, value_at
from procgen_kit.trees import take

ConfigT = TypeVar("ConfigT", bound=SamplingConfig)
LearningConfigT = TypeVar("LearningConfigT", bound=LearningConfig)
PartT = TypeVar("PartT")
PolicyT = TypeVar("PolicyT", bound=Policy)


def speed_up_for(
    config: SamplingConfig, modules: Iterable[torch.nn.Module], device: torch.device
) -> None:
    if isinstance(config, LearningConfig):
        networks = torch.nn.ModuleList(modules)
        fused = enable_fusion(networks) if config.fused_kernels else set()
        cpu.suit_threads_to(networks, fused)
        bfloat16 = config.mixed_precision and has_bfloat16(device)
        if fused and bfloat16:
            notify("config.mixed_precision: this model's fused kernels compute in float32.")
        speed_up(networks, device, bfloat16, config.torch_compile and device.type == "cuda")


class Algorithm(ABC, Generic[ConfigT, PolicyT]):
    """The engine samples with the policy, hands each batch to `learn`, and saves the state.

    Each attribute that has `state_dict` and `load_state_dict` is saved in checkpoints, also within
    a list or dict. Name any other attribute that changes during training in `saved_attributes`. It
    may hold tensors, arrays, plain values, the workspace's own classes and those given to
    `register_saved_types`.
    Those also named in `buffer_attributes` are compressed, and `checkpoint_buffers` can drop them.
    """

    config_class: ClassVar[type[SamplingConfig]] = SamplingConfig
    saved_attributes: ClassVar[tuple[str, ...]] = ()
    buffer_attributes: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: ConfigT, policy: PolicyT, device: torch.device) -> None:
        self.config = config
        self.policy = policy
        self.device = device
        self.timesteps = 0
        """Game steps played before the batch in hand. Schedules follow this."""
        self._progress = 0.0
        """How far the run is towards its `stop`, from 0 to 1."""
        self._updates_seen = 0
        self._timings: defaultdict[str, list[float]] = defaultdict(lambda: [0, 0])

    @property
    def task(self) -> Task:
        """The spaces and model factory, for building networks outside the policy, as critics."""
        task: Task = vars(self.policy)["_task"]
        return task

    @classmethod
    @abstractmethod
    def make_policy(cls, config: ConfigT, task: Task) -> PolicyT:
        """Build the policy. This runs in the learner, in each remote runner and in rollout."""

    @classmethod
    def observations_kept(cls, config: ConfigT) -> int:
        """Return how many observations its buffers hold when full, for the memory check."""
        return 0

    def learn(self, batch: Batch) -> dict[str, float]:
        """Improve the policy, and return metrics for the results."""
        return {}

    def summarize(self) -> dict[str, float]:
        """Return more metrics once an iteration, for an algorithm whose `learn` runs very often."""
        return {}

    def message_for_envs(self) -> dict[str, Any] | None:
        """Plain values and arrays, which each runner's env is to `receive` before it next plays."""
        return None

    def _note_return(self, mean_return: float, timesteps: int) -> None:
        """Take note of the mean return, after each iteration."""

    def _speed_up(self) -> None:
        # A part may hold networks too, as `Curiosity` does.
        holders = [self, *self._parts(object).values()]
        attributes = [getattr(each, "__dict__", {}) for each in holders]
        networks = [part for each in attributes for _, part in named_parts(each, torch.nn.Module)]
        speed_up_for(self.config, networks, self.device)

    def _note_time(self, work: str, steps: int, began: float) -> None:
        totals = self._timings[f"{work}_steps_per_s"]
        totals[0] += steps
        totals[1] += time.perf_counter() - began

    def _speeds(self) -> dict[str, float]:
        speeds = {name: steps / seconds for name, (steps, seconds) in self._timings.items()}
        self._timings.clear()
        return speeds

    def _parts(self, kind: type[PartT]) -> dict[str, PartT]:
        return dict(named_parts(vars(self), kind))

    def _update(self, batch: Batch, timesteps: int) -> dict[str, float]:
        self.timesteps = timesteps
        metrics = self.learn(batch.to(self.device))
        self._updates_seen += 1
        is_due = self._updates_seen.bit_count() == 1  # At updates 1, 2, 4 and so on.
        if is_due or any(each._reached for each in self._parts(Optimizer).values()):
            self._require_optimizers()
        return metrics

    def _require_optimizers(self) -> None:
        """Raise an InputError for a parameter that gets gradients but is in no optimiser."""
        parts = self._parts(object)
        for name, part in list(parts.items()):  # A part may hold networks and optimisers too.
            inner = named_parts(getattr(part, "__dict__", {}), object)
            parts |= {f"{name}.{key}": each for key, each in inner}
        ours = [p for p in parts.values() if isinstance(p, Optimizer)]
        groups = [
            group
            for part in parts.values()
            if isinstance(part, torch.optim.Optimizer)
            for group in part.param_groups
        ]
        trained = {p for each in ours for p in each._parameters}
        trained |= {p for group in groups for p in group["params"]}
        reached = {p for each in ours for p in each._reached}
        for each in ours:
            each._reached.clear()
        for name, part in parts.items():
            own = (
                part.named_parameters(name) if isinstance(part, torch.nn.Module) else [(name, part)]
            )
            for path, parameter in own:
                if not isinstance(parameter, torch.nn.Parameter) or parameter in trained:
                    continue
                if parameter in reached or (groups and parameter.grad is not None):
                    raise InputError(
                        f"{type(self).__name__}: `{name}` gets gradients, but no optimiser has"
                        f" {path}, so it would never learn. Put it in the module of an Optimizer,"
                        " or freeze it with requires_grad_(False)."
                    )

    def _stateful_parts(self) -> dict[str, Any]:
        """Return the parts with a state dict, less those in containers that are saved elsewhere."""
        parts = {n: p for n, p in self._parts(object).items() if hasattr(p, "load_state_dict")}
        found = {name: part for name, part in parts.items() if "." not in name}
        networks = torch.nn.ModuleList(p for p in found.values() if isinstance(p, torch.nn.Module))
        covered = {id(part) for part in (*found.values(), *networks.modules())}
        whole = ("_filters", *self.saved_attributes, *self.buffer_attributes)
        return found | {
            name: part
            for name, part in parts.items()
            if id(part) not in covered and name.partition(".")[0] not in whole
        }

    def _saved(self, names: Iterable[str]) -> dict[str, Any]:
        parts = self._stateful_parts()
        return {n: parts[n].state_dict() if n in parts else getattr(self, n) for n in names}

    def _state(self) -> dict[str, Any]:
        """Return the training state, less the policy and the buffers, which are saved apart."""
        names = (*self._stateful_parts(), *self.saved_attributes)
        return self._saved(
            name for name in names if name not in ("policy", *self.buffer_attributes)
        )

    def _buffers(self) -> dict[str, Any]:
        return self._saved(self.buffer_attributes)

    def _unclaimed(self, state: dict[str, Any]) -> list[str]:
        """Return the keys of a stored state that belong to no attribute of this algorithm."""
        known = {*self._stateful_parts(), *self.saved_attributes, *self.buffer_attributes}
        return [name for name in state if name not in known]

    def _restore(self, state: dict[str, Any]) -> None:
        if unclaimed := self._unclaimed(state):
            raise InputError(
                f"the checkpoint holds state for {', '.join(unclaimed)}, which"
                f" {type(self).__name__} does not have and would lose. Create it under that name in"
                " __init__, or list it in saved_attributes."
            )
        parts = self._stateful_parts()
        for name, value in state.items():
            if name in parts:
                parts[name].load_state_dict(value)
            elif (
                torch.is_tensor(current := getattr(self, name, None))
                and current.shape == value.shape
            ):
                current.detach().copy_(value)  # In place, since an optimiser may hold it.
            else:
                setattr(self, name, value)


class LearningAlgorithm(Algorithm[LearningConfigT, PolicyT]):
    """Honours `LearningConfig`.

    `learn` gets clipped and scaled rewards with any bonus, each `Optimizer` in an attribute, a list
    or a dict follows its `lr`, and the observation filters of all modules are kept up to date.
    """

    config_class: ClassVar[type[SamplingConfig]] = LearningConfig

    def __init__(self, config: LearningConfigT, policy: PolicyT, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self._reward_scaler = RewardScaler(config.normalize_rewards_gamma).to(device)
        self._plateau = Plateau()
        self._curiosity = config.curiosity and Curiosity(
            config.curiosity, config, self.task, device
        )

    def filters_follow_play(self) -> bool:
        """Whether observation filters learn from the batch in hand."""
        return True

    def rewards_for(self, batch: Batch) -> torch.Tensor:
        """The rewards to learn from, before clipping and scaling. A reward model answers here."""
        return batch.rewards

    def _note_return(self, mean_return: float, timesteps: int) -> None:
        if options := self.config.lr_on_plateau:
            limits = options.patience, options.factor, options.min_factor
            self._plateau.note(mean_return, timesteps, *limits)

    def _update(self, batch: Batch, timesteps: int) -> dict[str, float]:
        batch, config = batch.to(self.device), self.config
        factor = self._plateau.factor * (1 - self._progress * (1 - config.lr_final_factor))
        for optimizer in self._parts(Optimizer).values():
            optimizer.lr = factor * value_at(optimizer._schedule, timesteps)
        metrics = {"lr": factor * value_at(config.lr, timesteps)}
        rewards = self._shape_rewards(batch)
        if self._curiosity and config.curiosity:
            bonus = self._curiosity.surprises(batch) * value_at(config.curiosity.coeff, timesteps)
            rewards, metrics["intrinsic_reward"] = rewards + bonus, float(bonus.mean())
        shaped = batch if rewards is batch.rewards else replace(batch, rewards=rewards)
        metrics |= super()._update(shaped, timesteps)
        # Only now, so that a batch is learnt under the statistics with which it was played.
        for layer in self._filters if self.filters_follow_play() else ():
            layer.update(flatten_time(take(batch.observations, slice(-1))))
        return metrics

    @functools.cached_property
    def _filters(self) -> list[ObservationNormalizer]:
        layers = torch.nn.ModuleList(self._parts(torch.nn.Module).values()).modules()
        return [layer for layer in layers if isinstance(layer, ObservationNormalizer)]

    def _shape_rewards(self, batch: Batch) -> torch.Tensor:
        rewards = clipped(self.rewards_for(batch), self.config.clip_rewards)
        if self.config.normalize_rewards:
            rewards = self._reward_scaler(rewards, batch.ended, batch.source, batch.game_ids)
        return rewards
