"""A learnt reward, which takes the place of the env's under any learner."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import torch
from gymnasium import spaces
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from procgen_kit.api import (
    Batch,
    Demonstrations,
    Fixed,
    InputError,
    InputOptions,
    LearningAlgorithm,
    Optimizer,
    Task,
    Tree,
    flatten_time,
    over_time,
    take,
    to_tensors,
)

_STEPS_AT_ONCE = 512


class WithoutEnvReward(InputOptions):
    unavailable: ClassVar[dict[str, str]] = {
        "lr_on_plateau": "the env's reward would then steer training",
        "hindsight": "it pays rewards of its own",
    }


class RewardModelOptions(WithoutEnvReward):
    """The options of a reward model. List this before the learner's config as a base."""

    reward_lr: PositiveFloat = 1e-3
    """The learning rate of the reward's network, which is a copy of `model`."""
    reward_weight_decay: NonNegativeFloat = 0
    """Its weight decay."""
    reward_batch_size: PositiveInt = 128
    """Pairs of samples in each of its minibatches."""
    reward_uses_actions: Annotated[bool, Fixed()] = True
    """Whether it sees the action beside the observation."""


class RewardNetwork(nn.Module):
    """Maps `observations` and `actions` to one scalar each, `[batch]`."""

    def __init__(self, task: Task, config: Any) -> None:
        super().__init__()
        space, self.choices, self.limit = task.action_space, list[int](), torch.inf
        self.uses_actions = config.reward_uses_actions
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            sizes: Any = space.n if isinstance(space, spaces.Discrete) else space.nvec
            self.choices = sizes.flatten().tolist()
        elif not isinstance(space, spaces.Box | spaces.MultiBinary):
            raise InputError(f"a reward model needs actions that are one array, not {space}.")
        elif isinstance(space, spaces.Box) and space.is_bounded():
            if self.uses_actions and not config.normalize_actions:
                raise InputError("config.reward_uses_actions: needs normalize_actions.")
            # The env got the clipped action, and so did the recording.
            self.limit = 1 if config.clip_actions else torch.inf
        self.encoder, width = task.make_encoder(self.uses_actions * spaces.flatdim(space))
        self.head = nn.Linear(width, 1)

    def forward(self, data: Tree) -> Tensor:
        inputs = data["observations"]
        if self.uses_actions:
            actions = data["actions"].reshape(len(data["actions"]), -1)
            if self.choices:
                actions = torch.cat(
                    list(map(nn.functional.one_hot, actions.unbind(1), self.choices)), 1
                )
            inputs = inputs, actions.float().clamp(-self.limit, self.limit)
        outputs: Tensor = self.head(self.encoder(inputs))
        return outputs[:, 0]

    def along(self, sequences: Tree) -> Tensor:
        """Return the outputs `[sequence, time]`, with 0 where `has_step` is false."""
        outputs: Tensor = over_time(self, pairs_in(sequences)) * sequences["has_step"]
        return outputs

    @torch.no_grad()
    def over(self, batch: Batch) -> Tensor:
        """Return the output for each step of a batch, `[time, env]`."""
        data = flatten_time(steps_of(batch))
        pieces = torch.arange(batch.size, device=batch.rewards.device).split(_STEPS_AT_ONCE)
        return torch.cat([self(take(data, rows)) for rows in pieces]).view_as(batch.rewards)


def pairs_in(data: Tree) -> dict[str, Tree]:
    return {key: data[key] for key in ("observations", "actions")}


def steps_of(batch: Batch) -> dict[str, Tree]:
    return {"observations": take(batch.observations, slice(-1)), "actions": batch.actions}


class RewardModel(ABC):
    """Trains a reward network, whose observation filter is fitted to the demonstrations alone."""

    def __init__(self, config: Any, task: Task, device: torch.device, held_out: float = 0) -> None:
        self.config, self.device, self.updates = config, device, 0
        self.demonstrations = Demonstrations(config, task, held_out=held_out)
        self.network = RewardNetwork(task, config).to(device).eval()
        settings = config.model_copy(update={"weight_decay": config.reward_weight_decay})
        self.optimizer = Optimizer(self.network, settings, config.reward_lr)
        self.metrics: dict[str, float] = {}

    @abstractmethod
    def rewards(self, batch: Batch) -> Tensor:
        """Train the network as far as is due, and return the batch's rewards, `[time, env]`."""

    def step(self, loss: Any, data: Tree) -> None:
        self.optimizer.step(loss, data)
        self.updates += 1

    def begin(self) -> None:
        """Fit the observation filter, if the network has not been trained yet."""
        if not self.updates:
            self.demonstrations.fit_filters(self.network)

    def sample_demonstrations(self, count: int, length: int) -> dict[str, Tree]:
        """Return random segments of the demonstrations, `[count, length]`."""
        data = self.demonstrations.sequences(self.demonstrations.draw(count), length)
        return dict(to_tensors(data, self.device))

    def summarize(self) -> dict[str, float]:
        self.metrics |= {f"reward_model_{k}": v for k, v in self.optimizer.means().items()}
        return self.metrics

    def state_dict(self) -> dict[str, Any]:
        parts = {k: v.state_dict() for k, v in vars(self).items() if hasattr(v, "state_dict")}
        return {"parts": parts, "updates": self.updates, "figures": self.metrics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in state["parts"].items():
            getattr(self, name).load_state_dict(part)
        self.updates, self.metrics = state["updates"], dict(state["figures"])


class LearntReward(LearningAlgorithm[Any, Any]):
    """Gives a learner `reward_model`'s rewards for the env's. List it first as a base."""

    def __init__(self, config: Any, policy: Any, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self.reward_model = self.make_reward_model()

    @abstractmethod
    def make_reward_model(self) -> RewardModel: ...

    def rewards_for(self, batch: Batch) -> Tensor:
        self.reward_model.begin()
        rewards = self.reward_model.rewards(replace(batch, rewards=torch.zeros_like(batch.rewards)))
        self.reward_model.metrics["learnt_reward_mean"] = float(rewards.mean())
        return rewards

    def summarize(self) -> dict[str, float]:
        return super().summarize() | self.reward_model.summarize()
