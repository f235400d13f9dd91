"""Components: methods that are added to PPO and its subclasses without changing their code."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from procgen_kit.api import (
    ActorCritic,
    LearningAlgorithm,
    LearningConfig,
    Tree,
    independent_samples,
)


class Outputs(NamedTuple):
    """What a network gives for some observations. A network that lacks a head leaves it None."""

    parameters: Tensor | None = None
    """Of the action distribution, `[sample, ..., width]`."""
    values: Tensor | None = None
    """`[sample, ...]`."""


class Component:
    """Override any of these hooks, and assign an instance to an attribute of the algorithm.

    One that has `state_dict` and `load_state_dict` is checkpointed under that attribute's name.
    """

    def on_batch(self, data: dict[str, Tree]) -> dict[str, float]:
        """See a batch's samples with their advantages before any update, and return metrics."""
        return {}

    def minibatch(self, data: dict[str, Tree], rows: Tensor | None) -> tuple[Tree, Tensor | None]:
        """Return what the next gradient step learns from: `data[rows]`, or all if rows is None."""
        return data, rows

    @independent_samples
    def loss(
        self, network: Callable[[Tree], Any], outputs: Outputs, data: dict[str, Tree]
    ) -> tuple[Tensor, dict[str, Tensor]] | None:
        """Return a term to add to the loss, and its metrics, each a mean over the samples.

        `outputs` is `Outputs(*network(data["observations"]))`, which is already computed.
        """
        return None

    def message_for_envs(self) -> dict[str, Any]:
        """Return plain values and arrays for each env to `receive` before it next plays."""
        return {}


ConfigT = TypeVar("ConfigT", bound=LearningConfig)


class ComponentAlgorithm(LearningAlgorithm[ConfigT, ActorCritic]):
    """Calls the hooks of each `Component` attribute, in the order in which they were assigned."""

    @property
    def components(self) -> list[Component]:
        return [part for part in vars(self).values() if isinstance(part, Component)]

    def message_for_envs(self) -> dict[str, Any] | None:
        messages = (component.message_for_envs() for component in self.components)
        return {key: value for message in messages for key, value in message.items()} or None

    def on_batch(self, data: dict[str, Tree]) -> dict[str, float]:
        """Show the components a batch's samples, and return their metrics."""
        reports = (component.on_batch(data) for component in self.components)
        return {name: value for report in reports for name, value in report.items()}

    def minibatch(self, data: dict[str, Tree], rows: Tensor | None) -> tuple[Tree, Tensor | None]:
        """Return the `data` and `rows` for `Optimizer.step`, as the components change them."""
        for component in self.components:
            data, rows = component.minibatch(data, rows)
        return data, rows

    @independent_samples
    def add_component_losses(
        self,
        total: Tensor,
        metrics: dict[str, Tensor],
        network: Callable[[Tree], Any],
        outputs: Outputs,
        data: dict[str, Tree],
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return a loss and its metrics with each `Component.loss` added."""
        for component in self.components:
            if term := component.loss(network, outputs, data):
                total, metrics = total + term[0], metrics | term[1]
        return total, metrics
