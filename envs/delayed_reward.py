"""MuJoCo with rewards that arrive late, as a test of credit assignment."""

from collections.abc import Sequence

import numpy as np
from pydantic import PositiveInt

from procgen_kit.api import (
    EnvPoolEnvs,
    Options,
    Rows,
    Step,
    Tree,
    VectorEnv,
    VectorWrapper,
    register_vector_env,
)


class DelayedReward(VectorWrapper):
    """Pays what has built up every `delay` steps of an episode, and at its end."""

    def __init__(self, env: VectorEnv, delay: int) -> None:
        super().__init__(env)
        self.delay = delay
        self.owed = np.zeros(env.num_envs)
        self.steps = np.zeros(env.num_envs, np.int64)

    def reset(self, rows: Rows) -> Tree:
        self.owed[rows] = self.steps[rows] = 0
        return self.env.reset(rows)

    def step(self, actions: Tree, rows: Rows) -> Step:
        step = self.env.step(actions, rows)
        self.owed[rows] += step.rewards
        self.steps[rows] += 1
        is_due = (self.steps[rows] % self.delay == 0) | step.terminated | step.truncated
        paid = np.where(is_due, self.owed[rows], 0)
        self.owed[rows] -= paid
        return step._replace(rewards=paid)


class DelayedOptions(Options):
    task: str = "Hopper-v5"
    """One of EnvPool's MuJoCo tasks, or any other of its tasks."""
    delay: PositiveInt = 10
    """Steps between payments."""
    max_episode_steps: PositiveInt | None = None
    """Null is the task's own limit. Unlike `horizon`, this one pays what is owed."""


@register_vector_env("delayed_mujoco", DelayedOptions)
def make_delayed_mujoco(options: DelayedOptions, seeds: Sequence[int]) -> VectorEnv:
    """A MuJoCo task that pays the summed reward every few steps."""
    settings = options.model_dump(include={"max_episode_steps"}, exclude_none=True)
    return DelayedReward(EnvPoolEnvs(options.task, settings, seeds), options.delay)
