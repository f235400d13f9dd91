"""Ape-X (Horgan et al., 2018): many runners, each exploring by its own amount, and one replay."""

from typing import Any, ClassVar

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from algorithms.q_learning.dqn import DQN, DQNConfig, QPolicy, epsilon_exponents
from procgen_kit.api import PrioritizedOptions, Schedule, Task, Tree, register_algorithm


class ApexConfig(DQNConfig):
    is_asynchronous: ClassVar[bool] = True

    num_env_runners: NonNegativeInt = 2
    rollout_fragment_length: PositiveInt = 50
    train_batch_size: PositiveInt = 512
    n_step: PositiveInt = 3
    replay_buffer_config: PrioritizedOptions = PrioritizedOptions()
    epsilon: Schedule = 0.4
    """The first env's chance of an exploring action."""
    epsilon_spread: NonNegativeFloat = 7
    """The last env's is that to the power of one plus this, and the others lie between."""


class ApexPolicy(QPolicy):
    """An ε-greedy policy whose state is the power to which each env raises ε."""

    def __init__(self, config: ApexConfig, task: Task) -> None:
        super().__init__(config, task)
        self._spread, self._num_envs = config.epsilon_spread, config.num_envs

    def initial_state(self, env_indices: Tensor) -> Tensor:
        return epsilon_exponents(env_indices, self._spread, self._num_envs)

    def act_with_state(self, observations: Tree, state: Tree, explore: bool) -> tuple[Any, ...]:
        self.draw_noise(explore)
        q = self.masking.q_values(self.q_values(self.outputs(observations)), observations)
        return self.choose(q, torch.pow(self.epsilon, state), explore), {}, state


@register_algorithm("APEX")
class Apex(DQN[ApexConfig]):
    """DQN with asynchronous runners, each with its own ε, and prioritised replay."""

    config_class = ApexConfig

    @classmethod
    def make_policy(cls, config: ApexConfig, task: Task) -> ApexPolicy:
        return ApexPolicy(config, task)
