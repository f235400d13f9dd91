"""Recurrent replay DQN from demonstrations (Le Paine et al., 2020)."""

from typing import Any, ClassVar

from algorithms.imitation.dqfd import NOT_ON_DEMONSTRATIONS
from algorithms.imitation.mixed_replay import MixedReplay
from algorithms.memory.r2d2 import R2D2, R2D2Config
from procgen_kit.api import (
    Demonstrations,
    Fraction,
    InputOptions,
    Replay,
    Slots,
    Tree,
    register_algorithm,
)


class R2D3Config(InputOptions, R2D2Config):
    unavailable: ClassVar[dict[str, str]] = NOT_ON_DEMONSTRATIONS

    demo_ratio: Fraction = 1 / 256
    """The chance that a sequence is a demonstration."""


@register_algorithm("R2D3")
class R2D3(R2D2[R2D3Config]):
    """R2D2 with a second prioritised buffer, of demonstrated sequences."""

    config_class: ClassVar[Any] = R2D3Config

    def make_replay(self, frames: int) -> Replay:
        config, options = self.config, self.config.replay_buffer_config
        stride = -(-config.sequence_length // 2)
        demonstrations = Demonstrations(config, self.task, options, stride)
        return MixedReplay(
            demonstrations, config.demo_ratio, options, frames, stride, config.burn_in
        )

    def read(self, slots: Slots) -> dict[str, Tree]:
        data = super().read(slots)
        return data | {"actions": data["actions"].reshape(*data["rewards"].shape, -1)}
