"""The example to copy for an algorithm with an option, a result and state of its own.

algorithms/registry.py gives it its name.
"""

from pydantic import Field

from algorithms.examples.random_policy import UniformPolicy
from procgen_kit.api import Algorithm, Batch, SamplingConfig, Task


class CustomRandomAgentConfig(SamplingConfig):
    reward_threshold: float = Field(0, ge=0)
    """Count the steps that pay more than this."""


class CustomRandomAgent(Algorithm[CustomRandomAgentConfig, UniformPolicy]):
    """Plays at random and counts the steps that paid."""

    config_class = CustomRandomAgentConfig
    saved_attributes = ("paying_steps",)
    paying_steps = 0

    @classmethod
    def make_policy(cls, config: CustomRandomAgentConfig, task: Task) -> UniformPolicy:
        return UniformPolicy(task.action_space, config.normalize_actions)

    def learn(self, batch: Batch) -> dict[str, float]:
        self.paying_steps += int((batch.rewards > self.config.reward_threshold).sum())
        return {"paying_steps": self.paying_steps}
