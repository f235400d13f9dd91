"""Intrinsic rewards: RND (Burda et al., 2019) and ICM (Pathak et al., 2017)."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from procgen_kit.environments.spaces import examples
from procgen_kit.errors import InputError
from procgen_kit.learning.batch import Batch, flatten_time, minibatch_indices
from procgen_kit.learning.config import CuriosityOptions, LearningConfig
from procgen_kit.learning.independence import independent_samples
from procgen_kit.learning.normalizers import ObservationNormalizer, RunningMoments
from procgen_kit.learning.optimizer import Optimizer
from procgen_kit.learning.policy import Task
from procgen_kit.trees import Tree, leaves, take, to_tensors

_WIDTH, _HIDDEN, _MINIBATCH = 64, 128, 256


class Embedding(nn.Module):
    """A small network of its own over standardised observations, whatever the policy's model."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        example = to_tensors(examples(task.observation_space, 1))
        self.parts = nn.ModuleList(map(_features_for, leaves(example)))
        self.head = nn.Sequential(nn.LazyLinear(_HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, _WIDTH))
        self(example)

    def forward(self, observations: Tree) -> Tensor:
        features = []
        for layers, part in zip(self.parts, leaves(observations), strict=True):
            part = part.permute(0, 3, 1, 2) if _is_picture(part) else part.reshape(len(part), -1)
            features.append(layers(part.float()))
        embedding: Tensor = self.head(torch.cat(features, 1))
        return embedding


def _is_picture(part: Tensor) -> bool:
    return part.ndim == 4 and min(part.shape[1:3]) >= 36


def _features_for(part: Tensor) -> nn.Module:
    if not _is_picture(part):
        return nn.Sequential(nn.Linear(part.numel(), _HIDDEN), nn.ReLU())
    layers = [nn.Conv2d(part.shape[-1], 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten())


class Distillation(nn.Module):
    """RND: the error of a network that predicts a fixed random one on the next observation."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.target, self.predictor = Embedding(task).requires_grad_(False), Embedding(task)

    def surprise(self, data: Tree) -> Tensor:
        seen = data["next_observations"]
        errors: Tensor = (self.predictor(seen) - self.target(seen)).square().mean(-1)
        return errors

    def loss(self, data: Tree) -> Tensor:
        return self.surprise(data).mean()


class Dynamics(nn.Module):
    """ICM: a forward model's error, in features that an inverse model is trained on."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        space = task.action_space
        if not isinstance(space, spaces.Discrete | spaces.Box):
            raise InputError(f"icm needs Discrete or Box actions, not {space}. Try rnd.")
        self.choices = int(space.n) if isinstance(space, spaces.Discrete) else 0
        size = spaces.flatdim(space)
        self.embedding = Embedding(task)
        self.inverse, self.ahead = (
            nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, outputs))
            for inputs, outputs in ((2 * _WIDTH, size), (_WIDTH + size, _WIDTH))
        )

    def errors(self, data: Tree) -> tuple[Tensor, Tensor]:
        """Return the forward and inverse models' errors. Only the second trains the features."""
        before, after = map(self.embedding, (data["observations"], data["next_observations"]))
        actions, guess = data["actions"], self.inverse(torch.cat([before, after], -1))
        if self.choices:
            actions = actions.flatten()
            inverse = nn.functional.cross_entropy(guess, actions, reduction="none")
            actions = nn.functional.one_hot(actions, self.choices)
        else:
            inverse = (guess - actions).square().mean(-1)
        predicted = self.ahead(torch.cat([before.detach(), actions], -1))
        return (predicted - after.detach()).square().mean(-1), inverse

    def surprise(self, data: Tree) -> Tensor:
        return self.errors(data)[0]

    def loss(self, data: Tree) -> Tensor:
        ahead, inverse = self.errors(data)
        return (0.2 * ahead + 0.8 * inverse).mean()


class Curiosity:
    """Computes each batch's intrinsic rewards, and then trains its networks on that batch."""

    def __init__(
        self, options: CuriosityOptions, config: LearningConfig, task: Task, device: torch.device
    ) -> None:
        self.model = (Distillation if options.type == "rnd" else Dynamics)(task)
        self.moments = RunningMoments()
        self._filter = ObservationNormalizer(task.observation_space)
        self._modules = nn.ModuleList([self.model, self.moments, self._filter]).to(device).eval()
        self._optimizer = Optimizer(self.model, config, options.lr)

    def pieces(self, batch: Batch, rows: tuple[Tensor, ...] | None = None) -> Any:
        """Yield minibatches of standardised transitions: all in order, or else these rows."""
        data = {"observations": take(batch.observations, slice(-1)), "actions": batch.actions}
        data = flatten_time(data | {"next_observations": batch.next_observations()})
        everything = torch.arange(batch.size, device=batch.rewards.device)
        for piece in (take(data, each) for each in rows or everything.split(_MINIBATCH)):
            yield piece | {k: self._filter(v) for k, v in piece.items() if k != "actions"}

    def surprises(self, batch: Batch) -> Tensor:
        """Return prediction errors `[time, env]` in units of their running deviation, and train.

        A batch does not hold the observation after a terminal step. Such a step gets 0, and is
        neither trained on nor counted in the deviation.
        """
        self._filter.update(flatten_time(take(batch.observations, slice(1, None))))
        bonus = torch.zeros_like(batch.rewards)
        known = (~batch.terminated).flatten().nonzero().flatten()
        if not len(known):
            return bonus
        with torch.no_grad():
            pieces = self.pieces(batch, known.split(_MINIBATCH))
            errors = torch.cat([self.model.surprise(piece) for piece in pieces])
        self.moments.update(errors)
        shuffled = minibatch_indices(len(known), _MINIBATCH, known.device)
        for piece in self.pieces(batch, tuple(known[rows] for rows in shuffled)):
            self._optimizer.step(_loss, piece)
        self._optimizer.means()
        scale = self.moments.deviation if self.moments.count > 1 else errors
        return bonus.masked_scatter(~batch.terminated, (errors / scale).clamp(max=10))

    def state_dict(self) -> dict[str, Any]:
        return {"modules": self._modules.state_dict(), "optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._modules.load_state_dict(state["modules"])
        self._optimizer.load_state_dict(state["optimizer"])


@independent_samples
def _loss(model: Any, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
    return model.loss(data), {}
