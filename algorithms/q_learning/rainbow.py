"""C51 (Bellemare et al., 2017) and Rainbow (Hessel et al., 2018).

Their parts are options of DQN, so that Ape-X and old experiment files can mix them. These names
turn on what defines each, and refuse to turn it off.
"""

from typing import Literal

from pydantic import Field, PositiveInt

from algorithms.q_learning.dqn import DQN, DQNConfig
from procgen_kit.api import PrioritizedOptions, Schedule, register_algorithm


class C51Config(DQNConfig):
    num_atoms: int = Field(51, ge=2)
    double_q: bool = False
    dueling: bool = False


@register_algorithm("C51")
class C51(DQN[C51Config]):
    """Categorical DQN: it learns the distribution of returns, by projecting it onto fixed atoms."""

    config_class = C51Config


class RainbowConfig(DQNConfig):
    num_atoms: int = Field(51, ge=2)
    noisy: Literal[True] = True
    epsilon: Schedule = 0
    n_step: PositiveInt = 3
    replay_buffer_config: PrioritizedOptions = PrioritizedOptions()


@register_algorithm("Rainbow")
class Rainbow(DQN[RainbowConfig]):
    """Distributional, double, dueling and n-step DQN, with noisy nets and prioritised replay."""

    config_class = RainbowConfig
