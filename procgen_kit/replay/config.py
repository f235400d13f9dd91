"""The keys of algorithms that learn from replay. Names are RLlib's where it has them."""

from typing import Annotated, ClassVar, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from procgen_kit.learning.config import Fraction, LearningConfig
from procgen_kit.learning.schedules import Schedule
from procgen_kit.options import Options


class ReplayOptions(Options):
    type: Literal["uniform", "prioritized"] = "uniform"
    """`prioritized` favours the samples with large errors."""
    capacity: PositiveInt = 50_000
    """In steps."""
    alpha: NonNegativeFloat = 0.6
    """If prioritized: the power of the error that a sample's chance follows."""
    beta: Schedule = 0.4
    """If prioritized: how fully the loss corrects for that, from 0 to 1."""
    max_reuse: PositiveInt | None = None
    """A sample is retired once it has been in this many minibatches."""

    @model_validator(mode="after")
    def _priorities_apply(self) -> "ReplayOptions":
        if self.type == "uniform" and (self.alpha, self.beta) != (0.6, 0.4):
            raise ValueError("alpha and beta need `type: prioritized`")
        return self


class PrioritizedOptions(ReplayOptions):
    type: Literal["uniform", "prioritized"] = "prioritized"


class HindsightOptions(Options):
    share: Fraction = 0.8
    """Of each minibatch, the share whose goal becomes one that its episode went on to achieve."""
    horizon: PositiveInt = 50
    """That goal lies at most this many steps ahead."""
    tolerance: NonNegativeFloat = 0
    """A goal counts as achieved within this Euclidean distance."""
    success_reward: float = 1
    """The env's reward for a step that achieves its goal."""
    failure_reward: float = 0
    """Its reward for any other step."""
    success_ends_episode: bool = True
    """Whether achieving the goal is a true end."""


class OffPolicyConfig(LearningConfig):
    explores_in_rollout: ClassVar[bool] = False

    train_batch_size: PositiveInt = 32
    """Samples in each minibatch that is drawn from replay."""
    rollout_fragment_length: PositiveInt | Literal["auto"] = 4
    """Steps that each env plays between rounds of learning."""
    min_sample_timesteps_per_iteration: NonNegativeInt = 1000
    training_intensity: PositiveFloat | None = None
    """Samples replayed for each step played. Null is one minibatch a round."""
    num_steps_sampled_before_learning_starts: NonNegativeInt = 1000
    """Nothing is learnt until replay has had this many steps."""
    random_timesteps: NonNegativeInt = 0
    """Actions are uniformly random for the first so many steps."""
    replay_buffer_config: ReplayOptions = ReplayOptions()
    """The buffer's kind and size."""
    n_step: PositiveInt = 1
    """Targets sum this many rewards before they bootstrap."""
    target_network_update_freq: NonNegativeInt = 500
    """Steps played between updates of the target networks. 0 is after each gradient step."""
    tau: Annotated[float, Field(gt=0, le=1)] = 1
    """The share of the way that the target networks then move."""
    hindsight: HindsightOptions | None = None
    """Relabel goals (HER), for observations with `achieved_goal` and `desired_goal`."""
    lr: Schedule = 5e-4

    @property
    def whole_batch_size(self) -> int:
        return self.train_batch_size

    @property
    def reach(self) -> int:
        """How many consecutive steps one sample reads."""
        return self.n_step

    @property
    def lookahead(self) -> int:
        """How many steps from a sample's first must be stored before it is replayed."""
        return self.n_step

    def round_length(self, envs: int) -> int:
        length = self.rollout_fragment_length
        return self.n_step if length == "auto" else length

    @model_validator(mode="after")
    def _replay_fits(self) -> "OffPolicyConfig":
        needed = 2 * (self.round_length(1) + self.reach) * self.num_envs + self.train_batch_size
        if self.replay_buffer_config.capacity < needed:
            raise ValueError(f"replay_buffer_config.capacity should be at least {needed:,}")
        if self.hindsight and self.n_step > 1:
            raise ValueError("hindsight relabels single steps, so needs n_step: 1")
        if self.hindsight and (self.normalize_rewards or self.clip_rewards or self.curiosity):
            raise ValueError(
                "hindsight pays its own rewards, which normalize_rewards, clip_rewards and"
                " curiosity would not reach. Remove those"
            )
        return self
