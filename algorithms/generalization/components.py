"""The components that config keys attach to PPO: augmentation, consistency, UCB, level replay."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from gymnasium import Space
from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor

from algorithms.generalization.augmentations import Augmentation, Bandit, augment, require_images
from algorithms.generalization.level_replay import LevelReplay, LevelReplayOptions
from algorithms.policy_gradient.components import Component, Outputs
from procgen_kit.api import ActorCritic, Added, Options, Tree, independent_samples, take


class ComponentOptions(Options):
    augmentations: list[Augmentation] = []
    """For the frames of each minibatch: any of `crop`, `translate`, `cutout`, `cutout_black`,
    `color`, `color_jitter`, `grayscale`, `random_conv`, `flip` and `rotate`."""
    augmentation_pad: Annotated[PositiveInt, Added(before=4)] = 4
    """The most pixels by which `crop` and `translate` move a frame."""
    consistency_coeff: NonNegativeFloat = 0
    """Above 0, PPO's loss sees the plain frames, and this weighs agreeing on the augmented ones."""
    augmentation_choice: Literal["all", "ucb"] = "all"
    """Apply all in turn, or for each batch the one that a bandit picks."""
    ucb_coeff: NonNegativeFloat = 0.1
    """How much that bandit explores."""
    ucb_try_all_first: Annotated[bool, Added(before=True)] = True
    """It tries each augmentation once. If false, an untried one counts as having returned 0."""
    level_replay: LevelReplayOptions | None = None
    """Choose among a fixed set of Procgen levels by how much each has left to teach."""

    @model_validator(mode="after")
    def _check_augmentation_keys(self) -> Self:
        if not self.augmentations and (self.consistency_coeff or self.augmentation_choice != "all"):
            raise ValueError("consistency_coeff and augmentation_choice need some augmentations")
        is_used = self.augmentations or getattr(self, "aux_augmentations", None)
        if self.augmentation_pad != 4 and not is_used:
            raise ValueError("augmentation_pad needs some augmentations")
        if not self.ucb_try_all_first and self.augmentation_choice != "ucb":
            raise ValueError("ucb_try_all_first needs augmentation_choice: ucb")
        return self


@dataclass
class Augmenter(Component):
    """Replaces the observations of each minibatch by augmented ones (RAD; Laskin et al., 2020)."""

    names: Sequence[Augmentation]
    pad: int
    space: Space[Any]
    policy: ActorCritic

    def augment(self, observations: Tree) -> Tree:
        """Augment the policy's inputs, which with memory hold the observations beside a state."""
        settings = self.names, self.space, self.pad
        if self.policy.memories:
            return observations | {"observations": augment(observations["observations"], *settings)}
        return augment(observations, *settings)

    def minibatch(self, data: dict[str, Tree], rows: Tensor | None) -> tuple[Tree, None]:
        samples = data if rows is None else take(data, rows)
        return samples | self.columns(self.augment(samples["observations"])), None

    def columns(self, augmented: Tree) -> dict[str, Tree]:
        return {"observations": augmented}


@dataclass
class Consistency(Augmenter):
    """Pulls the outputs on augmented frames to those on plain ones (DrAC; Raileanu et al., 2021).

    The term is `coeff * (KL(π(s) ‖ π(f(s))) + (V(f(s)) - V(s))² / 2)`, with π(s) and V(s) fixed.
    """

    coeff: float

    def columns(self, augmented: Tree) -> dict[str, Tree]:
        return {"augmented": augmented}

    @independent_samples
    def loss(
        self, network: Callable[[Tree], Any], outputs: Outputs, data: dict[str, Tree]
    ) -> tuple[Tensor, dict[str, Tensor]] | None:
        if "augmented" not in data:  # A subclass may call the loss on samples of its own.
            return None
        parameters, values = network(data["augmented"])
        terms: Any = 0
        if outputs.parameters is not None:
            terms = self.policy.distribution.kl(outputs.parameters.detach(), parameters)
        if outputs.values is not None:
            terms = (
                terms + ((values - outputs.values.detach()) / self.policy.value_head.scale) ** 2 / 2
            )
        loss = terms.mean()
        return self.coeff * loss, {"consistency_loss": loss}


class AugmentationBandit(Bandit, Component):
    """Gives the augmenter one augmentation for each batch, by the returns that followed each."""

    def __init__(self, augmenter: Augmenter, options: ComponentOptions) -> None:
        self.augmenter, self.arms = augmenter, options.augmentations
        super().__init__(len(self.arms), options.ucb_coeff, try_all_first=options.ucb_try_all_first)

    def on_batch(self, data: dict[str, Tree]) -> dict[str, float]:
        arm = self.choose(float(data["targets"].mean()))
        self.augmenter.names = [self.arms[arm]]
        return {"augmentation": arm}


class LevelSampler(LevelReplay, Component):
    """Scores the levels of each batch, and tells the envs how likely each is to be played next."""

    def on_batch(self, data: dict[str, Tree]) -> dict[str, float]:
        self.note(data["level_seeds"], data["advantages"])
        return {}

    def message_for_envs(self) -> dict[str, Any]:
        return self.message()


def make_components(
    options: ComponentOptions, env_config: dict[str, Any], space: Space[Any], policy: ActorCritic
) -> dict[str, Component]:
    """Return the components that the options ask for. Checkpoints store them under these keys."""
    components: dict[str, Component] = {}
    if options.augmentations:
        require_images(space, "augmentations", options.augmentations)
        settings = options.augmentations, options.augmentation_pad, space, policy
        coeff = options.consistency_coeff
        augmenter = Consistency(*settings, coeff) if coeff else Augmenter(*settings)
        components["augmenter"] = augmenter
        if options.augmentation_choice == "ucb":
            components["bandit"] = AugmentationBandit(augmenter, options)
    if options.level_replay:
        components["levels"] = LevelSampler(options.level_replay, env_config)
    return components
