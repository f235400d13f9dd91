"""A policy: everything that choosing an action needs, and all that rollout loads."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from procgen_kit.environments.masks import MaskedSpace
from procgen_kit.environments.spaces import AgentSpace, examples
from procgen_kit.errors import InputError
from procgen_kit.learning.devices import IS_MODEL
from procgen_kit.learning.distributions import Categorical
from procgen_kit.learning.masking import Masking
from procgen_kit.learning.normalizers import ObservationNormalizer
from procgen_kit.trees import Tree, leaves, to_tensors, tree_map


class Policy(nn.Module, ABC):
    @abstractmethod
    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        """Actions for a batch of observations, and any tensors to record as `Batch.extras`.

        Discrete actions count from 0, and multi-discrete and continuous ones are flat,
        `[batch, size]`. The sampler brings them to the env's shape and bounds.
        """

    def initial_state(self, env_indices: Tensor) -> Tree:
        """What these envs carry from step to step, as an episode begins. None if nothing.

        `env_indices` numbers the envs across all runners.
        """
        return None

    def act_with_state(self, observations: Tree, state: Tree, explore: bool) -> tuple[Any, ...]:
        """Called instead of `act` if there is a state. It returns the next state as well."""
        raise NotImplementedError("a policy with an initial_state needs act_with_state")

    def inspect(self, observations: Tree, state: Tree) -> dict[str, Tensor]:
        """Return those fields of `procgen_kit.Inspection` that this policy can fill in."""
        if state is None:
            extras = self.act(observations, False)[1]
        else:
            extras = self.act_with_state(observations, state, False)[1]
        found = {k: v for k, v in extras.items() if k in {"values", "action_parameters"}}
        is_categorical = isinstance(getattr(self, "distribution", None), Categorical)
        if is_categorical and "action_parameters" in found:
            found["probabilities"] = found["action_parameters"].softmax(-1)
        return found

    def prepare_rollout(self) -> None:
        """Called once the weights are loaded, if the policy is to be scored and not trained."""

    def standings(self) -> list[dict[str, Any]]:
        """The rows of a table that rollout prints, for a policy that holds several players."""
        return []


@dataclass(frozen=True)
class Task:
    """What a policy is built for: the env's spaces, and the experiment's choice of model."""

    observation_space: Space[Any]
    action_space: Space[Any]
    _make_model: Callable[[Space[Any], int], nn.Module]

    @property
    def masking(self) -> Masking:
        """What applies the env's action masks, if it has any, to logits and Q-values."""
        return Masking(self.observation_space)

    def for_agents(self, agents: list[int]) -> "Task":
        """With an `AgentSpace`: for a network that reads the observation of any one of these."""
        assert isinstance(self.observation_space, AgentSpace)
        return self._for_part(
            self.observation_space.sight,
            lambda joint: joint["observations"][:, agents][joint["present"][:, agents]],
        )

    def for_state(self) -> "Task":
        """With an `AgentSpace`: for a network that reads the state."""
        assert isinstance(self.observation_space, AgentSpace)
        return self._for_part(self.observation_space["state"], lambda joint: joint["state"])

    def _for_part(self, part: Space[Any], select: Callable[[Tree], Tree]) -> "Task":
        def make_model(space: Space[Any], extra_inputs: int) -> nn.Module:
            model = self._make_model(space, extra_inputs)
            for layer in model.modules():
                if isinstance(layer, ObservationNormalizer):
                    layer.select = select
            return model

        return Task(part, self.action_space, make_model)

    def make_encoder(self, extra_inputs: int = 0) -> tuple[nn.Module, int]:
        """A new copy of the model, which maps observations to `[batch, width]`, and that width.

        With `extra_inputs` it takes a pair: the observations, and so many numbers beside each.
        """
        space = self.observation_space
        model = self._make_model(
            space.original if isinstance(space, MaskedSpace) else space, extra_inputs
        )
        if isinstance(space, MaskedSpace) and space.is_added:
            _hide_masks(model, space, bool(extra_inputs))
        example = to_tensors(examples(self.observation_space, 2))
        example = (example, torch.zeros(2, extra_inputs)) if extra_inputs else example
        with torch.no_grad():
            features = model.eval()(example)
            _lay_out(model, torch.channels_last)
            try:
                model(example)
            except RuntimeError:  # It calls `view` on an image, which needs the usual layout.
                _lay_out(model, torch.contiguous_format)
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            found = (
                list(features.shape) if isinstance(features, Tensor) else type(features).__name__
            )
            raise InputError(f"for 2 observations a model should return [2, width], not {found}.")
        vars(model)[IS_MODEL] = True
        return model, features.shape[1]


def _hide_masks(model: nn.Module, space: MaskedSpace, takes_pair: bool) -> None:
    """Show `model` the observations as the env gave them. A hook keeps its weights' names."""
    model.register_forward_pre_hook(functools.partial(_without_masks, space, takes_pair))
    for layer in model.modules():
        if isinstance(layer, ObservationNormalizer):
            layer.select = space.as_given


def _without_masks(space: MaskedSpace, takes_pair: bool, _: nn.Module, arguments: Any) -> Any:
    (inputs,) = arguments
    return ((space.as_given(inputs[0]), inputs[1]) if takes_pair else space.as_given(inputs),)


def _lay_out(model: nn.Module, layout: torch.memory_format) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.clone(memory_format=layout)


def over_time(function: Callable[[Tree], Tree], sequences: Tree) -> Any:
    """Apply a function of `[batch, ...]` to `[batch, time, ...]`."""
    shape = leaves(sequences)[0].shape[:2]
    outputs = function(tree_map(lambda part: part.flatten(0, 1), sequences))
    return tree_map(lambda part: part.reshape(*shape, *part.shape[1:]), outputs)


def frames_to_float(frames: Tensor) -> Tensor:
    """`uint8` frames `[batch, height, width, channel]` as Conv2d's input, from 0 to 1."""
    images = frames.permute(0, 3, 1, 2)  # The memory stays channels-last, which is the fast format.
    return images.float().div_(255) if frames.dtype == torch.uint8 else images.float()
